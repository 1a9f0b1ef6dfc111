"""Collectives on a world that spans nodes: their times, and their traffic between the nodes."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mpicoll._bench import collectives, harness, loopback
from mpicoll._bench.case import KIB, MIB, SUBJECT, Contender, Settings, Trial, equal_to
from mpicoll._bench.collectives import Collective
from mpicoll._bench.part import BASELINE, Effort, Part, row
from mpicoll._bench.results import Record
from mpicoll._bench.units import size_text
from mpicoll._mpi import MPI

_SMALL_BYTES = KIB
#: Small calls are timed in loops, since ranks leave a barrier further apart than one takes.
_LOOP_LENGTH, _CROWDED_LOOP_LENGTH = 100, 10
#: Calls to a count: enough that a stray message of a barrier is 1% of it at most.
_COUNTED_LARGE_CALLS, _COUNTED_SMALL_CALLS = 4, 100


def _max(nbytes: int, dtype: Any) -> Collective:
    total = collectives.all_reduce(nbytes, np.empty(0, dtype).real.dtype)  # complex has no order

    def expected(version: int) -> np.ndarray:
        return functools.reduce(np.maximum, collectives.inputs(total.ramp, version))

    return dataclasses.replace(
        total, arguments=("max",), mpi_arguments=(MPI.MAX,), expected=expected
    )


def _all_gather(nbytes: int, dtype: Any) -> Collective:
    return collectives.all_gather(nbytes * MPI.COMM_WORLD.size, dtype)


#: With the bytes of each rank's input.
_MEMBERS = {
    "sum": (collectives.all_reduce, MIB),
    "max": (_max, MIB),
    "all_gather": (_all_gather, MIB),
    "reduce_scatter": (collectives.reduce_scatter, MIB),
    "all_to_all": (collectives.all_to_all, MIB),
    "broadcast": (collectives.broadcast, MIB),
    "sum_8": (collectives.all_reduce, 8),
    "sum_512": (collectives.all_reduce, 512),
    "all_to_all_512": (collectives.all_to_all, 512),
}


def _least_bytes(collective: Collective, nodes: Sequence[int]) -> float:
    """That can cross between nodes with so many ranks on each."""
    ranks, links = sum(nodes), len(nodes) - 1
    inputs = {
        "Allreduce": 2 * links,
        "Allgather": links * ranks,
        "Reduce_scatter_block": links,
        "Alltoall": sum(here * (ranks - here) for here in nodes) / ranks,
        "Bcast": links,
    }
    return inputs[collective.method] * collective.ramp.array.nbytes


@functools.cache
def _ranks_on_nodes() -> list[int]:
    node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    counts = MPI.COMM_WORLD.allgather(0 if node.Get_rank() else node.Get_size())
    node.Free()
    return [count for count in counts if count]


def _measure(member: str, settings: Settings, effort: Effort) -> Iterator[Record]:
    (build, nbytes), nodes = _MEMBERS[member], _ranks_on_nodes()
    collective, is_small = build(nbytes, settings.dtype), nbytes <= _SMALL_BYTES
    length = (_CROWDED_LOOP_LENGTH if effort.crowded else _LOOP_LENGTH) if is_small else 1
    calls = {SUBJECT: collective.ours(settings.config), BASELINE: collective.blocking()}
    contenders = [Contender(name, _repeated(call, length)) for name, call in calls.items()]
    trial = Trial(contenders, collective.ramp.rewrite, equal_to(collective.expected))
    measured = harness.measure(trial, effort.seconds, longest_turn=1)
    traffic = _traffic(calls, _least_bytes(collective, nodes), is_small)
    details = {"ranks_on_nodes": nodes, **traffic}
    label = f"{member.rstrip('_0123456789')}, {size_text(nbytes)}"
    yield row(member, label, measured, length, in_mean=not is_small, details=details)


def _repeated(call: Callable[[], Any], length: int) -> Callable[[], Any]:
    def loop() -> Any:
        for _ in range(length):
            result = call()
        return result

    return loop


def _traffic(calls: dict[str, Callable[[], Any]], least: float, is_small: bool) -> Record:
    if not least:
        return {"traffic": None, "note": "one node"}
    if not loopback.is_shared():
        return {"traffic": None}
    repeats = _COUNTED_SMALL_CALLS if is_small else _COUNTED_LARGE_CALLS
    ours, theirs = (loopback.traffic_of(call, repeats) for call in calls.values())
    note = f"bytes {ours.nbytes / least:.2f} and {theirs.nbytes / least:.2f} times the least"
    return {
        "least_bytes": least,
        "traffic": {
            name: {"bytes": nbytes, "multiple": nbytes / least, "segments": segments}
            for name, (nbytes, segments) in ((SUBJECT, ours), (BASELINE, theirs))
        },
        "note": note + f"; segments {ours.segments:.1f} and {theirs.segments:.1f}" * is_small,
    }


NODES = Part(
    "nodes",
    "against blocking mpi4py, with what each puts on `lo` between emulated nodes",
    tuple(_MEMBERS),
    _measure,
)
