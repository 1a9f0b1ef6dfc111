import os
import sys

import pytest

from mpicoll._cli.doctor import nodes
from tests.support import jobs

DOCTOR = ("-m", "mpicoll", "doctor")
STEP = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"}


def alone(**env):
    return jobs.run([sys.executable, *DOCTOR], env=env)


def facts(job):
    """The report, by label."""
    found, label = {}, ""
    for line in job.stdout.splitlines():
        label = line[:14].strip() or label
        found[label] = f"{found.get(label, '')}\n{line[14:]}".strip()
    return found


def after(prelude, **options):
    source = f"{prelude}\nimport runpy; runpy.run_module('mpicoll', run_name='__main__')"
    return jobs.run_python("-c", source, "doctor", **options)


def test_healthy_job_is_reported_once():
    found = facts(jobs.run_python(*DOCTOR).succeeded())
    name, _, path = found["MPI library"].partition(" at ")
    assert name.startswith("MPICH" if jobs.is_mpich() else "Open MPI")
    assert os.path.basename(path).startswith("libmpi")
    assert "mpiexec, 2 tasks" in found["launcher"]
    assert found["world"] == "2 ranks on 1 node"
    assert all(part in found["nodes"] for part in ("ranks 0,1", "bound", "/dev/shm"))
    assert found["threads"] == "MPI_THREAD_MULTIPLE; progress thread on"
    assert "CUDA-aware" in found["CUDA"]
    assert found["transport"] == "world: shm"
    assert found["self-test"] == "passed"
    assert "ERROR" not in found


def test_wrong_launch_is_an_error_and_the_rest_is_still_reported():
    job = alone(**STEP)
    assert job.status == 1
    assert "srun started 4 tasks" in facts(job)["ERROR"]
    assert "use `srun --mpi=" in facts(job)["ERROR"]
    assert facts(job)["world"] == "1 rank on 1 node"
    assert facts(job)["self-test"] == "passed"


def test_other_tasks_of_a_wrong_launch_leave_the_word_to_the_first():
    assert alone(**STEP | {"SLURM_PROCID": "2"}).succeeded().stdout == ""


@pytest.mark.parametrize(
    "arguments",
    [
        DOCTOR,
        (*DOCTOR, "--exports"),
        ("-m", "mpicoll", "bench"),
        ("-c", "import mpicoll; mpicoll.all_reduce(1, 'sum', mpicoll.WORLD)"),
    ],
)
def test_every_entry_point_advises_on_a_missing_library(arguments):
    without = """if True:
        import runpy, sys
        class Finder:
            def find_spec(name, *_):
                if name == "mpi4py.MPI":
                    raise RuntimeError("libmpi.so.12: cannot open shared object file")
        sys.meta_path.insert(0, Finder)
        how, what = sys.argv.pop(1), sys.argv.pop(1)
        exec(what) if how == "-c" else runpy.run_module(what, run_name="__main__")
    """
    job = jobs.run([sys.executable, "-c", without, *arguments])
    assert job.status == 1
    for advice in ("found no MPI library", "pip install mpich", "libmpich.so.12"):
        assert job.output.count(advice) == 1
    assert "cannot open" not in job.output
    assert ("Traceback" in job.output) == (arguments[0] == "-c")


def test_exports_leave_what_is_set():
    exports = [sys.executable, *DOCTOR, "--exports"]
    assert "export SLURM_MPI_TYPE=pmi" in jobs.run(exports).succeeded().stdout
    assert "SLURM" not in jobs.run(exports, env={"SLURM_MPI_TYPE": "none"}).succeeded().stdout


def test_bad_variable_is_named():
    job = jobs.run_python(*DOCTOR, env={"MPICOLL_TRANSPORT": "rdma"})
    assert job.status == 1
    assert job.output.count("MPICOLL_TRANSPORT='rdma' is unknown") == 1


@pytest.mark.parametrize("name", ["MPICOLL_CHECK", "MPICOLL_WINDOW"])
def test_ranks_with_different_settings(name):
    rank = "os.environ.get('PMI_RANK') or os.environ['OMPI_COMM_WORLD_RANK']"
    job = after(f"import os; os.environ['{name}'] = {rank}")
    assert job.status == 1
    assert f"{name} must be equal on all ranks, but is '0' on rank 0" in facts(job)["ERROR"]


def test_handicaps_are_warnings():
    prelude = """if True:
        import os, resource
        os.sched_setaffinity(0, {int(os.environ["CPU"])})
        from mpicoll._native.memory import share
        share.bytes_per_rank = lambda: 1 << 40
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 25, 1 << 25))
    """
    env = {"MPI4PY_RC_THREAD_LEVEL": "funneled", "CPU": str(min(os.sched_getaffinity(0)))}
    found = facts(after(prelude, env=env).succeeded())
    assert found["threads"] == "MPI_THREAD_FUNNELED; progress thread off"
    assert found["transport"].startswith("world: mpi, since")
    assert found["self-test"] == "passed"
    for warning in ("2 ranks share 1 CPU", "ulimit -f", "below MPI_THREAD_MULTIPLE"):
        assert warning in found["warning"]


def test_self_test_notices_a_wrong_result_on_one_rank():
    prelude = """if True:
        import mpicoll
        right = mpicoll.broadcast
        mpicoll.broadcast = lambda x, *args, **options: right(x, *args, **options)[
            :: -1 if mpicoll.WORLD.rank() else 1
        ]
    """
    job = after(prelude)
    assert job.status == 1
    assert facts(job)["self-test"] == "FAILED on 1 rank"
    assert "rank 1 got a wrong broadcast" in facts(job)["ERROR"]


def node(*masks, host="n1", shm=1 << 30):
    return [
        nodes.Rank(rank, 0, host, frozenset(mask), 8, shm, "", {})
        for rank, mask in enumerate(masks)
    ]


@pytest.mark.parametrize(
    ("masks", "binding", "crowding"),
    [
        ([range(8)] * 8, "not bound, 8 CPUs", None),
        ([range(8)] * 9, "not bound, 8 CPUs", "9 ranks share 8 CPUs"),
        ([range(4), range(4, 8)], "bound to CPUs [0-3] [4-7]", None),
        ([[0], [0], range(1, 8)], "bound to CPUs [0] [0] [1-7]", "2 ranks share 1 CPU"),
        ([[0, 1], [1, 2], [0, 2], [0, 1]], "[0,1] [1,2] [0,2] [0,1]", "4 ranks share 3 CPUs"),
        ([[2, 3]] * 2, "all bound to CPUs [2,3]", None),
    ],
)
def test_binding(masks, binding, crowding):
    assert binding in next(nodes.describe([node(*masks)]))
    found = [warning.partition(" on ")[0] for warning in nodes.warnings([node(*masks)])]
    assert found == ([crowding] if crowding else [])


def test_large_job_gets_a_short_report():
    layout = [node([0], host=f"n{i}", shm=64 << 20 if i >= 500 else 1 << 30) for i in range(1000)]
    assert list(nodes.describe(layout))[4:] == ["and 996 more"]
    [warning] = nodes.warnings(layout)
    assert warning.startswith("64 MiB free in /dev/shm on n500 and 499 other nodes")


@pytest.mark.parametrize("arguments", [["--help"], ["doctor", "--help"]])
def test_help_does_not_start_mpi(arguments, tmp_path):
    no_library = {"MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}
    job = jobs.run([sys.executable, "-m", "mpicoll", *arguments], env=no_library)
    assert "doctor" in job.succeeded().stdout
