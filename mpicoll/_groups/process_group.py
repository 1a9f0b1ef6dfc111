"""Groups, and the cache that lets equal ones share a communicator."""

from __future__ import annotations

import functools
import hashlib
import operator
import threading
import zlib
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from mpicoll._config import default_config
from mpicoll._diagnosis.reports import format_ranks
from mpicoll._engine.channel import Channel
from mpicoll._mpi import MPI
from mpicoll._process import opening, session
from mpicoll._transports import tags

Ranks = tuple[int, ...]

_LONGEST_RANK_TEXT = 48


class ProcessGroup:
    """An ordered set of ranks. Get one from WORLD, `new_group` or a mesh's `get_group`.

    >>> WORLD.size(), WORLD.group_name
    (2, 'world')
    """

    __module__ = "mpicoll"
    __slots__ = ("_known_channel", "_name", "_periodic")

    def __init__(self, _name: str, _channel: Channel | None, _periodic: bool = False) -> None:
        self._name, self._known_channel, self._periodic = _name, _channel, _periodic

    def rank(self) -> int:
        """This process's rank within the group, or -1 if it is no member."""
        return self._channel.rank

    def size(self) -> int:
        return self._channel.size

    @property
    def group_name(self) -> str:
        """A name that collectives accept in place of the group."""
        return self._name

    @property
    def comm(self) -> MPI.Intracomm:
        """An mpi4py communicator for the caller's own use. All members make the first access.

        >>> WORLD.comm.allreduce(1)
        2
        """
        plain: MPI.Intracomm = callers_comm(self)
        return plain

    @property
    def _channel(self) -> Channel:
        """It may not be open yet. Asking for it communicates with nobody."""
        return self._known_channel or _world_channel()

    def __repr__(self) -> str:
        return f"ProcessGroup({self._name!r})"

    def __deepcopy__(self, memo: Any) -> ProcessGroup:
        return self


#: All ranks of MPI.COMM_WORLD.
WORLD = ProcessGroup("world", None)

by_name: dict[str, ProcessGroup] = {WORLD.group_name: WORLD}
_by_ranks: dict[Ranks, ProcessGroup] = {}
_callers_comms: dict[Hashable, MPI.Intracomm] = {}
_lock = threading.RLock()


def _world_channel() -> Channel:
    with _lock:
        if WORLD._known_channel is None:
            session.start()
            world = MPI.COMM_WORLD
            WORLD._known_channel = Channel("world", tuple(range(world.size)), world.rank, world.Dup)
            _by_ranks[WORLD._known_channel.world_ranks] = WORLD
        return WORLD._known_channel


def checked_ranks(call: str, argument: str, ranks: Iterable[Any]) -> Ranks:
    try:
        listed = list(ranks)
        if any(isinstance(rank, bool) for rank in listed):
            raise TypeError
        numbers = tuple(map(operator.index, listed))
    except TypeError:
        raise TypeError(f"{call}: {argument}={ranks!r} must list world ranks as integers") from None
    size = WORLD.size()
    if not numbers or len(set(numbers)) != len(numbers):
        raise ValueError(f"{call}: {argument}={listed} must list one or more ranks, each once")
    if outside := [rank for rank in numbers if not 0 <= rank < size]:
        raise ValueError(
            f"{call}: {argument} lists rank {outside[0]}, but the world has ranks 0 to {size - 1}"
        )
    return numbers


def rank_text(ranks: Ranks) -> str:
    """Short, and different for different lists."""
    text = format_ranks(ranks)
    if len(text) <= _LONGEST_RANK_TEXT:
        return text
    return f"{text[:24]}...{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"


def _create_comm(name: str, ranks: Ranks) -> MPI.Intracomm:
    # Either all members have made WORLD by now or none has, since making it is collective.
    parent = WORLD._channel.comm if WORLD._channel.is_open else MPI.COMM_WORLD
    if parent is MPI.COMM_WORLD and len(ranks) == parent.size:
        # Open MPI's Create_group sends ordinary messages, which the caller might receive.
        return MPI.Intracomm(parent.Split(0, ranks.index(parent.rank)))
    return _comm_within(parent, name, ranks)


