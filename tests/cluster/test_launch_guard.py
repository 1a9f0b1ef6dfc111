"""A launcher is faked by its variables. slurm/check meets the real ones."""

import os
import pty
import subprocess
import sys

import pytest

from mpicoll._diagnosis import launcher
from mpicoll._process import launch_guard
from tests.support import jobs

SIZE = "import mpicoll; print(f'world of {mpicoll.WORLD.size()}')"  # in one piece
FOUND_IS_STATUS = (
    "from mpicoll._diagnosis import launcher; "
    "found = launcher.find(); raise SystemExit(found.tasks if found else 0)"
)
BATCH_SCRIPT = {"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}
STEP = {**BATCH_SCRIPT, "SLURM_STEP_NUM_TASKS": "4"}
HYDRA = {"PMI_SIZE": "2", "PMI_RANK": "1", "MPI_LOCALNRANKS": "2"}
PRTE = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1"}


def alone(source, env):
    return jobs.run([sys.executable, "-c", source], env=env)


def library():
    return "MPICH" if jobs.is_mpich() else "Open MPI"


def test_unconnected_step_fails_with_the_flag_to_use():
    job = alone("import mpicoll; print(mpicoll.all_reduce(1, 'sum', mpicoll.WORLD) + 0)", STEP)
    assert job.status
    assert not job.stdout
    assert (
        f"LaunchError: srun started 4 tasks (SLURM_STEP_NUM_TASKS), but {library()}" in job.stderr
    )
    assert f"use `srun --mpi={'pmi2' if jobs.is_mpich() else 'pmix'}`" in job.stderr
    assert "MPICOLL_TASK_FARM=1" in job.stderr


def test_other_librarys_mpiexec_is_named():
    variables, name = (PRTE, "Open MPI") if jobs.is_mpich() else (HYDRA, "MPICH")
    job = alone(SIZE, variables)
    assert job.status
    assert f"{name}'s mpiexec started 2 tasks" in job.stderr
    assert f"use the mpiexec that came with this {library()}" in job.stderr


def test_every_way_in_is_guarded_every_time():
    source = """if True:
        import mpicoll
        from mpi4py import MPI
        for call in (
            lambda: mpicoll.barrier(MPI.COMM_WORLD),
            lambda: mpicoll.barrier(MPI.COMM_WORLD.Dup()),
            lambda: mpicoll.init_device_mesh("cpu", (-1,)),
            lambda: mpicoll.new_group([0]),
        ):
            try:
                call()
            except mpicoll.LaunchError:
                print("refused")
    """
    assert alone(source, STEP).succeeded().stdout.split() == ["refused"] * 4


@pytest.mark.parametrize(
    "variables", [BATCH_SCRIPT, {**STEP, "MPICOLL_TASK_FARM": "1"}], ids=["batch", "farm"]
)
def test_deliberate_single_process_runs(variables):
    assert "world of 1" in alone(SIZE, variables).succeeded().stdout


def test_bad_override_is_refused():
    assert "MPICOLL_TASK_FARM='maybe'" in alone(SIZE, {"MPICOLL_TASK_FARM": "maybe"}).stderr


def test_mpiexec_inside_a_larger_step_runs():
    assert jobs.run_script(SIZE, env=STEP).succeeded().stdout.count("world of 2") == 2


def test_subprocess_of_a_rank_runs():
    source = f"""if True:
        import subprocess, sys
        from mpi4py import MPI
        subprocess.run(["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", {SIZE!r}])
    """
    assert "world of 1" in alone(source, STEP).succeeded().stdout


def test_wrapper_script_does_not_hide_a_wrong_launch():
    job = jobs.run(["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", SIZE], env=STEP)
    assert "LaunchError" in job.stderr


def test_command_typed_in_an_interactive_step_runs():
    variables = {**STEP, "SLURM_PTY_PORT": "1", "SLURM_TASK_PID": str(os.getpid())}
    keyboard, terminal = pty.openpty()
    with open(keyboard), open(terminal):
        typed = subprocess.run(
            [sys.executable, "-c", f"import os; os.login_tty(os.dup(0)); {FOUND_IS_STATUS}"],
            env=jobs.environment(**variables),
            stdin=terminal,
            timeout=60,
        )
    assert typed.returncode == 0
    assert alone(FOUND_IS_STATUS, variables).status == 4  # a task of an srun typed there


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, None),
        (BATCH_SCRIPT, None),
        ({"SLURM_STEP_NUM_TASKS": "many", "PMI_SIZE": ""}, None),
        ({**STEP, "SLURM_PROCID": "3", "SLURM_MPI_TYPE": "pmix"}, ("srun --mpi=pmix", 4, 3)),
        ({**STEP, "PMI_JOBID": "7.0", "PMI_SIZE": "1"}, ("srun", 4, 0)),
        ({**STEP, **HYDRA, "PMI_JOBID": "7.0"}, ("MPICH's mpiexec", 2, 1)),
        ({**STEP, **PRTE, "PMI_SIZE": "4"}, ("Open MPI's mpiexec", 2, 1)),
        ({**STEP, "PMI_SIZE": "8", "PMI_RANK": "5"}, ("the launcher", 8, 5)),
    ],
)
def test_innermost_launcher_counts(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", variables)
    found = launcher.find()
    assert (found and (found.name, found.tasks, found.task)) == expected


@pytest.mark.parametrize(
    ("vendor", "version", "used", "expected"),
    [
        ("MPICH", "MPICH configure: --with-pm=hydra", "", "use `srun --mpi=pmi2`"),
        ("MPICH", "MPICH configure: --with-pmix=no", "pmix", "use `srun --mpi=pmi2`"),
        ("MPICH", "MPICH configure: --with-pmix=/usr", "pmi2", "use `srun --mpi=pmix`"),
        ("MPICH", "MPI VERSION : CRAY MPICH version 8.1", "", "use `srun --mpi=cray_shasta`"),
        ("Open MPI", "Open MPI v5.0.11", "pmi2", "use `srun --mpi=pmix`"),
        ("Open MPI", "Open MPI v4.0.0", "pmix_v4", "try another of `srun --mpi=list`"),
        ("Intel MPI", "Intel(R) MPI Library", "pmi2", "I_MPI_PMI_LIBRARY"),
    ],
)
def test_advice_fits_the_library(vendor, version, used, expected):
    assert expected in launch_guard.srun_advice(vendor, version, used)


@pytest.mark.parametrize(
    ("vendor", "version", "expected"),
    [
        ("MPICH", "MPICH configure: --with-pmix=no", {"SLURM_MPI_TYPE": "pmi2"}),
        ("MPICH", "MPICH configure: --with-pmix=/usr", {"SLURM_MPI_TYPE": "pmix"}),
        ("MPICH", "MPI VERSION : CRAY MPICH version 8.1", {"SLURM_MPI_TYPE": "cray_shasta"}),
        ("Open MPI", "", {"SLURM_MPI_TYPE": "pmix"}),
        ("Intel MPI", "", {"SLURM_MPI_TYPE": "pmi2", "I_MPI_PMI_LIBRARY": "libpmi2.so.0"}),
    ],
)
def test_the_templates_settings_fit_the_library(vendor, version, expected):
    assert dict(launch_guard.srun_settings(vendor, version)) == expected
