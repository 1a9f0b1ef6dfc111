"""Dividing a group by colour."""

from __future__ import annotations

import dataclasses

import numpy as np

from mpicoll._arguments import integer
from mpicoll._calls import entry
from mpicoll._calls.collective import Collective
from mpicoll._calls.describing import as_written
from mpicoll._collectives import all_gather
from mpicoll._config import default_config
from mpicoll._groups.process_group import ProcessGroup, subgroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._model.pattern import Movement, Spec
from mpicoll._mpi import MPI


def split(color: int | None, group: GroupLike, *, key: int = 0) -> ProcessGroup | None:
    """Divide a group into smaller groups, as mpi4py's `Comm.Split` does.

    All ranks of `group` make the call, and wait for each other.

    Parameters
    ----------
    color : int or None
        Ranks that pass the same number join the same group. A rank that passes None or
        `MPI.UNDEFINED` joins no group.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    key : int, optional
        The members of each new group are ordered by this number, and then by their old rank.

    Returns
    -------
    ProcessGroup or None
        This rank's new group, or None if it joined none. Splitting off the same members in the same
        order again gives the same group.

    Raises
    ------
    TypeError, ValueError
        If `color` or `key` is not an integer that fits into 64 bits.

    Examples
    --------
    >>> split(0, WORLD, key=-rank).rank()  # on rank 0
    1
    """
    parent = resolve_group("split", group)
    color = int(color) if isinstance(color, bool | np.bool_) else color
    own = MPI.UNDEFINED if color is None else _int64("color", color), _int64("key", key)
    with parent._channel.keeping_step():
        colors, keys = told_to_all("split", own, parent).T
        if own[0] == MPI.UNDEFINED:
            return None
        members = np.flatnonzero(colors == own[0])
        ranks = members[keys[members].argsort(kind="stable")].tolist()
        return subgroup(parent, ranks, default_config().timeout)


def _int64(name: str, value: object) -> int:
    number = integer("split", name, value)
    if not -(2**63) <= number < 2**63:
        raise ValueError(f"split: {name} must fit into 64 bits")
    return number


def told_to_all(call: str, numbers: tuple[int, ...], group: ProcessGroup) -> np.ndarray:
    """A row of integers from each rank, even inside `batch()`. It blocks."""
    own, table = np.array([numbers], np.int64), np.empty((group.size(), len(numbers)), np.int64)
    entry.start_into(_ROUND, own, (table,), group, "", None, call).wait()
    return table


def _describe(spec: Spec, group: ProcessGroup, call: str) -> Movement:
    return dataclasses.replace(all_gather.describe(spec, group, 0, None, call), agreed="")


_ROUND = Collective("told to all", as_written, _describe, lambda *_: (), adjoint=None)
