"""The calls that begin after a rank of the job has failed.

One that can never finish is refused before it sends anything, since a message to a rank that has
finalized MPI may block for good.

A call of the failed rank itself, as from an exit handler, has the sequence number of whatever its
peers do next. It must meet their exit handlers' calls, as it would in plain MPI, and never a call
of their time loop. So it waits until the peers are cleaning up too, and is refused if they had
stopped at another call.
"""

from __future__ import annotations

import functools
import time

from mpicoll._diagnosis import failures, reports, threads
from mpicoll._engine import waiting
from mpicoll._engine.channel import Channel
from mpicoll._process.state import channels
from mpicoll._tuning import PEER_CHECK_SECONDS


def guard() -> None:
    """Once a failure is known. Any thread may call this."""
    for channel in list(channels):
        if failures.has_failed:
            channel.farewells.note_stop(channel.started)
        channel.guard_calls(_check)


def answer() -> None:
    """For a long wait: a rank that is in its exit handlers tells a peer that has asked."""
    for channel in list(channels) if reports.is_past_main() and threads.may_call_mpi() else ():
        channel.farewells.collect()
        if channel.farewells.clean_ups:
            channel.farewells.announce_clean_up()


@functools.cache
def _take_in_messages(channel: Channel) -> None:
    """Once. A rank that has been away from MPI needs many probes to see what has come meanwhile."""
    deadline = time.monotonic() + PEER_CHECK_SECONDS
    while threads.may_call_mpi() and time.monotonic() < deadline:
        channel.farewells.collect()


def _check(channel: Channel) -> None:
    subject, farewells = reports.LateCall(channel), channel.farewells
    _take_in_messages(channel)
    subject.check_peers()
    if not (failures.has_failed and threads.may_call_mpi()):
        return

    def out_of_step() -> list[int]:
        stops = farewells.clean_ups.items()
        return [rank for rank, stop in stops if stop not in (None, farewells.stopped_at)]

    def has_answers() -> bool:
        farewells.collect()
        return bool(out_of_step()) or farewells.are_all_leaving()

    farewells.announce_clean_up()
    waiting.block(has_answers, subject, None)
    if ranks := out_of_step():
        why = f"{reports.name_ranks(channel, ranks)} had stopped at another call"
        raise reports.hopeless(subject.headline(), why)
    subject.check_peers()
