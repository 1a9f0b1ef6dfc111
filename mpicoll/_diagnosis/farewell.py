"""How a rank tells its group that it will start no more collectives.

These are point-to-point messages, because a collective would be matched with the very
operations that the leaving rank never started.
"""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mpicoll._diagnosis import failures
from mpicoll._diagnosis.failures import Failure
from mpicoll._mpi import MPI
from mpicoll._transports import tags

_NEAR_RANKS = 16  # on each side
#: In a failed job a rank waits this long for its peers' farewells, and then finalizes MPI.
HASTE_SECONDS = 0.5
#: Each use of a channel may leave a message from each peer, and MPI should not store many.
_RESUMPTIONS_PER_COLLECTION = 16


class Farewell(NamedTuple):
    started: int  # how many of the group's operations the rank started
    exiting: bool  # if not, it freed the communicator
    has_finished: bool = True  # them all. If not, another farewell follows.


class Break(NamedTuple):
    """A rank refuses further calls. Each rank that hears of it does too, and passes it on."""

    rank: int
    started: int  # the first call that cannot count on it
    cause: str


class Farewells:
    """Across nodes a rank tells only some peers. Those that raise then tell theirs."""

    def __init__(self, comm: MPI.Intracomm, on_one_node: bool) -> None:
        size = comm.Get_size()
        near = range(1, size if on_one_node else min(size, _NEAR_RANKS))
        far = (1 << power for power in range((size - 1).bit_length()))
        self._distances = sorted({way for step in (*near, *far) for way in (step, size - step)})
        self._comm = comm
        self._sending: list[MPI.Request] = []
        #: If so, the peers may be in MPI_Finalize, where a send to them can block for good.
        self.has_left = False
        self._breaks: list[MPI.Request] = []
        self._lock = threading.Lock()
        self.received: dict[int, Farewell] = {}
        #: How many calls this rank had started when a failure stopped it, if one has.
        self.stopped_at: int | None = None
        #: The same of the peers that are cleaning up or have left.
        self.clean_ups: dict[int, int | None] = {}
        self._has_announced = False
        self._left_in_haste: set[int] = set()
        #: The earliest that `collect` has heard of.
        self.heard_break: Break | None = None
        #: How many calls had been started when the channel was last taken over, and last freed.
        self._resumed_at = self._freed_at = -1
        self._resumptions = 0

    def send(self, farewell: Farewell) -> None:
        """None counts after the first that `has_finished`."""
        if not self.has_left:
            self.has_left = farewell.has_finished
            news = [*farewell, self.stopped_at, _brief_failure()]
            self._sending += self._tell_peers(news, tags.FAREWELL)

    def announce_free(self, started: int) -> None:
        """The communicator has been freed, but another may yet take its channel over."""
        if started > self._freed_at:
            self._freed_at = started
            self._sending = [request for request in self._sending if not request.Test()]
            self.send(Farewell(started, exiting=False, has_finished=False))

    def resume(self, started: int) -> None:
        """One has done so, and what the peers have announced so far no longer holds."""
        self._resumed_at, self._resumptions = started, self._resumptions + 1
        if self.received or not self._resumptions % _RESUMPTIONS_PER_COLLECTION:
            self.collect()

    def note_stop(self, started: int) -> None:
        """Only the first counts."""
        self.stopped_at = started if self.stopped_at is None else self.stopped_at

    def announce_clean_up(self) -> None:
        if not (self.has_left or self._has_announced):
            self._has_announced = True
            self._sending += self._tell_peers([self.stopped_at, _brief_failure()], tags.CLEAN_UP)

    def spread(self, news: Break) -> None:
        if not self.has_left:
            self._breaks += self._tell_peers(news, tags.BREAK)

    def collect(self) -> dict[int, Farewell]:
        """Those that have come so far, by group rank."""
        with self._lock:
            for rank, (*fields, stopped_at, failure) in self._receive(tags.FAREWELL):
                self.received[rank] = Farewell(*fields)
                if failure:
                    self.clean_ups[rank] = stopped_at
                    self._left_in_haste.add(rank)
                _note(failure)
            for rank, (stopped_at, failure) in self._receive(tags.CLEAN_UP):
                self.clean_ups[rank] = stopped_at
                _note(failure)
            for _, fields in self._receive(tags.BREAK):
                news = Break(*fields)
                self.heard_break = min(self.heard_break or news, news, key=lambda x: x.started)
            self.received = {rank: x for rank, x in self.received.items() if self._holds(x)}
            return dict(self.received)

    def _holds(self, farewell: Farewell) -> bool:
        return farewell.exiting or farewell.has_finished or farewell.started > self._resumed_at

    def _receive(self, tag: int) -> Iterator[tuple[int, list[Any]]]:
        status = MPI.Status()
        while self._comm.Iprobe(MPI.ANY_SOURCE, tag, status):
            self._comm.Recv(text := bytearray(status.count), status.source, tag)
            yield status.source, json.loads(text)

    def are_all_leaving(self) -> bool:
        return len(self.clean_ups.keys() | self.received.keys()) == len(self._distances)

    def are_exchanged(self) -> bool:
        everyone = sum(x.has_finished for x in self.collect().values()) == len(self._distances)
        return everyone and self.has_left and MPI.Request.Testall(self._sending)

    def _tell_peers(self, news: Sequence[Any], tag: int) -> list[MPI.Request]:
        comm, message, gone = self._comm, json.dumps(news).encode(), self._may_have_finalized()
        peers = ((comm.rank + step) % comm.size for step in self._distances)
        return [comm.Isend(message, peer, tag) for peer in peers if peer not in gone]

    def _may_have_finalized(self) -> set[int]:
        """Only in a failed job does a peer go on without waiting for this rank's farewell."""
        if not failures.first:
            return set()
        left = {rank for rank, farewell in self.collect().items() if farewell.has_finished}
        is_old_news = time.monotonic() - failures.known_since > HASTE_SECONDS / 2
        return left if is_old_news else left & self._left_in_haste


def _brief_failure() -> Failure | None:
    """The first in the job that this rank knows of. It travels with its other news."""
    return failures.first and failures.first._replace(calls_started=None)


def _note(failure: list[Any] | None) -> None:
    if failure:
        failures.note(Failure(*failure))
