"""Giving back the communicators and the memory of groups that have ended.

Ranks free communicators and drop meshes at different times, so nothing here waits for a peer. A
rank sends its farewell, and closes the channel at some later time when the peers' have come.
"""

from __future__ import annotations

import weakref

from mpicoll._diagnosis.farewell import Farewell
from mpicoll._engine import plan_cache
from mpicoll._engine.channel import Channel
from mpicoll._process import failure, state

#: Channels that this rank has finished with, until their peers have too.
_retired: list[Channel] = []
#: The channels that last only as long as some group object, each with that object.
_owners: dict[Channel, weakref.ref[object]] = {}
_owners_at_last_search = 0


def retire(channel: Channel) -> None:
    """No call will start on it any more. A finaliser may call this."""
    if not channel.is_open:
        return
    _retired.append(channel)
    # The ranks of another world may end long before this one makes a group or exits.
    if channel.spans_worlds and not failure.is_forked_from_rank:
        _say_farewell(channel)


def close_with(owner: object, channel: Channel) -> None:
    """Retire the channel some time after the program has dropped `owner`."""
    _owners[channel] = weakref.ref(owner)


def retire_dropped(at_once: bool = False) -> None:
    """Plans keep their groups alive, so it shows only without them which groups have been dropped.

    The others must then plan again, so this waits until the number of groups has doubled.
    """
    global _owners_at_last_search
    with state.lock:
        if not _owners or (len(_owners) <= 2 * _owners_at_last_search and not at_once):
            return
        for channel in list(_owners):
            channel.try_to_finish()
            plan_cache.let_go_of_group(channel)
        for channel, owner in list(_owners.items()):
            if owner() is None:
                del _owners[channel]
                retire(channel)
        _owners_at_last_search = len(_owners)


def close_retired() -> None:
    """Release what can be released without waiting."""
    with state.lock:
        for channel in list(_retired):
            if not (_say_farewell(channel) and channel.farewells.are_exchanged()):
                continue
            # An exit must stay known, for the waits that it makes hopeless.
            if not any(x.exiting for x in channel.farewells.received.values()):
                _retired.remove(channel)
                state.channels.remove(channel)
                channel.close()


def disconnect_other_worlds() -> None:
    """At exit, once all farewells have come. MPI_Finalize would wait for the ranks there."""
    for channel in [x for x in _retired if x.spans_worlds]:
        _retired.remove(channel)
        state.channels.remove(channel)
        channel.comm.Free()
        channel.topology.close()


def _say_farewell(channel: Channel) -> bool:
    if has_finished := channel.try_to_finish():
        channel.farewells.send(Farewell(channel.started, exiting=False))
    return has_finished
