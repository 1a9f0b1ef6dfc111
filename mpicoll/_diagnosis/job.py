"""What the launcher tells a process about its job. None of it needs MPI or the other ranks."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import re
import socket

from mpicoll import _environment
from mpicoll._diagnosis import launcher

_JOB_NAMES = ("PMIX_NAMESPACE", "PALS_APID", "FLUX_JOB_ID", "I_MPI_HYDRA_UUID")
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_LONGEST_NAME = 120


@functools.cache
def name() -> str:
    """Equal on all ranks of one launch, different between launches, and fit to name a folder."""
    return re.sub(r"[^\w.-]+", "-", _raw_name(), flags=re.ASCII)[-_LONGEST_NAME:]


def _raw_name() -> str:
    allocation, step = _environment.text("SLURM_JOB_ID"), _environment.text("SLURM_STEP_ID")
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


def is_on_one_node(world_size: int) -> bool:
    """False also when the launcher does not say."""
    for variable in _LOCAL_SIZES:
        if local_size := _environment.text(variable):
            return local_size == str(world_size)
    return _environment.text("SLURM_STEP_NUM_NODES") == "1"
