"""What a process has open, from its first use of MPI to its exit."""

from __future__ import annotations

import threading

from mpicoll._diagnosis.views import Subject
from mpicoll._engine.channel import Channel

TOO_LATE = "mpicoll has shut down; register exit handlers that use it after importing it"

#: The open channels.
channels: list[Channel] = []
#: Groups that some thread is still making.
unfinished_openings: set[Subject] = set()
has_shut_down = False
#: Held while channels are closed, or their farewells read.
lock = threading.RLock()


def exited_world_ranks() -> set[int]:
    """Those that are known to have reached their exit."""
    with lock:
        return {
            channel.world_ranks[rank]
            for channel in list(channels)
            for rank, farewell in channel.farewells.collect().items()
            if farewell.exiting and channel.world_ranks[rank] >= 0  # not of a spawned world
        }
