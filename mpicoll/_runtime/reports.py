"""Saying what a rank is waiting for, and what went wrong."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from mpicoll._errors import CollectiveError, CollectiveMismatch
from mpicoll._mpi import MPI
from mpicoll._runtime import threads
from mpicoll._tuning import MAX_OUTSTANDING

if TYPE_CHECKING:
    from mpicoll._runtime.channel import Channel
    from mpicoll._runtime.operation import Operation

_UNUSED_TAG = 2  # a probe that finds a message returns without making progress
_STRAGGLER_SECONDS = 1.0


def format_ranks(ranks: Iterable[int]) -> str:
    """In the order given, with runs shortened: "0-3,7"."""
    runs: list[list[int]] = []
    for rank in ranks:
        if runs and rank == runs[-1][1] + 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    return ",".join(
        f"{first}-{last}" if last > first + 1 else ",".join(map(str, range(first, last + 1)))
        for first, last in runs
    )


def name_ranks(channel: Channel, group_ranks: Iterable[int]) -> str:
    """World ranks, which are what launchers print, and group ranks where those differ."""
    own = list(group_ranks)
    world = [channel.world_ranks[rank] for rank in own]
    noun = "rank" if len(own) == 1 else "ranks"
    in_group = "" if world == own else f" (group {noun} {format_ranks(own)})"
    return f"{noun} {format_ranks(world)}{in_group}"


def headline(name: str, tag: str, channel: Channel) -> str:
    return f"{name} (tag {tag!r}) on group {channel.name!r}"


class _OnChannel:
    """A wait that needs the peers to have started operation number `sequence`."""

    def __init__(self, channel: Channel, sequence: int, peers: Iterable[int]) -> None:
        self._channel, self._sequence, self._peers = channel, sequence, peers

    def headline(self) -> str:
        raise NotImplementedError

    def details(self) -> list[str]:
        if not (window := self._channel.window):
            return []
        missing = [rank for rank in self._peers if not window.has_arrived(rank, self._sequence)]
        if missing:
            return [f"not arrived: {name_ranks(self._channel, missing)}"]
        return [
            "all ranks have arrived:",
            *_calls(self._channel, {r: window.description(r, self._sequence) for r in self._peers}),
        ]

    def keep_mpi_moving(self) -> None:
        if threads.may_call_mpi():
            self._channel.comm.Iprobe(MPI.ANY_SOURCE, _UNUSED_TAG)

    def check_peers(self) -> None:
        if not threads.may_call_mpi():
            return
        for rank, farewell in self._channel.farewells.collect().items():
            if farewell.started <= self._sequence:
                deed = "exited" if farewell.exiting else "freed the communicator"
                raise CollectiveError(
                    "\n  ".join(
                        (
                            f"{self.headline()} can never finish: "
                            f"{name_ranks(self._channel, [rank])} {deed} without starting it",
                            *self.details(),
                        )
                    )
                )


class PendingOperation(_OnChannel):
    def __init__(self, operation: Operation) -> None:
        super().__init__(operation.plan.channel, operation.sequence, operation.plan.pattern.peers)
        self._operation = operation

    def headline(self) -> str:
        return headline(self._operation.plan.pattern.name, self._operation.tag, self._channel)

    def details(self) -> list[str]:
        operation = self._operation
        return [
            f"call {operation.sequence} of the group: {operation.plan.pattern.description}",
            f"started by {name_ranks(self._channel, [self._channel.rank])} "
            f"at {operation.call_site}, on transport {operation.plan.transport!r}",
            *super().details(),
        ]


class BackPressure(_OnChannel):
    def __init__(self, channel: Channel, sequence: int) -> None:
        super().__init__(channel, sequence, range(channel.size))

    def headline(self) -> str:
        return f"a call on group {self._channel.name!r}, {MAX_OUTSTANDING} calls ahead of a peer,"

    def keep_mpi_moving(self) -> None:
        super().keep_mpi_moving()
        os.sched_yield()


def mismatch(
    subject: str, channel: Channel, calls: Mapping[int, str], site: str
) -> CollectiveMismatch:
    lines = (f"{subject}: the ranks made calls that do not match", *_calls(channel, calls))
    here = f"{name_ranks(channel, [channel.rank])} made its call at {site}"
    return CollectiveMismatch("\n  ".join((*lines, here)))


def window_mismatch(operation: Operation) -> CollectiveMismatch:
    """Read each rank's call from the window. Peers of a neighbour exchange may be late."""
    channel, sequence = operation.plan.channel, operation.sequence
    window, deadline = channel.window, time.monotonic() + _STRAGGLER_SECONDS
    assert window is not None
    ranks = range(channel.size)
    while not all(window.has_arrived(r, sequence) for r in ranks) and time.monotonic() < deadline:
        time.sleep(0.001)
    calls = {
        rank: window.description(rank, sequence)
        if window.has_arrived(rank, sequence)
        else "nothing yet"
        for rank in ranks
    }
    return mismatch(PendingOperation(operation).headline(), channel, calls, operation.call_site)


def _calls(channel: Channel, calls: Mapping[int, str]) -> list[str]:
    ranks_by_call: dict[str, list[int]] = {}
    for rank, call in calls.items():
        ranks_by_call.setdefault(call, []).append(rank)
    return [f"{name_ranks(channel, ranks)}: {call}" for call, ranks in ranks_by_call.items()]
