"""The groups that stand for the caller's mpi4py communicators.

Each communicator has its own duplicate, so threads that were given separate communicators stay
separate. It is cached as an MPI attribute, which also tells us when the caller frees it.
"""

from __future__ import annotations

import collections
import functools
import threading
from typing import Any

from mpicoll._config import default_config
from mpicoll._engine.channel import Channel
from mpicoll._groups.process_group import (
    OF_WORLD,
    WORLD,
    Family,
    FamilyOnDuplicate,
    ProcessGroup,
    Ranks,
    by_name,
    end,
    rank_text,
)
from mpicoll._model.quoting import shown
from mpicoll._mpi import MPI
from mpicoll._process import closing, opening, reuse, session

_FREED = "its communicator has been freed"

_seen: collections.Counter[Ranks] = collections.Counter()
#: The mesh of each Cartesian communicator's group that has served as one.
meshes: dict[ProcessGroup, Any] = {}
#: A tenth of the time that asking MPI for the attribute takes.
by_handle: dict[int, ProcessGroup] = {}
_families: dict[ProcessGroup, Family] = {}
_lock = threading.RLock()  # a signal handler may call too


@functools.cache
def _keyval() -> int:
    session.start()
    return MPI.Comm.Create_keyval(delete_fn=_on_free)


def _on_free(comm: MPI.Comm, keyval: int, group: ProcessGroup) -> None:
    by_handle.pop(comm.handle, None)
    if comm == MPI.COMM_SELF:
        return  # MPI is finalizing
    _families.pop(group, None)  # the meshes that were made with `comm=` outlive it
    if (grid := meshes.pop(group, None)) is not None:
        for own in grid._family.groups.values():
            by_name.pop(f"periodic[{own.group_name}]", None)
            if own is not group:
                end(own, _FREED)
                closing.retire(own._channel)
    end(group, _FREED)  # also since its plans know it by a handle that MPI will reuse
    reuse.release(group._channel)


def check_communicator(call: str, argument: str, comm: object) -> MPI.Intracomm:
    if isinstance(comm, MPI.Comm) and comm == MPI.COMM_NULL:
        raise ValueError(f"{call}: {argument} is MPI.COMM_NULL: it was freed, or lacks this rank")
    session.start()
    if not isinstance(comm, MPI.Comm) or comm.Is_inter():
        raise TypeError(f"{call}: {argument}={shown(comm)} must be an mpi4py intracommunicator")
    return MPI.Intracomm(comm)


def world_ranks_of(comm: MPI.Intracomm) -> Ranks:
    """A process of another world, such as a spawned one, is -1 less its rank in `comm`."""
    members, everyone = comm.Get_group(), MPI.COMM_WORLD.Get_group()
    found = members.Translate_ranks(None, everyone)
    members.Free()
    everyone.Free()
    if MPI.UNDEFINED not in found:
        return tuple(found)
    return tuple(-1 - own if rank == MPI.UNDEFINED else rank for own, rank in enumerate(found))


def group_of_communicator(call: str, given: MPI.Comm) -> ProcessGroup:
    if given == MPI.COMM_WORLD:
        return by_handle.setdefault(given.handle, WORLD)
    comm = check_communicator(call, "group", given)
    with _lock:
        group: ProcessGroup | None = comm.Get_attr(_keyval())  # type: ignore[assignment]
        if group is None:
            ranks = world_ranks_of(comm)
            count = _seen[ranks] = _seen[ranks] + 1
            name = f"comm[{rank_text(ranks)}]#{count}"
            periodic = comm.topology == MPI.CART and MPI.Cartcomm(comm).periods == [1]
            channel = Channel(name, ranks, comm.rank, comm.Dup)
            group = by_name[name] = ProcessGroup(name, channel, periodic)
            reuse.searches[channel] = reuse.Search(channel, comm)
            comm.Set_attr(_keyval(), group)
            by_handle[comm.handle] = group
        return group


def family_of(call: str, comm: MPI.Intracomm) -> Family:
    """That of the meshes that are made with `comm=`."""
    if (group := group_of_communicator(call, comm)) is WORLD:
        return OF_WORLD
    with _lock:
        if group not in _families:
            name, ranks = f"{group.group_name}/mesh", group._channel.world_ranks
            _families[group] = FamilyOnDuplicate(name, ranks, comm)
        family = _families[group]
    if group._channel.spans_worlds:  # then only the duplicate joins the members
        opening.open_channel(
            family.group(group._channel.world_ranks)._channel, default_config().timeout
        )
    return family
