"""How a rank tells its group that it will start no more collectives.

These are point-to-point messages, because a collective would be matched with the very
operations that the leaving rank never started.
"""

from __future__ import annotations

import json
import threading
from array import array
from typing import NamedTuple

from mpicoll._mpi import MPI
from mpicoll._transports import tags

_NEAR_RANKS = 32


class Farewell(NamedTuple):
    started: int  # how many of the group's operations the rank started
    exiting: int  # if not, it freed the communicator
    has_finished: int = True  # them all. If not, another farewell follows.


class Break(NamedTuple):
    """A rank refuses further calls. Each rank that hears of it does too, and passes it on."""

    rank: int
    started: int  # the first call that cannot count on it
    cause: str


class Farewells:
    """Across nodes a rank tells only some peers. One of them raising is enough to end the job."""

    def __init__(self, comm: MPI.Intracomm, on_one_node: bool) -> None:
        size = comm.Get_size()
        near = range(1, size if on_one_node else min(size, _NEAR_RANKS))
        far = (1 << power for power in range((size - 1).bit_length()))
        self._distances = sorted({*near, *far})
        self._comm = comm
        self._sending: list[MPI.Request] = []
        #: If so, the peers may be in MPI_Finalize, where a send to them can block for good.
        self.has_left = False
        self._alarms: list[MPI.Request] = []
        self._lock = threading.Lock()
        self.received: dict[int, Farewell] = {}
        #: The earliest that `collect` has heard of.
        self.heard_break: Break | None = None

    def send(self, farewell: Farewell) -> None:
        """None counts after the first that `has_finished`."""
        if not self.has_left:
            self.has_left = bool(farewell.has_finished)
            self._sending += self._tell_peers(array("q", farewell), tags.FAREWELL)

    def raise_alarm(self) -> None:
        """Tell the peers that the job is about to be aborted. Nobody receives these messages."""
        if not self.has_left:
            self._alarms += self._tell_peers(b"", tags.ALARM)

    def spread(self, news: Break) -> None:
        if not self.has_left:
            self._alarms += self._tell_peers(json.dumps(news).encode(), tags.BREAK)

    def hears_alarm(self) -> bool:
        return self._comm.Iprobe(MPI.ANY_SOURCE, tags.ALARM)

    def collect(self) -> dict[int, Farewell]:
        """Those that have come so far, by group rank."""
        status, message = MPI.Status(), array("q", Farewell(0, 0))
        with self._lock:
            while self._comm.Iprobe(MPI.ANY_SOURCE, tags.FAREWELL, status):
                self._comm.Recv(message, status.source, tags.FAREWELL)
                self.received[status.source] = Farewell(*message)
            while self._comm.Iprobe(MPI.ANY_SOURCE, tags.BREAK, status):
                self._comm.Recv(text := bytearray(status.count), status.source, tags.BREAK)
                news = Break(*json.loads(text))
                self.heard_break = min(self.heard_break or news, news, key=lambda x: x.started)
            return dict(self.received)

    def are_exchanged(self) -> bool:
        everyone = sum(x.has_finished for x in self.collect().values()) == len(self._distances)
        return everyone and self.has_left and MPI.Request.Testall(self._sending)

    def _tell_peers(self, message: bytes | array[int], tag: int) -> list[MPI.Request]:
        comm = self._comm
        return [
            comm.Isend(message, (comm.rank + step) % comm.size, tag) for step in self._distances
        ]
