"""Noticing that a launcher's tasks did not become one MPI job.

A library that does not speak its launcher's protocol often starts each task as a world of one.
Every collective then returns the task's own input, and the job exits with status 0.
"""

from __future__ import annotations

from collections.abc import Iterator

from mpicoll import _environment
from mpicoll._diagnosis import launcher
from mpicoll._diagnosis.launcher import Launcher
from mpicoll._errors import LaunchError
from mpicoll._mpi import MPI

OVERRIDE = "MPICOLL_TASK_FARM"


def is_task_farm() -> bool:
    return _environment.flag(OVERRIDE, False)


def check() -> None:
    if is_task_farm() or not (started := launcher.find()):
        return
    size = MPI.COMM_WORLD.size
    # A larger world was connected by a launcher that we do not know, inside the one that we do.
    if size >= started.tasks or MPI.Comm.Get_parent() != MPI.COMM_NULL:
        return
    raise LaunchError(
        f"{started.name} started {started.tasks} tasks ({started.variable}), but "
        f"{library_name()} sees a world of {size}, so the tasks are not connected\n"
        f"  {advice(started)}\n"
        f"  if they are meant to be independent, set {OVERRIDE}=1"
    )


def library_name() -> str:
    vendor, version = MPI.get_vendor()
    return f"{vendor} {'.'.join(map(str, version))}"


def advice(started: Launcher) -> str:
    """How to start the loaded library. MPI need not be initialized."""
    vendor, version = MPI.get_vendor()[0], MPI.Get_library_version()
    own_mpiexec = f"the mpiexec that came with this {vendor}"
    if not started.is_srun:
        return f"use {own_mpiexec}; `python -m mpi4py --mpi-library` shows where it is installed"
    return srun_advice(vendor, version, launcher.srun_interface()) + f", or use {own_mpiexec}"


def srun_advice(vendor: str, library_version: str, used: str) -> str:
    wanted = _srun_interface_for(vendor, library_version)
    if vendor == "Intel MPI" and wanted == "pmi2":
        return f"use `srun --mpi={wanted}` with I_MPI_PMI_LIBRARY set to Slurm's libpmi2.so"
    if used.startswith(wanted):  # pmix_v4 is pmix
        return f"this build cannot use `srun --mpi={used}`; try another of `srun --mpi=list`"
    return f"use `srun --mpi={wanted}`"


def srun_settings(vendor: str, library_version: str) -> Iterator[tuple[str, str]]:
    """The environment variables with which plain `srun` starts this library."""
    interface = _srun_interface_for(vendor, library_version)
    yield "SLURM_MPI_TYPE", interface
    if vendor == "Intel MPI":
        is_pmix = (launcher.srun_interface() or interface).startswith("pmix")
        yield "I_MPI_PMI_LIBRARY", "libpmix.so.2" if is_pmix else "libpmi2.so.0"


def _srun_interface_for(vendor: str, library_version: str) -> str:
    if "CRAY MPICH" in library_version:
        return "cray_shasta"
    if vendor == "Intel MPI":
        return "pmix" if "libpmix" in _environment.text("I_MPI_PMI_LIBRARY") else "pmi2"
    configured = library_version.replace("--with-pmix=no", "")  # MPICH quotes its configure line
    has_pmix = "--with-pmix" in configured or "--with-pmi=pmix" in configured
    return "pmix" if vendor == "Open MPI" or has_pmix else "pmi2"