def _comm_within(parent: MPI.Intracomm, name: str, ranks: Sequence[int]) -> MPI.Intracomm:
    """Only `ranks` take part, and it need not keep its place among the parent's collectives."""
    everyone = parent.Get_group()
    members = everyone.Incl(ranks)
    try:
        tag = tags.FIRST_CREATION + zlib.crc32(name.encode()) % tags.CREATIONS
        return parent.Create_group(members, tag)
    finally:
        members.Free()
        everyone.Free()


def subgroup(parent: ProcessGroup, ranks: Sequence[int], timeout: float | None) -> ProcessGroup:
    """The open group of some ranks of an open group. They all call this, and wait."""
    within = parent._channel
    name = f"split[{within.name}: {rank_text(tuple(ranks))}]"
    with _lock:
        if name not in by_name:
            members = tuple(within.world_ranks[rank] for rank in ranks)
            make_comm = functools.partial(_comm_within, within.comm, name, ranks)
            channel = Channel(name, members, ranks.index(within.rank), make_comm)
            by_name[name] = ProcessGroup(name, channel)
    opening.open_channel(by_name[name]._channel, timeout)
    return by_name[name]


def callers_comm(group: ProcessGroup, grid: Ranks = (), periodic: Sequence[bool] = ()) -> Any:
    """It is Cartesian if there is a grid. One that the caller has freed is made anew."""
    channel, timeout = group._channel, default_config().timeout
    key, what = (channel, grid, tuple(periodic)), f"making a communicator of group {channel.name!r}"
    if channel.rank < 0:
        raise ValueError(
            f"comm: rank {WORLD.rank()} is no member of group {channel.name!r}; "
            "only its members may ask for its communicator"
        )

    def make() -> None:
        plain = _comm_within(channel.comm, what, range(channel.size))
        _callers_comms[key] = plain.Create_cart(grid, periodic, reorder=False) if grid else plain
        if grid:
            plain.Free()

    if not _callers_comms.get(key):
        channel.check_usable()
        opening.open_channel(channel, timeout, what)
        opening.run_collectively(key, what, channel.world_ranks, make, timeout)
    return _callers_comms[key]


def _register(name: str, ranks: Ranks) -> ProcessGroup:
    rank = ranks.index(WORLD.rank()) if WORLD.rank() in ranks else -1
    channel = Channel(name, ranks, rank, functools.partial(_create_comm, name, ranks))
    return by_name.setdefault(name, ProcessGroup(name, channel))


def group_of_ranks(ranks: Ranks, periodic: bool = False) -> ProcessGroup:
    """The one unnamed group with these checked ranks in this order."""
    with _lock:
        _world_channel()
        if ranks not in _by_ranks:
            _by_ranks[ranks] = _register(f"ranks[{rank_text(ranks)}]", ranks)
        group = _by_ranks[ranks]
        if not periodic:
            return group
        name = f"periodic[{group.group_name}]"
        return by_name.setdefault(name, ProcessGroup(name, group._channel, periodic))


def new_group(ranks: Iterable[int], name: str | None = None) -> ProcessGroup:
    """The group of the listed world ranks, in that order.

    All members must call this, and wait for each other. Other ranks may call it too, and get a
    group whose `rank()` is -1. Calls with equal arguments return the same group. Each name has
    a communicator of its own, so two threads can use two names for the same ranks.

    >>> backwards = new_group([1, 0], name="backwards")
    >>> all_gather_single([rank], 0, "backwards").tolist()
    [1, 0]
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"new_group: name={name!r} must be a string or None")
    members = checked_ranks("new_group", "ranks", ranks)
    with _lock:
        if name is None:
            group = group_of_ranks(members)
        elif name in by_name:
            group = by_name[name]
        elif not name or name.startswith(("ranks[", "periodic[", "comm[", "split[")):
            raise ValueError(f"new_group: name={name!r} is reserved; choose another")
        else:
            group = _register(name, members)
    if (taken := group._channel.world_ranks) != members:
        raise ValueError(
            f"new_group: name={name!r} belongs to the group of ranks {format_ranks(taken)}; "
            "choose another"
        )
    if group.rank() >= 0:
        opening.open_channel(group._channel, default_config().timeout)
    return group
