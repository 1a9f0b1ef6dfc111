"""What calls cost one rank of a large simulated group, in which no step is run.

Usage: python -m tests.cluster.simulated [RANKS...]
"""

import functools
import itertools
import statistics
import sys
import time
import tracemalloc
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np

import mpicoll
from mpicoll._collectives import box_map
from mpicoll._engine import plan_cache
from mpicoll._engine.channel import Channel
from mpicoll._engine.plan import Plan
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._native.layout import DONE, Posting, Words
from mpicoll._transports.topology import SPANS_NODES, Topology

RANKS_PER_NODE, ROWS = 128, 1000


class Cost(NamedTuple):
    first_seconds: float
    first_bytes: int
    step_seconds: float  # once the plans are there


def group_of(size):
    """This rank leads the last node but one, or the first of two."""
    from mpi4py import MPI

    width = min(RANKS_PER_NODE, size // 2)
    nodes = [list(range(at, min(at + width, size))) for at in range(0, size, width)]
    rank, topology = nodes[-2][0], Topology.__new__(Topology)
    topology._place(nodes, rank)
    index = {own: at for at, own in enumerate(topology.local)}
    topology.window = SimpleNamespace(index=index, size=len(index), address_limit=None)
    topology.may_mix = topology.may_relay = True
    topology.limit, topology.has_room_for_any_size = None, True
    topology.is_pairwise = topology.is_paced = topology.may_stall = topology.checks_first = False
    topology.posting = Words(Posting())
    handle = MPI.COMM_SELF.handle
    topology.leaders = SimpleNamespace(handle=handle, size=len(nodes), rank=len(nodes) - 2)
    channel = Channel(f"{size} simulated ranks", tuple(range(size)), rank, None)
    channel.comm = SimpleNamespace(handle=handle, size=size, rank=rank)
    channel.topology, channel.why_no_window, channel.is_open = topology, SPANS_NODES, True
    return ProcessGroup(channel.name, channel)


def overlap_map(group):
    """A BoxMap from each rank's slab of a cube to that slab and a plane on each side."""
    size = group.size()
    held = np.zeros((size, 2, 3), int)
    held[:, 1], held[..., 0] = 8, 8 * np.arange(size)[:, None] + (0, 8)
    wanted = held.copy()
    wanted[1:, 0, 0] -= 1
    wanted[:-1, 1, 0] += 1
    rounds = np.full((size, 2), 3), np.stack([held, wanted], 1), np.zeros((size, 2), int)
    with mock.patch.object(box_map, "told_to_all", side_effect=rounds):
        own = (tuple(map(slice, *boxes[group.rank()])) for boxes in (held, wanted))
        return mpicoll.BoxMap(*own, group)


def calls_on(group):
    rank, size, rng = group.rank(), group.size(), np.random.default_rng(0)
    x, rows, near = np.ones(8), np.ones((2 * ROWS, 3)), [(rank - 1) % size, rank + 1]
    anywhere, nearby = rng.integers(size, size=2 * ROWS), rng.choice(near, 2 * ROWS)
    lengths, slab, overlaps = itertools.count(ROWS), np.ones((8, 8, 8)), overlap_map(group)

    def exchange(dest, **options):
        n = next(lengths)
        return mpicoll.exchange(rows[:n], dest[:n], group, **options)

    return {
        "all_reduce": lambda: mpicoll.all_reduce(x, "sum", group),
        "shift": lambda: mpicoll.shift(x, 1, group),
        "redistribute": lambda: mpicoll.redistribute(slab, overlaps),
        "exchange among neighbours": lambda: exchange(nearby, neighbours=near),
        "exchange": lambda: exchange(anywhere),
        "all_gather_single": lambda: mpicoll.all_gather_single(x[:1], 0, group),
    }


def _skip_steps(operation):
    operation.status, operation.is_over = DONE, True
    if operation.plan.is_blocking:  # its last step would have made the rows and the counts
        operation.found = None, None
    return operation


def _timed(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def cost_of(call):
    seal = Plan.seal

    def seal_without_steps(plan, *arguments):
        plan.starter = _skip_steps
        return seal(plan, *arguments)

    def as_first(measure):
        plan_cache.forget(lambda plan: True)
        return measure(call)

    with mock.patch.object(Plan, "seal", seal_without_steps):
        first = min(as_first(_timed) for _ in range(3))
        tracemalloc.start()
        as_first(_timed)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return Cost(first, peak, statistics.median(_timed(call) for _ in range(41)))


def main():
    sizes = list(map(int, sys.argv[1:])) or [10, 100, 1000, 10_000, 100_000]
    mpicoll.barrier(mpicoll.WORLD)
    print(f"{'':26} {'ranks':>7} {'first call':>13} {'its memory':>12} {'later calls':>13}")
    for size in sizes:
        for name, call in calls_on(group_of(size)).items():
            first, nbytes, step = cost_of(call)
            times = f"{first * 1e3:10.2f} ms {nbytes / 1024:8.0f} KiB {step * 1e6:10.1f} us"
            print(f"{name:26} {size:7} {times}", flush=True)
        making = functools.partial(overlap_map, group_of(size))
        print(f"{'BoxMap':26} {size:7} {min(_timed(making) for _ in range(3)) * 1e3:10.2f} ms")


if __name__ == "__main__":
    main()
