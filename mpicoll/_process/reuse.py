"""Letting a new communicator take over the channel of a freed one with the same ranks.

Opening a channel takes milliseconds, so that of a freed communicator stays open, and *idle*. At a
new communicator's first call, its ranks find out in one reduction whether there is a channel that
is idle on all of them, after the same number of calls. If a rank has yet to free it, or has closed
it already, they open a new one. So ranks need not agree on when to free, or on what to keep.
"""

from __future__ import annotations

import itertools
import os
import time
from array import array

from mpicoll._diagnosis import failures, threads
from mpicoll._engine.channel import Channel
from mpicoll._mpi import MPI
from mpicoll._process import closing, state
from mpicoll._tuning import PEER_CHECK_SECONDS

#: Each holds one or two of MPI's communicators, and a ring of at most some megabytes.
MOST_IDLE = 16
_SPIN_SECONDS = 0.0005  # after which a late peer may be waiting for this core
_NO_OFFERS = array("q", [0]) * (2 * MOST_IDLE)

#: The oldest first. Whoever pops one owns it, which makes a lock needless.
_idle: dict[Channel, bool] = {}
_serials = itertools.count()


class Search:
    """How the channel of one of the caller's communicators opens.

    It outlives a wait that timed out or was interrupted, and the next call takes it up again.
    """

    def __init__(self, channel: Channel, comm: MPI.Intracomm) -> None:
        self._channel, self._comm = channel, comm
        #: By their places in the reduction. No other search can offer them meanwhile.
        self.offers: dict[int, Channel] = {}
        self.request: MPI.Request | None = None

    def succeeds_at_once(self) -> bool:
        """The usual case, without a helper thread: a channel fits, and the peers are punctual."""
        if self.request is not None or failures.first or not self._start():
            return False
        began = time.monotonic()
        while not self.request.Test():  # type: ignore[attr-defined]
            if (waited := time.monotonic() - began) > PEER_CHECK_SECONDS:
                return False
            if waited > _SPIN_SECONDS:
                os.sched_yield()
        return self._take_over()

    def finish(self) -> MPI.Intracomm | None:
        """It blocks. Unless it has opened the channel, it gives a new communicator for that."""
        if self.request is None:
            self._start()
        self.request.Wait()  # type: ignore[union-attr]
        if self._take_over():
            return None
        self._channel.check_usable()  # the caller may have given up, and freed the communicator
        comm = self._comm.Dup()
        self._channel.serial = comm.bcast(next(_serials))
        return comm

    def begin_again(self) -> None:
        """MPI has refused a communicator, on all ranks."""
        self.request = None

    def _start(self) -> bool:
        """Each offer is a digest and its complement, which survive a bitwise AND if all agree."""
        self._bits = bits = _NO_OFFERS[:]
        for idle in idle_like(self._channel):
            place = idle.serial % MOST_IDLE
            if place in self.offers or not _idle.pop(idle, False):
                continue
            self.offers[place] = idle
            if idle.try_to_finish() and not idle.is_broken:
                bits[place] = hash((idle.serial, idle.started, idle.salt))
                bits[MOST_IDLE + place] = ~bits[place]
        self.request = self._comm.Iallreduce(MPI.IN_PLACE, bits, MPI.BAND)
        return bool(self.offers)

    def _take_over(self) -> bool:
        bits, channel = self._bits, self._channel
        for place in sorted(self.offers):
            idle = self.offers.pop(place)
            if channel.is_open or bits[place] != ~bits[MOST_IDLE + place]:
                keep(idle)
            else:
                channel.take_over(idle)
                state.channels[state.channels.index(idle)] = channel
                del searches[channel]
        return channel.is_open


#: For each channel of a communicator that is yet to be opened.
searches: dict[Channel, Search] = {}


def opens_at_once(channel: Channel) -> bool:
    search = searches.get(channel)
    return search is not None and search.succeeds_at_once()


def idle_like(channel: Channel) -> list[Channel]:
    return [idle for idle in list(_idle) if idle.world_ranks == channel.world_ranks]


def release(channel: Channel) -> None:
    """Its communicator has been freed. A finaliser may call this."""
    if (search := searches.get(channel)) and search.request is None:
        del searches[channel]
    if channel.is_open and not (channel.is_broken or channel.spans_worlds):
        keep(channel)
    else:
        closing.retire(channel)


def keep(channel: Channel) -> None:
    _idle[channel] = True
    if len(_idle) > MOST_IDLE:
        _retire(list(_idle)[:-MOST_IDLE])


def retire_all() -> None:
    _retire(list(_idle))


def retire_useless() -> None:
    """Those that a peer has retired, and that it can close only with this rank's farewell."""
    for idle in list(_idle):
        if idle.is_broken or any(x.has_finished for x in idle.farewells.collect().values()):
            _retire([idle])


def _retire(channels: list[Channel]) -> None:
    for channel in channels:
        if _idle.pop(channel, False):
            closing.retire(channel)


def announce_frees() -> None:
    """For a long wait. A peer may be waiting for a call on a communicator that was freed here."""
    with state.lock:
        offered = [x for search in list(searches.values()) for x in list(search.offers.values())]
        for idle in [*_idle, *offered] if threads.may_call_mpi() else ():
            idle.farewells.announce_free(idle.started)
