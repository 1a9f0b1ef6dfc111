"""mpi4py as an expert calls it: with prepared arguments, and persistent requests where they pay.

What a step communicates is built beforehand as a list of calls without arguments, so one time
loop serves for every form.
"""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mpicoll._mpi import MPI

PERSISTENT_MESSAGES, PERSISTENT_COLLECTIVES = "persistent messages", "persistent collectives"

_Handle = TypeVar("_Handle", bound="MPI.Prequest | MPI.Datatype")
Calls = list[Callable[[], object]]


def prepared(array: np.ndarray, pieces: int = 1) -> tuple[MPI.buffer, int, MPI.Datatype]:
    """The buffer specification that mpi4py reads fastest, since it need not ask NumPy.

    A gather, a scatter and an all-to-all want the count of one of the array's `pieces`.
    """
    return MPI.buffer(array), array.size // pieces, MPI.Datatype.fromcode(array.dtype.char)


@functools.cache
def is_persistable(collective: str) -> bool:
    """Whether the library has a persistent form of `collective`, such as "Allreduce"."""
    if collective == "Allgather" and MPI.get_vendor()[0] == "Intel MPI":
        return False  # Allgather_init crashes in 2021.19, also without mpicoll
    try:
        MPI.COMM_SELF.Barrier_init().Free()
    except NotImplementedError:  # before MPI 4
        return False
    return True


class Swap(NamedTuple):
    """What one `Sendrecv` does."""

    sent: np.ndarray
    dest: int
    got: np.ndarray
    source: int
    #: Tells two swaps with the same peer apart.
    tag: int = 0


class Baseline:
    """Builds the calls of one form, and frees their requests when it is closed.

    `options` says what is persistent. With `is_timed`, `seconds` adds up the time inside MPI.
    """

    def __init__(self, options: Collection[str] = (), *, is_timed: bool = False) -> None:
        self.options, self.seconds = options, 0.0
        self._is_timed = is_timed
        self._handles: list[MPI.Prequest | MPI.Datatype] = []

    def swaps(self, comm: MPI.Comm, swaps: Sequence[Swap]) -> Calls:
        if PERSISTENT_MESSAGES not in self.options or not swaps:
            return [
                self._call(comm.Sendrecv, prepared(sent), dest, tag, prepared(got), source, tag)
                for sent, dest, got, source, tag in swaps
            ]
        requests = [self.owned(comm.Recv_init(prepared(s.got), s.source, s.tag)) for s in swaps]
        requests += [self.owned(comm.Send_init(prepared(s.sent), s.dest, s.tag)) for s in swaps]
        return [
            self._call(MPI.Prequest.Startall, requests),
            self._call(MPI.Prequest.Waitall, requests),
        ]

    def collective(self, comm: MPI.Comm, name: str, *arguments: Any) -> Calls:
        """The blocking call, or else a start and a wait."""
        if not self.persists(name):
            return [self._call(getattr(comm, name), *arguments)]
        request = self.owned(getattr(comm, f"{name}_init")(*arguments))
        return [self.watched(request.Start), self.watched(request.Wait)]

    def all_reduce(self, comm: MPI.Comm, array: np.ndarray, op: MPI.Op) -> Calls:
        return self.collective(comm, "Allreduce", MPI.IN_PLACE, prepared(array), op)

    def persists(self, collective: str) -> bool:
        return PERSISTENT_COLLECTIVES in self.options and is_persistable(collective)

    def owned(self, handle: _Handle) -> _Handle:
        """A request or a datatype, which `close` is to free."""
        self._handles.append(handle)
        return handle

    def watched(self, method: Callable[..., object]) -> Callable[..., object]:
        """For an MPI call whose arguments change from step to step."""
        if not self._is_timed:
            return method
        now = time.perf_counter

        def call(*arguments: Any) -> None:
            began = now()
            method(*arguments)
            self.seconds += now() - began

        return call

    def close(self) -> None:
        while self._handles:
            self._handles.pop().Free()

    def _call(self, method: Callable[..., object], *arguments: Any) -> Callable[[], object]:
        return functools.partial(self.watched(method), *arguments)


def overlapped(collective: Calls, others: Calls) -> Calls:
    """A persistent collective starts before the other calls, and is awaited after them."""
    return [*collective[:-1], *others, collective[-1]]
