"""What each rank finds on its node, and what rank 0 makes of it."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mpicoll
from mpicoll._cli.doctor.report import counted
from mpicoll._diagnosis.rank_lists import format_ranks
from mpicoll._process import launch_guard
from mpicoll._transports.window import TURNED_OFF
from mpicoll._tuning import MIB

_SHOWN = 4  # nodes, and ranks of a node
_SMALL_SHM_BYTES = 64 * MIB  # a container's default
_EQUAL_ON_ALL_RANKS = ("MPICOLL_TRANSPORT", "MPICOLL_CHECK", "MPICOLL_TRACE", "MPICOLL_WINDOW")


class Rank(NamedTuple):
    world_rank: int
    node: int  # its lowest world rank
    host: str
    cpus: frozenset[int]
    cpus_of_node: int
    free_shm_bytes: int | None
    why_no_window: str
    settings: dict[str, str]


Node = Sequence[Rank]


def survey(world_rank: int, node: int, why_no_window: str) -> Rank:
    free = None
    with contextlib.suppress(OSError):
        free = shutil.disk_usage("/dev/shm").free
    settings = {
        "the MPI library": launch_guard.library_name(),
        "mpicoll's version": mpicoll.__version__,
        **{name: os.environ.get(name, "") for name in _EQUAL_ON_ALL_RANKS},
    }
    host, cpus = socket.gethostname(), frozenset(os.sched_getaffinity(0))
    return Rank(world_rank, node, host, cpus, os.cpu_count() or 1, free, why_no_window, settings)


def by_node(ranks: Sequence[Rank]) -> list[Node]:
    nodes = defaultdict(list)
    for rank in ranks:
        nodes[rank.node].append(rank)
    return list(nodes.values())


def describe(nodes: Sequence[Node]) -> Iterator[str]:
    for node in nodes[:_SHOWN]:
        ranks = format_ranks(rank.world_rank for rank in node)
        yield f"{node[0].host}: rank{'s' * (len(node) > 1)} {ranks}; {_binding(node)}; {_shm(node)}"
    if len(nodes) > _SHOWN:
        yield f"and {len(nodes) - _SHOWN} more"


def _binding(node: Node) -> str:
    if all(len(rank.cpus) >= rank.cpus_of_node for rank in node):
        return f"not bound, {counted(node[0].cpus_of_node, 'CPU')}"
    sets = [f"[{format_ranks(sorted(rank.cpus))}]" for rank in node]
    if len(node) > 1 and len(set(sets)) == 1:
        return f"all bound to CPUs {sets[0]}"
    return f"bound to CPUs {' '.join(sets[:_SHOWN])}{' ...' * (len(sets) > _SHOWN)}"


def _shm(node: Node) -> str:
    free = node[0].free_shm_bytes
    return "no /dev/shm" if free is None else f"{free // MIB:,} MiB free in /dev/shm"


def warnings(nodes: Sequence[Node]) -> Iterator[str]:
    """One for each kind of trouble, however many nodes have it."""
    if crowded := [(node, found) for node in nodes if (found := _crowding(node))]:
        ranks, cpus = crowded[0][1]
        yield (
            f"{ranks} ranks share {counted(cpus, 'CPU')} on {_hosts([n for n, _ in crowded])}, "
            "and will wait for each other\nstart fewer ranks on a node, or mend their binding"
        )
    if small := [node for node in nodes if (node[0].free_shm_bytes or 0) <= _SMALL_SHM_BYTES]:
        yield (
            f"{_shm(small[0])} on {_hosts(small)}; MPI may die of SIGBUS when it runs out\n"
            "in a container, raise it with --shm-size"
        )
    if apart := [node for node in nodes if len(node) > 1 and _has_lost_window(node[0])]:
        yield (
            f"no shared window on {_hosts(apart)}, so collectives there take the slower MPI "
            f"transport\n{apart[0][0].why_no_window}"
        )


def _has_lost_window(rank: Rank) -> bool:
    return bool(rank.why_no_window) and TURNED_OFF not in rank.why_no_window


def _crowding(node: Node) -> tuple[int, int] | None:
    """The numbers of ranks and CPUs, for a set of CPUs that confines more ranks than it has."""
    masks = Counter(rank.cpus for rank in node)
    for cpus in (*masks, frozenset[int]().union(*masks)):
        if (ranks := sum(count for mask, count in masks.items() if mask <= cpus)) > len(cpus):
            return ranks, len(cpus)
    return None


def _hosts(nodes: Sequence[Node]) -> str:
    others = f" and {counted(len(nodes) - 1, 'other node')}" if len(nodes) > 1 else ""
    return nodes[0][0].host + others


def disagreements(ranks: Sequence[Rank]) -> Iterator[str]:
    for name, value in ranks[0].settings.items():
        if other := next((rank for rank in ranks if rank.settings[name] != value), None):
            yield (
                f"{name} must be equal on all ranks, but is {value!r} on rank 0 and "
                f"{other.settings[name]!r} on rank {other.world_rank} ({other.host})"
            )
