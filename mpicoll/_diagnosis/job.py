"""What the launcher tells a process about its job. None of it starts MPI or asks a peer."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import socket
from pathlib import Path

from mpicoll import _environment, _mpi
from mpicoll._diagnosis import launcher

_JOB_NAMES = ("PMIX_NAMESPACE", "PALS_APID", "FLUX_JOB_ID", "I_MPI_HYDRA_UUID")
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_LONGEST_NAME = 120

_known_to_mpi: tuple[int, int] | None = None


def rank_and_size() -> tuple[int, int]:
    """In the world: as MPI has said, or else as the launcher does."""
    global _known_to_mpi
    if not _known_to_mpi and _mpi.is_running():
        _known_to_mpi = _mpi.MPI.COMM_WORLD.rank, _mpi.MPI.COMM_WORLD.size
    if _known_to_mpi:
        return _known_to_mpi
    return (started.task, started.tasks) if (started := launcher.find()) else (0, 1)


def history_root() -> Path | None:
    """The folder above the jobs' own, or None if the history is turned off."""
    return _environment.path("MPICOLL_HISTORY_DIR", "mpicoll-history")


@functools.cache
def folder() -> Path | None:
    """This job's, for its histories and its board."""
    try:
        return root.absolute() / name() if (root := history_root()) else None
    except FileNotFoundError:  # the working directory has been removed
        return None


@functools.cache
def name() -> str:
    """Equal on all ranks of one launch, different between launches, and fit to name a folder."""
    return re.sub(r"[^\w.-]+", "-", _raw_name(), flags=re.ASCII)[-_LONGEST_NAME:]


def _raw_name() -> str:
    allocation, step = _environment.text("SLURM_JOB_ID"), _environment.text("SLURM_STEP_ID")
    if restarts := _environment.text("SLURM_RESTART_COUNT"):  # a requeued job keeps its number
        allocation = f"{allocation}-restart{restarts}"
    prefix = f"slurm-{allocation}-" if allocation else ""
    if "MPI_LOCALNRANKS" in os.environ and (address := _hydra_address()):
        return f"{prefix}mpiexec-{address}"
    # Open MPI's mpiexec runs its remote daemons in a step, which its local ranks are not part of.
    if allocation and step and "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return f"slurm-{allocation}.{step}"
    for variable in _JOB_NAMES:
        if value := _environment.text(variable):
            return prefix + value
    return f"{prefix}{socket.gethostname()}-{os.getppid()}"


def _hydra_address() -> str:
    """MPICH's mpiexec names no job, but its proxy on each node is told where it listens."""
    with contextlib.suppress(OSError, IndexError):
        for process in launcher.ancestors():
            words = (process / "cmdline").read_bytes().split(b"\0")
            if b"--control-port" in words:
                options = dict(itertools.pairwise(words))
                spawn = options.get(b"--pgid", b"0")  # a spawned world has the same mpiexec
                address = options[b"--control-port"] + (b"" if spawn == b"0" else b"." + spawn)
                return address.decode(errors="replace")
    return ""


def local_size() -> int:
    """How many ranks were started on this node, or 0 if the launcher does not say."""
    for variable in _LOCAL_SIZES:
        if (count := _environment.text(variable)).isdecimal():
            return int(count)
    return len(re.findall(r"\d+", _environment.text("SLURM_GTIDS")))


def is_on_one_node(world_size: int) -> bool:
    """False also when the launcher does not say."""
    return local_size() == world_size
