"""Finding the owners of global ids, without any rank holding them all.

A hash gives each id a home rank. Owners report their ids there, and ranks ask there for their
ghosts. The hash also gives each id a round, so that a home sorts only as many ids at once as fit
into its cache, and the time grows in proportion to the number of ids.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mpicoll._collectives.exchange import exchange
from mpicoll._collectives.split import told_to_all
from mpicoll._diagnosis import reports
from mpicoll._groups.process_group import ProcessGroup

_CALL = "IndexMap"
_IDS_PER_ROUND = 2**16
_MOST_ROUNDS = 2**16  # NumPy sorts keys of two bytes in linear time
_NO_OWNER = -1


class _Duplicate(NamedTuple):
    id: int
    first_row: int
    second_row: int


def rows_of(
    ghosts: np.ndarray, owned: np.ndarray, ends: np.ndarray, group: ProcessGroup
) -> np.ndarray:
    """The row of each ghost, if all ranks' owned ids are numbered in rank order.

    `ends` holds the row at which each rank's ids end. Any error is raised on all ranks.
    """
    start = int(ends[group.rank()]) - len(owned)
    rounds = min(int(ends[-1]) // (group.size() * _IDS_PER_ROUND) + 1, _MOST_ROUNDS)
    rows, duplicate = np.empty(len(ghosts), np.int64), None
    for own, wanted in zip(_by_round(owned, rounds), _by_round(ghosts, rounds), strict=True):
        ids, their_rows, _ = _send_home(owned[own], start + own, group)
        order = ids.argsort()
        ids, their_rows = ids[order], their_rows[order]
        duplicate = duplicate or _duplicate_in(ids, their_rows)
        asked, places, askers = _send_home(ghosts[wanted], wanted, group)
        answers = np.column_stack([places, _look_up(asked, ids, their_rows)])
        answers = exchange(answers, askers, group, _CALL)[0].wait()
        rows[answers[:, 0]] = answers[:, 1]
    _refuse_faults(duplicate, ghosts[rows == _NO_OWNER], ends, group)
    return rows


def _hashed(ids: np.ndarray) -> np.ndarray:
    """Every bit of an id stirs every bit of its hash, so that strided ids spread evenly too."""
    mixed = ids.astype(np.uint64)
    for _ in range(2):
        mixed ^= mixed >> np.uint64(32)
        mixed *= np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio
    return mixed ^ (mixed >> np.uint64(32))


def _by_round(ids: np.ndarray, rounds: int) -> Iterator[np.ndarray]:
    """The indices of each round's ids."""
    turns, counts = np.empty(len(ids), np.min_scalar_type(rounds - 1)), np.zeros(rounds, np.int64)
    for first in range(0, len(ids), _IDS_PER_ROUND):
        piece = slice(first, first + _IDS_PER_ROUND)
        turns[piece] = _hashed(ids[piece]).astype(np.uint32) % np.uint32(rounds)
        counts += np.bincount(turns[piece], minlength=rounds)
    order = turns.argsort(kind="stable")
    return (order[a:b] for a, b in itertools.pairwise([0, *counts.cumsum().tolist()]))


def _send_home(
    ids: np.ndarray, labels: np.ndarray, group: ProcessGroup
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ids whose home this rank is, with their labels and the ranks that sent them."""
    homes = (_hashed(ids) >> np.uint64(32)).view(np.int64) % group.size()
    pairs, counts = (
        x.wait() for x in exchange(np.column_stack([ids, labels]), homes, group, _CALL)
    )
    return pairs[:, 0], pairs[:, 1], np.arange(group.size()).repeat(counts)


def _duplicate_in(sorted_ids: np.ndarray, rows: np.ndarray) -> _Duplicate | None:
    repeats = np.flatnonzero(sorted_ids[1:] == sorted_ids[:-1])
    if not repeats.size:
        return None
    first = repeats[0]
    return _Duplicate(sorted_ids[first], *np.sort(rows[first : first + 2]))


def _look_up(asked: np.ndarray, sorted_ids: np.ndarray, rows: np.ndarray) -> np.ndarray:
    if not sorted_ids.size:
        return np.full(len(asked), _NO_OWNER)
    nearest = sorted_ids.searchsorted(asked).clip(max=len(sorted_ids) - 1)
    return np.where(sorted_ids[nearest] == asked, rows[nearest], _NO_OWNER)


def _refuse_faults(
    duplicate: _Duplicate | None, orphans: np.ndarray, ends: np.ndarray, group: ProcessGroup
) -> None:
    orphan = orphans[0] if orphans.size else 0
    own = duplicate is not None, *(duplicate or (0, 0, 0)), orphans.size, orphan
    has_duplicate, *duplicates, orphan_counts, first_orphans = told_to_all(_CALL, own, group).T
    if has_duplicate.any():
        repeated, *rows = (column[has_duplicate.argmax()] for column in duplicates)
        first, second = (
            reports.name_ranks(group._channel, [rank])
            for rank in ends.searchsorted(rows, "right").tolist()
        )
        where = f"twice on {first}" if first == second else f"on both {first} and {second}"
        raise ValueError(
            f"{_CALL}: owned holds the id {repeated} {where}; each id must have one owner, "
            "and the other ranks that need it list it in ghosts"
        )
    if orphan_counts.any():
        rank = int(orphan_counts.argmax())
        raise IndexError(
            f"{_CALL}: ghosts holds the id {first_orphans[rank]} on "
            f"{reports.name_ranks(group._channel, [rank])}, but no rank owns it; "
            "every ghost must be among the owned ids of some rank"
        )
