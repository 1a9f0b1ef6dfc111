"""The calls that a rank makes after it has failed, as from an exit handler.

Such a call has the sequence number of whatever its peers do next. It must meet their exit handlers'
calls, as it would in plain MPI, and never a call of their time loop. So it waits until the peers
are cleaning up too, and is refused if they had made other calls by then.
"""

from __future__ import annotations

import functools
import time

from mpicoll._diagnosis import reports, threads
from mpicoll._engine import waiting
from mpicoll._engine.channel import Channel
from mpicoll._process.state import channels

_NAP_SECONDS = 0.002


def guard() -> None:
    """For a rank that has just failed."""
    for channel in list(channels) if threads.may_call_mpi() else ():
        if channel.size > 1:
            channel.farewells.announce_clean_up(channel.started)
            channel.hold(functools.partial(_wait_for_peers, channel, channel.started))


def answer() -> None:
    """For a long wait: a rank whose program has ended well is cleaning up too."""
    for channel in list(channels) if reports.is_past_main() and threads.may_call_mpi() else ():
        channel.farewells.collect()
        if channel.farewells.clean_ups:
            channel.farewells.announce_clean_up(None)


def _wait_for_peers(channel: Channel, started: int) -> None:
    farewells = channel.farewells

    def has_answers() -> bool:
        farewells.collect()
        counts = farewells.clean_ups.values()
        return any(count not in (None, started) for count in counts) or farewells.are_all_leaving()

    subject = _Peers(channel)
    waiting.block(has_answers, subject, None)
    for rank, count in farewells.clean_ups.items():
        if count not in (None, started):
            why = f"{reports.name_ranks(channel, [rank])} had stopped at another call"
            raise reports.hopeless(subject.headline(), why)
    channel.resume()


class _Peers:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def headline(self) -> str:
        return f"a call on group {self._channel.name!r}, made after this rank had failed,"

    def details(self) -> list[str]:
        return ["it begins once the other ranks have failed too, or reached their exit handlers"]

    def not_arrived(self) -> list[int]:
        return []

    def keep_mpi_moving(self) -> None:
        time.sleep(_NAP_SECONDS)

    def check_peers(self) -> None:
        """Their leaving is what it waits for."""
