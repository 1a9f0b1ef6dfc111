"""The hardware and the software that a run's figures belong to."""

from __future__ import annotations

import contextlib
import os
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import mpicoll
from mpicoll._mpi import MPI


def count_nodes() -> int:
    node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    is_first = node.rank == 0
    node.Free()
    return int(MPI.COMM_WORLD.allreduce(int(is_first)))


def hardware() -> dict[str, Any]:
    """All ranks must call it. Processor and memory are those of the caller's node."""
    comm = MPI.COMM_WORLD
    cpus = comm.allgather({(MPI.Get_processor_name(), cpu) for cpu in os.sched_getaffinity(0)})
    return {
        "ranks": comm.size,
        "nodes": count_nodes(),
        "cpus": len(set().union(*cpus)),
        "processor": _processor(),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        "system": platform.platform(),
    }


def software() -> dict[str, str]:
    vendor, version = MPI.get_vendor()
    versions = {
        "mpi": f"{vendor} {'.'.join(map(str, version))}",
        "mpicoll": mpicoll.__version__,
        "python": platform.python_version(),
    }
    for package in ("mpi4py", "numpy", "numba", "numba-mpi", "torch"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return platform.machine()
