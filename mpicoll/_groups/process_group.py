"""Groups, and the cache that lets equal ones share a communicator."""

from __future__ import annotations

import functools
import hashlib
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from mpicoll import _mpi
from mpicoll._arguments import entries
from mpicoll._config import default_config
from mpicoll._diagnosis.rank_lists import format_ranks
from mpicoll._engine.channel import Channel
from mpicoll._errors import CollectiveMismatch
from mpicoll._groups import habits
from mpicoll._groups.creation import comm_within, in_listed_order
from mpicoll._model.quoting import clipped, shown
from mpicoll._mpi import MPI
from mpicoll._process import opening, session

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

    @habits.not_a_number
    def rank(self) -> int:
        """This process's rank within the group, or -1 if it is no member."""
        return self._channel.rank

    @habits.not_a_number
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

    def __dir__(self) -> list[str]:
        """A debugger reads whatever is listed, and these would wait for the other ranks."""
        hidden = {"comm", "_channel", "_numba_type_", *habits.ON_GROUPS}
        return sorted({*super().__dir__()} - hidden)

    def __bool__(self) -> bool:
        """Outside the group, mpi4py's `if comm:` is false and PyTorch's `if group:` is true."""
        if self._known_channel is not None and self._known_channel.rank < 0:
            raise TypeError(
                f"this rank is no member of {self!r}, which has no truth value there; "
                "test group.rank() >= 0, or group is not None"
            )
        return True

    def __eq__(self, other: object) -> bool:
        """As in mpi4py, it equals MPI.COMM_NULL on the ranks that are no members."""
        if not (_mpi.is_imported() and isinstance(other, MPI.Comm)):
            return NotImplemented
        if self is WORLD:
            return other == MPI.COMM_WORLD
        return other == MPI.COMM_NULL and self._channel.rank < 0

    __hash__ = object.__hash__

    def __deepcopy__(self, memo: Any) -> ProcessGroup:
        return self


habits.add_advice(ProcessGroup, habits.ON_GROUPS)

#: All ranks of MPI.COMM_WORLD.
WORLD = ProcessGroup("world", None)

by_name: dict[str, ProcessGroup] = {WORLD.group_name: WORLD}
_callers_comms: dict[Hashable, MPI.Intracomm] = {}
_lock = threading.RLock()


def _world_channel() -> Channel:
    with _lock:
        if WORLD._known_channel is None:
            session.start()
            ranks = tuple(range(MPI.COMM_WORLD.size))
            make_comm = functools.partial(_create_comm, None, ranks)
            WORLD._known_channel = Channel("world", ranks, MPI.COMM_WORLD.rank, make_comm)
            OF_WORLD.groups[ranks] = WORLD
        return WORLD._known_channel


def checked_ranks(call: str, argument: str, ranks: Iterable[Any]) -> Ranks:
    try:
        listed = list(entries(call, argument, ranks))
        if any(isinstance(rank, bool) for rank in listed):
            raise TypeError
        numbers = tuple(map(operator.index, listed))
    except TypeError:
        raise TypeError(
            f"{call}: {argument}={shown(ranks)} must list world ranks as integers"
        ) from None
    size = WORLD.size()
    if not numbers or len(set(numbers)) != len(numbers):
        raise ValueError(
            f"{call}: {argument}={shown(listed)} must list one or more ranks, each once"
        )
    if outside := [rank for rank in numbers if not 0 <= rank < size]:
        raise ValueError(
            f"{call}: {argument} lists rank {shown(outside[0])}, "
            f"but the world has ranks 0 to {size - 1}"
        )
    return numbers


def rank_text(ranks: Ranks) -> str:
    """Short, and different for different lists."""
    text = format_ranks(ranks)
    if len(text) <= _LONGEST_RANK_TEXT:
        return text
    return f"{text[:24]}...{hashlib.blake2b(text.encode(), digest_size=8).hexdigest()}"


def _create_comm(
    name: str | None, ranks: Ranks, base: Channel | None = None, comm: MPI.Intracomm | None = None
) -> MPI.Intracomm:
    """The members meet in an order that all are sure to share, and then compare their lists.

    `comm` is the caller's communicator of `base`, which serves if that reaches beyond the world.
    """
    # Either all members have made a wider group by now or none has, since that is collective.
    spans_worlds = bool(base and min(base.world_ranks) < 0)
    wider = base if base and (base.is_open or spans_worlds) else WORLD._channel
    parent = wider.comm if wider.is_open else comm if comm and spans_worlds else MPI.COMM_WORLD
    if parent is MPI.COMM_WORLD and len(ranks) == parent.size:
        # Open MPI's Create_group sends ordinary messages, which the caller might receive.
        meeting = parent.Dup()
    else:
        members = set(ranks)
        places = [at for at, rank in enumerate(wider.world_ranks) if rank in members]
        meeting = comm_within(parent, name or format_ranks(places), places)
    listed = ranks
    if spans_worlds:  # each world has its own numbers
        place_of = {rank: at for at, rank in enumerate(wider.world_ranks)}
        listed = tuple(place_of[rank] for rank in ranks)
    own = f"ranks [{rank_text(listed)}]" + f", name={name!r}" * (name is not None)
    what = "making a group" if name is None else f"making group {name!r}"
    return in_listed_order(meeting, what, own, ranks.index(MPI.COMM_WORLD.rank))


