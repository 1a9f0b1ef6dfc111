"""Small suites of a user's, run under mpiexec with the plugin."""

import configparser
import sys
import textwrap

import pytest

from tests.support import jobs

PREAMBLE = """
import os, pytest
RANK = int(os.environ.get("PMI_RANK") or os.environ.get("OMPI_COMM_WORLD_RANK") or 0)
"""


@pytest.fixture
def run_suite(tmp_path):
    """The plugin is found by the entry point of setup.cfg, whether mpicoll is installed or not."""
    setup = configparser.ConfigParser()
    setup.read(jobs.ROOT / "setup.cfg")
    entry = setup["options.entry_points"]["pytest11"].strip()
    (metadata := tmp_path / "plugin-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: plugin\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(f"[pytest11]\n{entry}\n")
    (tmp_path / "pytest.ini").write_text("[pytest]\nfilterwarnings = error\n")

    def run(source, *arguments, ranks=2, conftest="", env=None):
        (tmp_path / "test_user.py").write_text(PREAMBLE + textwrap.dedent(source))
        (tmp_path / "conftest.py").write_text(PREAMBLE + textwrap.dedent(conftest))
        launcher = [jobs.mpiexec(), "-n", ranks] if ranks else []
        command = [
            *launcher,
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "no:cacheprovider",
            "--color=no",
        ]
        return jobs.run([*command, *arguments], cwd=tmp_path, env=env, timeout=90)

    return run


def test_failed_assert_is_shown_while_the_peer_is_in_a_collective(run_suite):
    job = run_suite(
        """
        import mpicoll

        @pytest.fixture
        def world():
            yield mpicoll.WORLD
            mpicoll.barrier(mpicoll.WORLD)

        @pytest.mark.mpi
        def test_energy(world):
            print("step 17")
            assert world.rank() + 41 == 42
            mpicoll.all_reduce(1, "sum", world).wait()

        """,
        "--with-mpi",
    )
    assert job.status == 1
    assert "rank 0: test_user.py::test_energy failed" in job.stderr
    assert "assert (0 + 41) == 42" in job.stderr
    assert "step 17" in job.stderr
    assert job.stderr.count("rank 0 ends the job") == 1


def test_failure_before_this_rank_has_started_mpi(run_suite):
    job = run_suite(
        """
        from mpicoll import WORLD, barrier

        def test_input():
            assert RANK == 0, "no input file"
            barrier(WORLD)
        """
    )
    assert job.status
    assert "rank 1: test_user.py::test_input failed" in job.stderr
    assert "no input file" in job.stderr


BREAK_ONE_RANK = """
from mpi4py import MPI

def meet(problem=lambda: 1 / 0):
    if RANK == 1:
        problem()
    MPI.COMM_WORLD.Barrier()
"""


@pytest.mark.parametrize(
    ("source", "conftest", "headline", "detail"),
    [
        (
            "@pytest.fixture\ndef mesh(): meet()\ndef test_a(mesh): pass",
            "",
            "test_user.py::test_a failed in setup",
            "ZeroDivisionError",
        ),
        ("meet()", "", "test_user.py could not be collected", "ZeroDivisionError"),
        ("", "meet()", "a conftest.py could not be loaded", "ZeroDivisionError"),
        (
            "",
            "def pytest_collection_modifyitems(): meet()",
            "pytest had an internal error",
            "ZeroDivisionError",
        ),
        (
            "def test_a(): meet(lambda: pytest.exit('out of disk'))",
            "",
            "the run was interrupted",
            "out of disk",
        ),
    ],
    ids=["fixture", "import", "conftest", "hook", "exit"],
)
def test_failure_outside_a_test_body(source, conftest, headline, detail, run_suite):
    job = run_suite(BREAK_ONE_RANK + source, conftest=BREAK_ONE_RANK + conftest)
    assert job.status
    assert f"rank 1: {headline}" in job.stderr
    assert detail in job.stderr


def test_warning_of_a_long_wait_is_not_captured(run_suite):
    job = run_suite(
        """
        import time
        import mpicoll
        from mpi4py import MPI
        from mpicoll._diagnosis import reports

        def test_late_peer():
            if RANK == 0:
                reports.listeners.append(lambda line: open("warned", "w").close())
            while RANK == 1 and not os.path.exists("warned"):
                time.sleep(0.01)
            mpicoll.new_group([0, 1])
        """,
        env={"MPICOLL_WARN_AFTER": "0.1"},
    )
    assert "is still waiting after 0.1 s" in job.succeeded().stderr


def test_passing_suite_runs_to_its_end(run_suite):
    job = run_suite(
        """
        from mpi4py import MPI

        @pytest.mark.xfail
        def test_known_fault():
            assert False

        def test_sum():
            assert MPI.COMM_WORLD.allreduce(1) == 2
        """
    )
    assert job.succeeded().stdout.count("1 passed, 1 xfailed") == 2


GOES_ON = """
def test_first():
    assert False

def test_second():
    pass
"""


def test_suite_without_mpi_is_left_alone_even_under_a_launcher(run_suite):
    source = """
import sys

def test_mpi_was_not_started():
    assert "mpicoll._pytest_plugin" in sys.modules
    assert "mpi4py.MPI" not in sys.modules
"""
    job = run_suite(GOES_ON + source, ranks=0, env={"SLURM_STEP_NUM_TASKS": "2"})
    assert "1 failed, 2 passed" in job.stdout


def test_world_of_one_is_left_alone(run_suite):
    assert "1 failed, 1 passed" in run_suite("from mpi4py import MPI" + GOES_ON, ranks=1).stdout


def test_plugin_can_be_turned_off(run_suite):
    job = run_suite("from mpi4py import MPI" + GOES_ON, "-p", "no:mpicoll")
    assert "1 failed, 1 passed" in job.stdout
