"""Noticing that a launcher's tasks did not become one MPI job."""

from __future__ import annotations

from mpicoll import _environment
from mpicoll._errors import LaunchError
from mpicoll._mpi import MPI

# The innermost launcher comes first: mpiexec inside a Slurm job uses a step for its daemons.
_TASK_COUNTS = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def check() -> None:
    for variable in _TASK_COUNTS:
        if (tasks := _environment.text(variable)).isdigit():
            if int(tasks) != MPI.COMM_WORLD.size:
                raise LaunchError(
                    f"the launcher started {tasks} tasks ({variable}), but "
                    f"{MPI.get_vendor()[0]} sees a world of {MPI.COMM_WORLD.size}"
                )
            return
