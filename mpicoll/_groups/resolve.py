"""From whatever a caller passes as `group` to a ProcessGroup."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from mpicoll import _mpi
from mpicoll._arguments import entries
from mpicoll._groups.communicators import by_handle, group_of_communicator
from mpicoll._groups.process_group import (
    OF_WORLD,
    WORLD,
    ProcessGroup,
    by_name,
    checked_ranks,
)
from mpicoll._hints import TorchGroup, TorchMesh
from mpicoll._model.quoting import shown
from mpicoll._mpi import MPI

if TYPE_CHECKING:
    from collections.abc import Callable


class Grid:
    """What a DeviceMesh is as a group."""

    #: Equal meshes share this object, by whose address `kernels.launching` knows them.
    __slots__ = ("_key",)
    _key: str
    _whole: ProcessGroup

    def _group_along(self, call: str, argument: str, dim: Any) -> ProcessGroup:
        raise NotImplementedError


GroupLike: TypeAlias = (
    "ProcessGroup | str | MPI.Comm | TorchGroup "
    "| list[int] | list[list[int]] | range | np.ndarray[Any, Any] "
    "| Grid | TorchMesh | tuple[Grid | MPI.Cartcomm | TorchMesh, int | str]"
)

#: Front ends add functions that turn their own groups and meshes into ours, and leave the rest.
converters: list[Callable[[Any], Any]] = []


def resolve_group(call: str, group: Any) -> ProcessGroup:
    """The group that this rank works with. Nothing is communicated."""
    found = group if type(group) is ProcessGroup else _look_up(call, group)
    if found._channel.rank < 0:
        raise ValueError(
            f"{call}: rank {WORLD.rank()} is no member of group={found.group_name!r}; "
            "only its members may make this call"
        )
    return found


def _look_up(call: str, group: Any) -> ProcessGroup:
    if by_handle and isinstance(group, MPI.Comm) and group.handle in by_handle:
        return by_handle[group.handle]
    if isinstance(group, ProcessGroup):
        return group
    if isinstance(group, Grid):
        return group._whole
    is_pair = isinstance(group, tuple) and len(group) == 2
    if is_pair and isinstance(mesh := converted(group[0]), Grid):
        return mesh._group_along(call, "the dimension in group", group[1])
    if isinstance(group, str) and group in by_name:
        return by_name[group]
    if isinstance(group, list | range | np.ndarray):
        return _of_list(call, group)
    if _mpi.is_imported() and isinstance(group, MPI.Comm):
        return group_of_communicator(call, group)
    if (ours := converted(group)) is not group:
        return _look_up(call, ours)
    if isinstance(group, str):
        raise ValueError(
            f"{call}: group={shown(group)} names no group; "
            f"call new_group(ranks, name={shown(group)}), "
            f"or pass (mesh, {shown(group)}) for a mesh dimension"
        )
    raise TypeError(
        f"{call}: group={shown(group)} is no group; pass WORLD, a ProcessGroup or its name, an "
        "mpi4py communicator, a list of ranks, a DeviceMesh, or (mesh, dimension)"
    )


def converted(value: Any) -> Any:
    for convert in converters:
        value = convert(value)
    return value


def _of_list(call: str, given: Any) -> ProcessGroup:
    listed = entries(call, "group", given) if getattr(given, "ndim", 1) else given
    if not (isinstance(listed, list) and listed and isinstance(listed[0], list | tuple | range)):
        return OF_WORLD.group(checked_ranks(call, "group", listed))
    rows = [checked_ranks(call, "group", row) for row in listed]
    checked_ranks(call, "group", list(itertools.chain(*rows)))
    for row in rows:
        if WORLD.rank() in row:
            return OF_WORLD.group(row)
    raise ValueError(
        f"{call}: rank {WORLD.rank()} is in no row of group={shown(listed)}; "
        "only the listed ranks may make this call"
    )
