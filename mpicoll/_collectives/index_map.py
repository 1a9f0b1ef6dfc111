"""Which rows of a distributed array each rank owns, and which it needs copies of."""

from __future__ import annotations

import collections
import functools
import itertools
import weakref
from typing import Any

import numpy as np

from mpicoll._arguments import integer
from mpicoll._arrays.adapters import on_host
from mpicoll._calls.batch import outside_batch
from mpicoll._calls.collective import Shared
from mpicoll._collectives.exchange import exchange
from mpicoll._collectives.split import told_to_all
from mpicoll._diagnosis import reports
from mpicoll._engine import plan_cache
from mpicoll._engine.plan import Plan
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group

_CALL = "IndexMap"
_MOST_ROWS = 2**40  # on a rank, so that those of all ranks add up within an int64
_made: collections.Counter[object] = collections.Counter()


class Routes(Shared):
    """By group rank: the owned rows that it needs, and where its rows lie among the ghosts."""

    def __init__(self, owned: int, ghosts: int, number: int) -> None:
        self.owned, self.ghosts, self.number = owned, ghosts, number
        self.owned_rows: dict[int, np.ndarray] = {}
        self.ghost_rows: dict[int, np.ndarray] = {}

    def __str__(self) -> str:
        return f"IndexMap {self.number} of {self.owned} rows and {self.ghosts} ghosts"


class IndexMap:
    """Each rank owns `owned` consecutive rows of a global array, and needs the rows `ghosts`.

    The owned rows follow each other in rank order. `ghosts` holds global row numbers in any
    order, repeats and the rank's own rows allowed. All ranks make it, and wait for each other.

    >>> rows = IndexMap(3, [3 * (1 - rank)], WORLD)
    >>> rows.owned, rows.start, rows.ghosts.tolist()  # on rank 0
    (3, 0, [3])
    """

    __module__ = "mpicoll"

    def __init__(self, owned: int, ghosts: Any, group: GroupLike) -> None:
        count, wanted = integer(_CALL, "owned", owned), _checked_rows(ghosts)
        if not 0 <= count <= _MOST_ROWS:
            raise ValueError(f"{_CALL}: owned={count} must be a number of rows, 0 to {_MOST_ROWS}")
        self._group, self._ghosts = resolve_group(_CALL, group), wanted
        with outside_batch(), self._group._channel.keeping_step():
            self._find_routes(count, wanted)

    def _find_routes(self, count: int, wanted: np.ndarray) -> None:
        bounds = (wanted.min(), wanted.max()) if wanted.size else (0, -1)
        counts, lowest, highest = told_to_all(_CALL, (count, *bounds), self._group).T
        ends, channel = counts.cumsum(), self._group._channel
        # Every rank raises, so that the group stays in step.
        for rank in np.flatnonzero((lowest < 0) | (highest >= ends[-1]))[:1].tolist():
            row = lowest[rank] if lowest[rank] < 0 else highest[rank]
            raise IndexError(
                f"{_CALL}: ghosts holds row {row} on {reports.name_ranks(channel, [rank])}, but "
                f"the ranks own {ends[-1]} rows in all; use global row numbers, counted from 0"
            )
        self._start = int(ends[channel.rank]) - count
        _made[channel] += 1
        self._routes = routes = Routes(count, len(wanted), _made[channel])
        owners = ends.searchsorted(wanted, "right")
        asked, askers = (x.wait() for x in exchange(wanted, owners, self._group, _CALL))
        routes.owned_rows = _by_rank(asked - self._start, askers)
        routes.ghost_rows = _by_rank(owners.argsort(kind="stable"), np.bincount(owners))
        weakref.finalize(self, plan_cache.forget, functools.partial(_uses, routes)).atexit = False

    @property
    def owned(self) -> int:
        return self._routes.owned

    @property
    def start(self) -> int:
        """The global number of this rank's first row."""
        return self._start

    @property
    def ghosts(self) -> np.ndarray:
        """As a read-only int64 array."""
        return self._ghosts

    @property
    def group(self) -> ProcessGroup:
        return self._group

    def __deepcopy__(self, memo: Any) -> IndexMap:
        return self

    def __repr__(self) -> str:
        rows = f"{self.owned} rows from {self.start}"
        return f"IndexMap({rows}, {len(self.ghosts)} ghosts, {self.group})"


def _checked_rows(ghosts: Any) -> np.ndarray:
    rows = on_host(_CALL, ghosts, "ghosts")
    if rows.ndim != 1:
        raise ValueError(
            f"{_CALL}: ghosts has shape {rows.shape}, but must be a flat list; ravel it"
        )
    if rows.size and rows.dtype.kind not in "iu":
        raise TypeError(f"{_CALL}: ghosts has dtype {rows.dtype}, but must hold rows as integers")
    own = rows.astype(np.int64)
    own.flags.writeable = False
    return own


def _by_rank(rows: np.ndarray, counts: np.ndarray) -> dict[int, np.ndarray]:
    ranks, rows = np.flatnonzero(counts), np.ascontiguousarray(rows, np.int64)
    bounds = itertools.pairwise([0, *counts[ranks].cumsum().tolist()])
    return {rank: rows[a:b] for rank, (a, b) in zip(ranks.tolist(), bounds, strict=True)}


def _uses(routes: Routes, plan: Plan) -> bool:
    return any(argument is routes for argument in plan.notes.parts[0].arguments)
