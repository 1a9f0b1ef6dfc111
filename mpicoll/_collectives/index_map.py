"""Which rows of a distributed array each rank owns, and which it needs copies of."""

from __future__ import annotations

import itertools
from typing import Any, NoReturn

import numpy as np

from mpicoll._arguments import integer
from mpicoll._arrays.adapters import on_host
from mpicoll._calls.batch import outside_batch
from mpicoll._calls.collective import Shared
from mpicoll._collectives import global_ids, maps
from mpicoll._collectives.exchange import exchange
from mpicoll._collectives.split import told_to_all
from mpicoll._diagnosis import reports
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._hints import Integers

_CALL = "IndexMap"
_MOST_ROWS = 2**40  # on a rank, so that those of all ranks add up within an int64


class Routes(Shared):
    """By group rank: the owned rows that it needs, and where its rows lie among the ghosts."""

    def __init__(self, owned: int, ghosts: int, number: int) -> None:
        self.owned, self.ghosts, self.number = owned, ghosts, number
        self.owned_rows: dict[int, np.ndarray] = {}
        self.ghost_rows: dict[int, np.ndarray] = {}

    def __str__(self) -> str:
        return f"IndexMap {self.number} of {self.owned} rows and {self.ghosts} ghosts"


class IndexMap:
    """A record of which rows of a global array each rank owns, and which it needs copies of.

    It describes an unstructured grid or a sparse matrix. Make it once, and pass it to
    `ghost_gather` and `ghost_reduce`. All ranks of the group make it together, and wait for each
    other.

    Parameters
    ----------
    owned : int or array of int
        The number of rows that this rank owns, if the rows are numbered consecutively in rank
        order. Otherwise, all ranks pass the global id of each of their rows. The ids may be any
        int64 values in any order, such as a mesh partitioner leaves them.
    ghosts : array of int
        The global numbers or ids of the rows that this rank needs, in any order. The list may be
        empty, and may hold repeats and this rank's own rows.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.

    Raises
    ------
    TypeError, ValueError
        If the ids or the ghosts are not a flat list of integers. Nothing has been sent then.
    ValueError
        On all ranks, if an id has two owners, or if only some ranks pass ids.
    IndexError
        On all ranks, if a ghost has no owner.

    Notes
    -----
    No rank collects all the ids, since each looks up an even share of them. A map cannot be
    pickled.

    Examples
    --------
    >>> rows = IndexMap(3, [3 * (1 - rank)], WORLD)
    >>> rows.owned, rows.start, rows.ghosts.tolist()  # on rank 0
    (3, 0, [3])
    >>> nodes = IndexMap([[70, 5], [12]][rank], [12, 70], WORLD)
    >>> ghost_gather([[0.7, 0.05], [0.12]][rank], nodes).tolist()
    [0.12, 0.7]
    """

    __module__ = "mpicoll"

    def __init__(
        self, owned: int | np.integer[Any] | Integers, ghosts: Integers, group: GroupLike
    ) -> None:
        is_list = isinstance(owned, list | tuple | range) or getattr(owned, "ndim", 0) > 0
        ids = _checked_rows("owned", owned) if is_list else None
        count = _checked_count(owned) if ids is None else len(ids)
        self._ghosts = _checked_rows("ghosts", ghosts).copy()
        self._ghosts.flags.writeable = False
        self._group = resolve_group(_CALL, group)
        with outside_batch(), self._group._channel.keeping_step():
            ends = self._ends_of_all_ranks(count, has_ids=is_list)
            start, rows = int(ends[self._group.rank()]) - count, self._ghosts
            if ids is not None:
                rows = global_ids.rows_of(self._ghosts, ids, ends, self._group)
            self._routes = self._find_routes(rows, start, count, ends)
        self._start = None if is_list else start
        maps.forget_plans_with(self, self._routes)

    def _ends_of_all_ranks(self, count: int, has_ids: bool) -> np.ndarray:
        """Every rank raises any error, so that the group stays in step."""
        ghosts, channel = self._ghosts, self._group._channel
        bounds = (ghosts.min(), ghosts.max()) if ghosts.size and not has_ids else (0, -1)
        table = told_to_all(_CALL, (count, has_ids, *bounds), self._group)
        counts, with_ids, lowest, highest = table.T
        if with_ids.any() and not with_ids.all():
            raise ValueError(
                f"{_CALL}: owned is an array of ids on "
                f"{reports.name_ranks(channel, [with_ids.argmax()])}, but a number of rows on "
                f"{reports.name_ranks(channel, [with_ids.argmin()])}; pass the same kind on all "
                "ranks, and [] on one that owns no ids"
            )
        ends: np.ndarray = counts.cumsum()
        for rank in np.flatnonzero((lowest < 0) | (highest >= ends[-1]))[:1].tolist():
            row = lowest[rank] if lowest[rank] < 0 else highest[rank]
            raise IndexError(
                f"{_CALL}: ghosts holds row {row} on {reports.name_ranks(channel, [rank])}, but "
                f"the ranks own {ends[-1]} rows in all; use global row numbers, counted from 0"
            )
        return ends

    def _find_routes(self, rows: np.ndarray, start: int, count: int, ends: np.ndarray) -> Routes:
        routes = Routes(count, len(rows), maps.next_number(self._group))
        owners = ends.searchsorted(rows, "right")
        asked, askers = (x.wait() for x in exchange(rows, owners, self._group, _CALL))
        routes.owned_rows = _by_rank(asked - start, askers)
        # NumPy sorts keys of one or two bytes in linear time.
        order = owners.astype(np.min_scalar_type(len(ends))).argsort(kind="stable")
        routes.ghost_rows = _by_rank(order, np.bincount(owners))
        return routes

    @property
    def owned(self) -> int:
        """The number of this rank's rows."""
        return self._routes.owned

    @property
    def start(self) -> int | None:
        """The global number of this rank's first row, or None if the rows have ids."""
        return self._start

    @property
    def ghosts(self) -> np.ndarray:
        """The numbers or ids of the rows that this rank needs, as a read-only int64 array."""
        return self._ghosts

    @property
    def group(self) -> ProcessGroup:
        """The ranks that made the map."""
        return self._group

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "cannot pickle an IndexMap, whose routes belong to this rank of this job; "
            "pickle its arguments, and make it again on all ranks"
        )

    def __copy__(self) -> IndexMap:
        return self

    def __deepcopy__(self, memo: Any) -> IndexMap:
        return self

    def __repr__(self) -> str:
        rows = f"{self.owned} ids" if self.start is None else f"{self.owned} rows from {self.start}"
        return f"IndexMap({rows}, {len(self.ghosts)} ghosts, {self.group})"