def subgroup(parent: ProcessGroup, ranks: Sequence[int], timeout: float | None) -> ProcessGroup:
    """The open group of some ranks of an open group. They all call this, and wait."""
    within = parent._channel
    name = f"split[{within.name}: {rank_text(tuple(ranks))}]"
    with _lock:
        if name not in by_name:
            members = tuple(within.world_ranks[rank] for rank in ranks)
            make_comm = functools.partial(comm_within, within.comm, f"split {list(ranks)}", ranks)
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
        plain = comm_within(channel.comm, f"comm {key[1:]}", range(channel.size))
        _callers_comms[key] = plain.Create_cart(grid, periodic, reorder=False) if grid else plain
        if grid:
            plain.Free()

    if not _callers_comms.get(key):
        channel.check_usable()
        opening.open_channel(channel, timeout, what)
        opening.run_collectively(key, what, channel.world_ranks, make, timeout)
    return _callers_comms[key]


def _register(name: str, ranks: Ranks, make_comm: Callable[[], MPI.Intracomm]) -> ProcessGroup:
    rank = ranks.index(WORLD.rank()) if WORLD.rank() in ranks else -1
    return by_name.setdefault(name, ProcessGroup(name, Channel(name, ranks, rank, make_comm)))


class Family:
    """Unnamed groups, among which those with the same ranks in the same order are one.

    The world has a family, and so have the meshes on each of the caller's communicators.
    """

    def __init__(
        self, prefix: str = "", whole: ProcessGroup | None = None, comm: MPI.Intracomm | None = None
    ) -> None:
        self._prefix, self._comm = prefix, comm
        self._base: Channel | None = None
        self.groups: dict[Ranks, ProcessGroup] = {}
        if whole is not None:
            self._base = whole._channel
            self.groups[whole._channel.world_ranks] = whole

    @classmethod
    def on_duplicate(cls, name: str, ranks: Ranks, comm: MPI.Intracomm) -> Family:
        return cls(f"{name}/", _register(name, ranks, comm.Dup))

    def group(self, ranks: Ranks, periodic: bool = False) -> ProcessGroup:
        """The one with these checked ranks."""
        with _lock:
            _world_channel()
            if ranks not in self.groups:
                make_comm = functools.partial(_create_comm, None, ranks, self._base, self._comm)
                name = f"{self._prefix}ranks[{rank_text(ranks)}]"
                self.groups[ranks] = _register(name, ranks, make_comm)
            group = self.groups[ranks]
            if not periodic:
                return group
            name = f"periodic[{group.group_name}]"
            return by_name.setdefault(name, ProcessGroup(name, group._channel, periodic))

    def __deepcopy__(self, memo: Any) -> Family:
        return self


OF_WORLD = Family()


def new_group(ranks: Iterable[int], name: str | None = None) -> ProcessGroup:
    """The group of the listed world ranks, in that order.

    All members must call this, and wait for each other. Other ranks may call it too, and get a
    group whose `rank()` is -1. Calls with equal arguments return the same group. Each name has
    a communicator of its own, so two threads can use two names for the same ranks. Members that
    list the ranks in different orders get CollectiveMismatch.

    >>> backwards = new_group([1, 0], name="backwards")
    >>> all_gather_single([rank], 0, "backwards").tolist()
    [1, 0]
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"new_group: name={shown(name)} must be a string or None")
    members = checked_ranks("new_group", "ranks", ranks)
    with _lock:
        if name is None:
            group = OF_WORLD.group(members)
        elif name in by_name:
            group = by_name[name]
        elif not name or name.startswith(("ranks[", "periodic[", "comm[", "split[")):
            raise ValueError(f"new_group: name={shown(name)} is reserved; choose another")
        else:
            group = _register(name, members, functools.partial(_create_comm, name, members))
    if (taken := group._channel.world_ranks) != members:
        raise ValueError(
            f"new_group: name={shown(name)} belongs to the group of ranks "
            f"{clipped(format_ranks(taken))}; choose another"
        )
    if group.rank() >= 0:
        try:
            opening.open_channel(group._channel, default_config().timeout)
        except CollectiveMismatch:
            if name is not None and group is not WORLD:
                by_name.pop(name, None)  # so that the members may try again under this name
            raise
    return group
