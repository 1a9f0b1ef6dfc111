"""The hardware and the software that a run's figures belong to."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import time
from importlib import metadata
from pathlib import Path
from typing import Any

import mpicoll
from mpicoll._mpi import MPI

#: Ten ticks of the kernel's clock.
_PROBE_SECONDS = 0.1
#: A run is disturbed once other work takes so many cores.
BUSY_CORES = 0.5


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


def thread_level() -> str:
    """As MPI4PY_RC_THREAD_LEVEL spells it. MPICH is much faster at "single" than at "multiple"."""
    levels = ("single", "funneled", "serialized", "multiple")
    return {getattr(MPI, f"THREAD_{name.upper()}"): name for name in levels}[MPI.Query_thread()]


def busy_cores() -> float:
    """The cores that other work takes while all ranks sleep, on the busiest node. Collective."""
    MPI.COMM_WORLD.Barrier()
    began, before = time.perf_counter(), _busy_seconds()
    time.sleep(_PROBE_SECONDS)
    cores = (_busy_seconds() - before) / (time.perf_counter() - began)
    return float(MPI.COMM_WORLD.allreduce(cores, MPI.MAX))


def _busy_seconds() -> float:
    fields = Path("/proc/stat").read_text().split(maxsplit=9)[1:9]
    user, nice, system, _idle, _iowait, irq, softirq, steal = map(int, fields)
    return (user + nice + system + irq + softirq + steal) / os.sysconf("SC_CLK_TCK")


def software() -> dict[str, str]:
    vendor, version = MPI.get_vendor()
    versions = {
        "mpi": f"{vendor} {'.'.join(map(str, version))}",
        "mpicoll": mpicoll.__version__,
        "python": platform.python_version(),
    }
    for package in ("mpi4py", "numpy", "numba", "torch"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions


def _processor() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            return found[1]
    return platform.machine()
