"""How much of its node's memory a rank may count on. Finding out needs no other rank."""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

from mpicoll import _environment, _mpi
from mpicoll._tuning import MIB

# mpiexec comes before srun, since in a Slurm job it starts its daemons as a step.
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "PALS_LOCAL_SIZE")
_LIMIT_FILES = {"cgroup": ("memory.limit_in_bytes",), "cgroup2": ("memory.max", "memory.high")}


def bytes_per_rank(process: Path = Path("/proc/self")) -> int:
    """A cgroup is taken to hold all ranks of the node, as that of a job or a container does."""
    physical = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    return min([physical, *_cgroup_limits(process), *_slurm_limits()]) // ranks_on_node()


def address_limit() -> int | None:
    """The bytes of virtual memory that this process may have (`ulimit -v`)."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def _slurm_limits() -> Iterator[int]:
    """Slurm may enforce `--mem` or `--mem-per-cpu` by polling, without a cgroup. 0 means all."""
    per_node, per_cpu, cpus = (
        int(text) if (text := _environment.text(f"SLURM_{name}")).isdecimal() else 0
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    yield from (mebibytes * MIB for mebibytes in (per_node, per_cpu * cpus) if mebibytes)


def ranks_on_node() -> int:
    for variable in _LOCAL_SIZES:
        if (count := _environment.text(variable)).isdecimal() and int(count):
            return int(count)
    # Slurm lists all nodes, as in "128(x3),64". The fullest one counts.
    if counts := re.findall(r"(?:^|,)([1-9]\d*)", _environment.text("SLURM_STEP_TASKS_PER_NODE")):
        return max(map(int, counts))
    return min(_mpi.MPI.COMM_WORLD.size, os.cpu_count() or 1) if _mpi.is_running() else 1


def _cgroup_limits(process: Path) -> Iterator[int]:
    with contextlib.suppress(OSError, ValueError):  # no cgroups, or not Linux
        for kind, folder in _cgroup_folders(process):
            for name in _LIMIT_FILES[kind]:
                with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                    yield int((folder / name).read_text())


def _cgroup_folders(process: Path) -> Iterator[tuple[str, Path]]:
    """The process's own and those above it, since Slurm limits the job and not the task."""
    own = {}
    for line in (process / "cgroup").read_text(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for line in (process / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, system = line.partition(" - ")
        kind = system.partition(" ")[0]
        if kind in own:
            # A container may have just its own part of the tree mounted.
            root, place = mount.split()[3:5]
            inside = own[kind].relative_to(root) if own[kind].is_relative_to(root) else Path()
            yield from ((kind, place / level) for level in (inside, *inside.parents))