def _checked_count(owned: Any) -> int:
    try:
        count = integer(_CALL, "owned", owned)
    except TypeError as error:
        raise TypeError(f"{error}, or a list or array of global ids") from None
    if not 0 <= count <= _MOST_ROWS:
        raise ValueError(f"{_CALL}: owned={count} must be a number of rows, 0 to {_MOST_ROWS}")
    return count


def _checked_rows(name: str, given: Any) -> np.ndarray:
    rows = on_host(_CALL, given, name)
    if rows.ndim != 1:
        raise ValueError(
            f"{_CALL}: {name} has shape {rows.shape}, but must be a flat list; ravel it"
        )
    if rows.size and rows.dtype.kind not in "iu":
        raise TypeError(f"{_CALL}: {name} has dtype {rows.dtype}, but must hold rows as integers")
    if rows.dtype.kind == "u" and int(rows.max(initial=0)) >= 2**63:
        raise ValueError(
            f"{_CALL}: {name} holds {rows.max()}, which does not fit into an int64; "
            "pass unsigned ids as ids.view(np.int64), in both owned and ghosts"
        )
    return rows.astype(np.int64, copy=False)


def _by_rank(rows: np.ndarray, counts: np.ndarray) -> dict[int, np.ndarray]:
    ranks, rows = np.flatnonzero(counts), np.ascontiguousarray(rows, np.int64)
    bounds = itertools.pairwise([0, *counts[ranks].cumsum().tolist()])
    return {rank: rows[a:b] for rank, (a, b) in zip(ranks.tolist(), bounds, strict=True)}
