"""Collectives on a world that spans nodes: their times, and their traffic between the nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import mpicoll
from mpicoll import WORLD
from mpicoll._bench import harness, loopback
from mpicoll._bench.case import KIB, MIB, SUBJECT, Contender, Settings, Trial, equal_to
from mpicoll._bench.part import BASELINE, Effort, Part, row
from mpicoll._bench.ramp import Ramp
from mpicoll._bench.results import Record
from mpicoll._bench.units import size_text
from mpicoll._mpi import MPI

_SMALL_BYTES = KIB
#: Small calls are timed in loops, since ranks leave a barrier further apart than one takes.
_LOOP_LENGTH, _CROWDED_LOOP_LENGTH = 100, 10
#: Calls to a count: enough that a stray message of a barrier is 1% of it at most.
_COUNTED_LARGE_CALLS, _COUNTED_SMALL_CALLS = 4, 100


class _Calls(NamedTuple):
    ramp: Ramp
    #: mpicoll's call, which gives a lazy result.
    ours: Callable[[], Any]
    #: The blocking mpi4py call, which fills `out`.
    theirs: Callable[[], object]
    out: np.ndarray
    expected: Callable[[int], np.ndarray]
    #: The least that can cross between the nodes, as a multiple of one rank's input.
    least: float


def _sum(settings: Settings, nbytes: int, nodes: Sequence[int]) -> _Calls:
    ramp = Ramp.of_bytes(nbytes, settings.dtype)
    x, out, comm, config = ramp.array, np.empty_like(ramp.array), MPI.COMM_WORLD, settings.config
    return _Calls(
        ramp,
        lambda: mpicoll.all_reduce(x, "sum", WORLD, config=config),
        lambda: comm.Allreduce(x, out),
        out,
        ramp.total,
        2 * (len(nodes) - 1),
    )


def _max(settings: Settings, nbytes: int, nodes: Sequence[int]) -> _Calls:
    ramp = Ramp.of_bytes(nbytes, np.empty(0, settings.dtype).real.dtype)  # complex has no order
    x, out, comm, config = ramp.array, np.empty_like(ramp.array), MPI.COMM_WORLD, settings.config
    return _Calls(
        ramp,
        lambda: mpicoll.all_reduce(x, "max", WORLD, config=config),
        lambda: comm.Allreduce(x, out, MPI.MAX),
        out,
        lambda version: functools.reduce(np.maximum, _inputs(ramp, version)),
        2 * (len(nodes) - 1),
    )


def _all_gather(settings: Settings, nbytes: int, nodes: Sequence[int]) -> _Calls:
    ramp, comm, config = Ramp.of_bytes(nbytes, settings.dtype), MPI.COMM_WORLD, settings.config
    x, out = ramp.array, np.empty(ramp.array.size * comm.size, settings.dtype)
    return _Calls(
        ramp,
        lambda: mpicoll.all_gather_single(x, 0, WORLD, config=config),
        lambda: comm.Allgather(x, out),
        out,
        lambda version: np.concatenate(list(_inputs(ramp, version))),
        (len(nodes) - 1) * comm.size,
    )


def _reduce_scatter(settings: Settings, nbytes: int, nodes: Sequence[int]) -> _Calls:
    comm, config = MPI.COMM_WORLD, settings.config
    ramp = Ramp.of_bytes(nbytes, settings.dtype, pieces=comm.size)
    x, out = ramp.array, np.empty_like(ramp.array[_own_piece(ramp)])
    return _Calls(
        ramp,
        lambda: mpicoll.reduce_scatter_single(x, "sum", 0, WORLD, config=config),
        lambda: comm.Reduce_scatter_block(x, out),
        out,
        lambda version: ramp.total(version)[_own_piece(ramp)],
        len(nodes) - 1,
    )


def _all_to_all(settings: Settings, nbytes: int, nodes: Sequence[int]) -> _Calls:
    comm, config = MPI.COMM_WORLD, settings.config
    ramp = Ramp.of_bytes(nbytes, settings.dtype, pieces=comm.size)
    x, out = ramp.array, np.empty_like(ramp.array)
    return _Calls(
        ramp,
        lambda: mpicoll.all_to_all_single(x, None, None, WORLD, config=config),
        lambda: comm.Alltoall(x, out),
        out,
        lambda version: np.concatenate(list(_inputs(ramp, version, _own_piece(ramp)))),
        sum(ranks * (comm.size - ranks) for ranks in nodes) / comm.size,
    )


def _broadcast(settings: Settings, nbytes: int, nodes: Sequence[int]) -> _Calls:
    ramp, comm, config = Ramp.of_bytes(nbytes, settings.dtype), MPI.COMM_WORLD, settings.config
    x = ramp.array
    out = np.empty_like(x) if comm.rank else x
    return _Calls(
        ramp,
        lambda: mpicoll.broadcast(x, 0, WORLD, config=config),
        lambda: comm.Bcast(out),
        out,
        lambda version: ramp.on_rank(0, version),
        len(nodes) - 1,
    )


def _inputs(ramp: Ramp, version: int, part: slice = slice(None)) -> Iterator[np.ndarray]:
    return (ramp.on_rank(rank, version, part) for rank in range(ramp.ranks))


def _own_piece(ramp: Ramp) -> slice:
    length = ramp.array.size // ramp.ranks
    return slice(ramp.rank * length, (ramp.rank + 1) * length)


#: With the bytes of each rank's input.
_MEMBERS = {
    "sum": (_sum, MIB),
    "max": (_max, MIB),
    "all_gather": (_all_gather, MIB),
    "reduce_scatter": (_reduce_scatter, MIB),
    "all_to_all": (_all_to_all, MIB),
    "broadcast": (_broadcast, MIB),
    "sum_8": (_sum, 8),
    "sum_512": (_sum, 512),
    "all_to_all_512": (_all_to_all, 512),
}


@functools.cache
def _ranks_on_nodes() -> list[int]:
    node = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
    counts = MPI.COMM_WORLD.allgather(0 if node.Get_rank() else node.Get_size())
    node.Free()
    return [count for count in counts if count]


def _measure(member: str, settings: Settings, effort: Effort) -> Iterator[Record]:
    (build, nbytes), nodes = _MEMBERS[member], _ranks_on_nodes()
    calls, is_small = build(settings, nbytes, nodes), nbytes <= _SMALL_BYTES
    length = (_CROWDED_LOOP_LENGTH if effort.crowded else _LOOP_LENGTH) if is_small else 1
    ours, theirs = calls.ours, calls.theirs

    def our_loop() -> Any:
        for _ in range(length):
            result = ours().wait()
        return result

    def their_loop() -> np.ndarray:
        for _ in range(length):
            theirs()
        return calls.out

    contenders = [Contender(SUBJECT, our_loop), Contender(BASELINE, their_loop)]
    trial = Trial(contenders, calls.ramp.rewrite, equal_to(calls.expected))
    measured = harness.measure(trial, effort.seconds, longest_turn=1)
    details = {"ranks_on_nodes": nodes, **_traffic(calls, is_small)}
    label = f"{member.rstrip('_0123456789')}, {size_text(nbytes)}"
    yield row(member, label, measured, length, in_mean=not is_small, details=details)


def _traffic(calls: _Calls, is_small: bool) -> Record:
    least = calls.least * calls.ramp.array.nbytes
    if not least:
        return {"traffic": None, "note": "one node"}
    if not loopback.is_shared():
        return {"traffic": None}
    repeats = _COUNTED_SMALL_CALLS if is_small else _COUNTED_LARGE_CALLS
    ours = loopback.traffic_of(lambda: calls.ours().wait(), repeats)
    theirs = loopback.traffic_of(calls.theirs, repeats)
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
