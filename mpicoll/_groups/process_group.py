"""Groups, and the cache that lets equal ones share a communicator."""

from __future__ import annotations

import functools
import hashlib
import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from mpicoll import _mpi
from mpicoll._arguments import entries
from mpicoll._config import default_config
from mpicoll._diagnosis.rank_lists import format_ranks
from mpicoll._engine import plan_cache
from mpicoll._engine.channel import Channel
from mpicoll._errors import CollectiveMismatch
from mpicoll._groups import habits
from mpicoll._groups.creation import comm_within, in_listed_order
from mpicoll._model.quoting import clipped, shown
from mpicoll._mpi import MPI
from mpicoll._process import closing, opening, session

Ranks = tuple[int, ...]

_LONGEST_RANK_TEXT = 48
_RESERVED = ("ranks[", "periodic[", "comm[", "split[")


class ProcessGroup:
    """An ordered set of ranks that make collective calls together.

    `WORLD` is the group of all ranks. You get other groups from `new_group`, `split` and
    `DeviceMesh.get_group`. Wherever a function takes `group`, you may pass any of these forms:

    - A `ProcessGroup`, or its name.
    - An mpi4py intracommunicator.
    - A list of world ranks, such as `[3, 1, 0]`. Only those ranks make the call. The order of the
      list is the order of the group, so `src=0` here means world rank 3.
    - A list of such lists, such as `[[0, 1], [2, 3]]`, which means the one that holds this rank.
    - A `DeviceMesh`, which means all its ranks in row-major order.
    - A mesh and one of its dimensions, such as `(mesh, 1)` or `(mesh, "col")`, which means the line
      of ranks through this one along that dimension.

    Notes
    -----
    The first collective on `WORLD`, a communicator or a list of ranks makes the group, and so waits
    for all its members. Ranks that share several groups must make them in the same order.

    A group can be pickled, and loading it communicates with nobody. A group that came from a
    communicator or from `split` is loaded as a separate group of the same ranks, so use either the
    loaded one or the original on all members. A group with spawned ranks cannot be pickled.

    Examples
    --------
    >>> WORLD.size(), WORLD.group_name
    (2, 'world')
    """

    __module__ = "mpicoll"
    __slots__ = ("__weakref__", "_dependents", "_known_channel", "_name", "_needs", "_periodic")

    def __init__(self, _name: str, _channel: Channel | None, _periodic: bool = False) -> None:
        self._name, self._known_channel, self._periodic = _name, _channel, _periodic
        #: What lasts as long as this group does: the groups split from it, and its meshes' keys.
        self._dependents: dict[str, Any] = {}
        #: A group that must last as long as this one does.
        self._needs: ProcessGroup | None = None

    @habits.not_a_number
    def rank(self) -> int:
        """Return this process's rank within the group, or -1 if it is not a member.

        This is a method, as in PyTorch. Using `group.rank` as a number raises `TypeError`.
        """
        return self._channel.rank

    @habits.not_a_number
    def size(self) -> int:
        """Return the number of ranks in the group."""
        return self._channel.size

    @property
    def group_name(self) -> str:
        """A name that collectives accept in place of the group."""
        return self._name

    @property
    def comm(self) -> MPI.Intracomm:
        """An mpi4py communicator of the same ranks for your own use, as with h5py or PETSc.

        All members must make the first access together, since it waits for them.

        Examples
        --------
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

    def __copy__(self) -> ProcessGroup:
        return self

    def __deepcopy__(self, memo: Any) -> ProcessGroup:
        return self


habits.add_advice(ProcessGroup, habits.ON_GROUPS)

#: All ranks of MPI.COMM_WORLD.
WORLD = ProcessGroup("world", None)

#: A name alone keeps no group alive, unless it was given to `new_group`.
by_name: weakref.WeakValueDictionary[str, ProcessGroup] = weakref.WeakValueDictionary(world=WORLD)
named: dict[str, ProcessGroup] = {WORLD.group_name: WORLD}
_callers_comms: weakref.WeakKeyDictionary[Channel, dict[Hashable, MPI.Intracomm]] = (
    weakref.WeakKeyDictionary()
)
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


@functools.lru_cache(maxsize=64)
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
    spans_worlds = bool(base and base.spans_worlds)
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
        if name not in parent._dependents:
            members = tuple(within.world_ranks[rank] for rank in ranks)
            make_comm = functools.partial(comm_within, within.comm, f"split {list(ranks)}", ranks)
            parent._dependents[name] = part = _register(name, members, make_comm)
            closing.close_with(part, part._channel)
        group: ProcessGroup = parent._dependents[name]
    opening.open_channel(group._channel, timeout)
    return group


def callers_comm(group: ProcessGroup, grid: Ranks = (), periodic: Sequence[bool] = ()) -> Any:
    """It is Cartesian if there is a grid. One that the caller has freed is made anew."""
    channel, timeout = group._channel, default_config().timeout
    key, what = (channel, grid, tuple(periodic)), f"making a communicator of group {channel.name!r}"
    if channel.rank < 0:
        raise ValueError(
            f"comm: rank {WORLD.rank()} is no member of group {channel.name!r}; "
            "only its members may ask for its communicator"
        )
    made = _callers_comms.setdefault(channel, {})

    def make() -> None:
        plain = comm_within(channel.comm, f"comm {key[1:]}", range(channel.size))
        made[key[1:]] = plain.Create_cart(grid, periodic, reorder=False) if grid else plain
        if grid:
            plain.Free()

    if not made.get(key[1:]):
        channel.check_usable()
        opening.open_channel(channel, timeout, what)
        opening.run_collectively(key, what, channel.world_ranks, make, timeout)
    return made[key[1:]]


def _register(name: str, ranks: Ranks, make_comm: Callable[[], MPI.Intracomm]) -> ProcessGroup:
    rank = ranks.index(WORLD.rank()) if WORLD.rank() in ranks else -1
    return by_name.setdefault(name, ProcessGroup(name, Channel(name, ranks, rank, make_comm)))


def wrapping(group: ProcessGroup) -> ProcessGroup:
    """The same group, but periodic."""
    name = f"periodic[{group.group_name}]"
    twin = by_name.setdefault(name, ProcessGroup(name, group._channel, True))
    twin._needs = group
    return twin


class Family:
    """Unnamed groups, among which those with the same ranks in the same order are one.

    The world has a family, and so have the meshes on each of the caller's communicators.
    """

    def __init__(
        self, prefix: str = "", whole: ProcessGroup | None = None, comm: MPI.Intracomm | None = None
    ) -> None:
        self.prefix, self._whole, self._comm = prefix, whole, comm
        self.groups: dict[Ranks, ProcessGroup] = {}
        self._periodic_groups: dict[Ranks, ProcessGroup] = {}
        if whole is not None:
            self.groups[whole._channel.world_ranks] = whole

    def group(self, ranks: Ranks, periodic: bool = False) -> ProcessGroup:
        """The one with these checked ranks."""
        with _lock:
            _world_channel()
            if ranks not in self.groups:
                self.groups[ranks] = self._make(f"{self.prefix}ranks[{rank_text(ranks)}]", ranks)
            if not periodic:
                return self.groups[ranks]
            return self._periodic_groups.setdefault(ranks, wrapping(self.groups[ranks]))

    def _make(self, name: str, ranks: Ranks) -> ProcessGroup:
        base = None if self._whole is None else self._whole._channel
        make_comm = functools.partial(_create_comm, None, ranks, base, self._comm)
        return _register(name, ranks, make_comm)


class FamilyOnDuplicate(Family):
    """Its groups outlive the communicator, each for as long as the program can reach it."""

    def __init__(self, name: str, ranks: Ranks, comm: MPI.Intracomm) -> None:
        whole = _register(name, ranks, comm.Dup)
        super().__init__(f"{name}/", whole)
        closing.close_with(whole, whole._channel)

    def _make(self, name: str, ranks: Ranks) -> ProcessGroup:
        group = super()._make(name, ranks)
        group._needs = self._whole  # from which it opens
        closing.close_with(group, group._channel)
        return group


OF_WORLD = Family()


def new_group(ranks: Iterable[int], name: str | None = None) -> ProcessGroup:
    """Make a group of some of the world's ranks.

    All members make the call, and wait for each other. Other ranks may make it too, but need not.

    Parameters
    ----------
    ranks : list of int
        The members' world ranks, in the order that they will have in the group.
    name : str, optional
        A name that collectives accept in place of the group. Each name has a communicator of its
        own, so two threads can make calls on the same ranks at once if they use two names.

    Returns
    -------
    ProcessGroup
        The group. Equal arguments give the same group again. On a rank that is not a member, its
        `rank()` is -1, it equals `MPI.COMM_NULL`, and `if group:` raises `TypeError`.

    Raises
    ------
    ValueError
        If `ranks` is empty, repeats a rank or lists one that the world lacks, or if `name` belongs
        to another group.
    CollectiveMismatch
        On all members, if they list the ranks in different orders. They may then try again.

    Examples
    --------
    >>> backwards = new_group([1, 0], name="backwards")
    >>> all_gather_single([rank], 0, "backwards").tolist()
    [1, 0]
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"new_group: name={shown(name)} must be a string or None")
    members = checked_ranks("new_group", "ranks", ranks)
    if name is None:
        group = OF_WORLD.group(members)
    elif not name or (name.startswith(_RESERVED) and name not in by_name):
        raise ValueError(f"new_group: name={shown(name)} is reserved; choose another")
    else:
        group = named_group("new_group", name, members)
    if group.rank() >= 0:
        try:
            opening.open_channel(group._channel, default_config().timeout)
        except CollectiveMismatch:
            if name is not None and group is not WORLD:
                by_name.pop(name, None)  # so that the members may try again under this name
                named.pop(name, None)
            raise
    return group


def named_group(call: str, name: str, ranks: Ranks) -> ProcessGroup:
    """The one with this name and these checked ranks. It may not be open yet."""
    with _lock:
        if (group := by_name.get(name)) is None:
            group = named[name] = _register(
                name, ranks, functools.partial(_create_comm, name, ranks)
            )
    if (taken := group._channel.world_ranks) != ranks:
        raise ValueError(
            f"{call}: name={shown(name)} belongs to the group of ranks "
            f"{clipped(format_ranks(taken))}; choose another"
        )
    return group


def end(group: ProcessGroup, why: str) -> None:
    """Refuse all further calls on it. Its channel is left to the caller."""
    by_name.pop(group._name, None)
    group._dependents.clear()
    channel = group._channel
    channel.refuse_calls(why)
    plan_cache.forget_group(channel)
