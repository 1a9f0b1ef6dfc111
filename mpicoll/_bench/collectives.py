"""Five collectives, each described once for the parts and the cases that time it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

import mpicoll
from mpicoll._bench import communicators
from mpicoll._bench.ramp import Ramp
from mpicoll._config import Config
from mpicoll._mpi import MPI


@dataclass(frozen=True)
class Collective:
    #: Its array is the input.
    ramp: Ramp
    function: Callable[..., Any]
    #: Those between the input and the group.
    arguments: tuple[object, ...]
    #: The name of the blocking mpi4py method.
    method: str
    expected: Callable[[int], np.ndarray]
    #: The traffic that a rank cannot avoid.
    bus_bytes: float
    #: An ordinary array for the result. On the root of a broadcast, it is the input.
    out: np.ndarray
    #: mpicoll's `out` for a call in place, or None where MPI has only one form.
    in_place: np.ndarray | None
    #: What the mpi4py method takes after its buffers.
    mpi_arguments: tuple[object, ...] = ()

    def ours(self, config: Config | None, out: np.ndarray | None = None) -> Callable[[], Any]:
        function, arguments = self.function, (self.ramp.array, *self.arguments)
        start = functools.partial(function, *arguments, _comm(), out=out, config=config)
        return lambda: start().wait()

    def blocking(self) -> Callable[[], np.ndarray]:
        return self._by_mpi(self.buffers(self.out), self.out)

    def blocking_in_place(self) -> Callable[[], np.ndarray]:
        """MPI leaves the result at the start of the buffer, which may be the longer of the two."""
        assert self.in_place is not None
        whole = max(self.ramp.array, self.in_place, key=len)
        return self._by_mpi((MPI.IN_PLACE, whole), whole[: len(self.out)])

    def buffers(self, out: np.ndarray) -> tuple[np.ndarray, ...]:
        return (out,) if self.method == "Bcast" else (self.ramp.array, out)

    def _by_mpi(self, buffers: tuple[Any, ...], result: np.ndarray) -> Callable[[], np.ndarray]:
        call = functools.partial(getattr(_comm(), self.method), *buffers, *self.mpi_arguments)
        return lambda: call() or result


_comm = communicators.duplicate


def all_reduce_bus_bytes(nbytes: int) -> float:
    ranks = MPI.COMM_WORLD.size
    return 2 * nbytes * (ranks - 1) / ranks


def all_reduce(nbytes: int, dtype: Any) -> Collective:
    ramp = Ramp.of_bytes(nbytes, dtype)
    x, bus_bytes = ramp.array, all_reduce_bus_bytes(ramp.array.nbytes)
    return Collective(
        ramp, mpicoll.all_reduce, ("sum",), "Allreduce", ramp.total, bus_bytes, np.empty_like(x), x
    )


def reduce_scatter(nbytes: int, dtype: Any) -> Collective:
    """`nbytes` is the input's."""
    ramp = Ramp.of_bytes(nbytes, dtype, pieces=MPI.COMM_WORLD.size)
    x, own = ramp.array, _own_piece(len(ramp.array))
    return Collective(
        ramp,
        mpicoll.reduce_scatter_single,
        ("sum", 0),
        "Reduce_scatter_block",
        lambda version: ramp.total(version)[own],
        x.nbytes - x[own].nbytes,
        np.empty_like(x[own]),
        x[own],
    )


def all_gather(nbytes: int, dtype: Any) -> Collective:
    """`nbytes` is the result's."""
    ramp = Ramp.of_bytes(math.ceil(nbytes / MPI.COMM_WORLD.size), dtype)
    whole = np.empty(len(ramp.array) * ramp.ranks, dtype)
    ramp.array = whole[_own_piece(len(whole))]
    return Collective(
        ramp,
        mpicoll.all_gather_single,
        (0,),
        "Allgather",
        lambda version: np.concatenate(list(inputs(ramp, version))),
        whole.nbytes - ramp.array.nbytes,
        np.empty_like(whole),
        whole,
    )


def all_to_all(nbytes: int, dtype: Any) -> Collective:
    ramp = Ramp.of_bytes(nbytes, dtype, pieces=MPI.COMM_WORLD.size)
    x, own = ramp.array, _own_piece(len(ramp.array))
    return Collective(
        ramp,
        mpicoll.all_to_all_single,
        (None, None),
        "Alltoall",
        lambda version: np.concatenate(list(inputs(ramp, version, own))),
        x.nbytes - x[own].nbytes,
        np.empty_like(x),
        x,
    )


def broadcast(nbytes: int, dtype: Any) -> Collective:
    ramp = Ramp.of_bytes(nbytes, dtype)
    x = ramp.array
    return Collective(
        ramp,
        mpicoll.broadcast,
        (0,),
        "Bcast",
        lambda version: ramp.on_rank(0, version),
        x.nbytes * (ramp.ranks > 1),
        np.empty_like(x) if ramp.rank else x,
        None,
    )


def inputs(ramp: Ramp, version: int, part: slice = slice(None)) -> Iterator[np.ndarray]:
    """That part of every rank's input."""
    return (ramp.on_rank(rank, version, part) for rank in range(ramp.ranks))


def _own_piece(length: int) -> slice:
    rank, piece = MPI.COMM_WORLD.rank, length // MPI.COMM_WORLD.size
    return slice(rank * piece, (rank + 1) * piece)


#: Each makes its collective from a size in bytes and a dtype.
FIVE = {
    "all_reduce": all_reduce,
    "reduce_scatter_single": reduce_scatter,
    "all_gather_single": all_gather,
    "all_to_all_single": all_to_all,
    "broadcast": broadcast,
}
