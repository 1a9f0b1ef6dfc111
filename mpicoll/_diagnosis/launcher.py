"""Which launcher started this process, as far as its environment tells. MPI is not asked."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from mpicoll import _environment


class Launcher(NamedTuple):
    name: str
    variable: str  # the one that holds `tasks`
    tasks: int
    task: int  # this process's number among them
    task_variable: str = ""  # the one that holds `task`

    @property
    def is_srun(self) -> bool:
        return self.name.startswith("srun")


def find() -> Launcher | None:
    """The launcher of which this process is a task, or None if it runs on its own."""
    launcher = _innermost()
    if launcher is None or _is_child_of_a_rank(launcher):
        return None
    is_no_task = launcher.is_srun and (_is_typed_at_a_prompt() or _is_in_batch_script(launcher))
    return None if is_no_task else launcher


def is_own_child() -> bool:
    """Whether the launcher started this very process, and not a script that runs it."""
    if not (launcher := _innermost()):
        return False
    if launcher.is_srun:
        return _whole_number("SLURM_TASK_PID") == os.getpid()
    setting = f"{launcher.task_variable}={launcher.task}".encode()
    with contextlib.suppress(OSError):  # a launcher's daemon may belong to root
        parent = Path(f"/proc/{os.getppid()}")
        if (parent / "comm").read_text().startswith("hydra_"):  # under srun it has such variables
            return True
        return setting not in (parent / "environ").read_bytes().split(b"\0")
    return True


def srun_interface() -> str:
    """The value of `srun --mpi=`, or nothing if srun set up no interface."""
    return _environment.text("SLURM_MPI_TYPE")


def _innermost() -> Launcher | None:
    """mpiexec comes before srun, since in a Slurm job it starts its daemons as a step.

    SLURM_NTASKS is no count of tasks: a batch script has it too, and is a single process.
    """
    candidates = [("Open MPI's mpiexec", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK")]
    if "MPI_LOCALNRANKS" in os.environ:
        maker = "Intel MPI" if "I_MPI_HYDRA_UUID" in os.environ else "MPICH"
        candidates.append((f"{maker}'s mpiexec", "PMI_SIZE", "PMI_RANK"))
    elif not ("PMI_JOBID" in os.environ and "SLURM_STEP_NUM_TASKS" in os.environ):
        # With those two it is srun's own, and may be left over from an outer step.
        candidates.append(("the launcher", "PMI_SIZE", "PMI_RANK"))
    srun = f"srun --mpi={srun_interface()}" if srun_interface() else "srun"
    candidates.append((srun, "SLURM_STEP_NUM_TASKS", "SLURM_PROCID"))
    for name, count, number in candidates:
        if tasks := _whole_number(count):
            return Launcher(name, count, tasks, _whole_number(number), number)
    return None


def _whole_number(variable: str) -> int:
    value = _environment.text(variable)
    return int(value) if value.isdecimal() else 0


def _is_child_of_a_rank(launcher: Launcher) -> bool:
    """A rank's subprocess inherits its variables. A wrapper script, unlike a rank, has no MPI."""
    setting = f"{launcher.variable}={launcher.tasks}".encode()
    with contextlib.suppress(OSError):  # a launcher's daemon may belong to root
        for process in ancestors():
            if setting not in (process / "environ").read_bytes().split(b"\0"):
                break
            if b"/libmpi" in (process / "maps").read_bytes():
                return True
    return False


def ancestors() -> Iterator[Path]:
    """Their folders in /proc, the parent first."""
    pid = os.getppid()
    while pid:
        yield (process := Path(f"/proc/{pid}"))
        pid = int((process / "stat").read_bytes().rpartition(b")")[2].split()[1])


def _is_in_batch_script(launcher: Launcher) -> bool:
    """A job that was submitted from inside a step inherits that step's variables."""
    if _whole_number("SLURM_NTASKS") not in (0, launcher.tasks):  # srun makes them equal
        return _environment.text("ENVIRONMENT") == "BATCH"
    with contextlib.suppress(OSError):
        for process in ancestors():
            if (command := (process / "cmdline").read_bytes()).startswith(b"slurmstepd:"):
                return b".batch]" in command
    return False


def _is_typed_at_a_prompt() -> bool:
    """The shell of `srun --ntasks=4 --pty bash` is a task of four, but its commands run once."""
    if "SLURM_PTY_PORT" not in os.environ or _whole_number("SLURM_TASK_PID") == os.getpid():
        return False
    try:  # the tasks of an srun typed there inherit the variable, but not the terminal
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True
