"""Checking the rows, `dest` and `neighbours` of an exchange."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arguments import MOST_ENTRIES, check_group_rank, integers
from mpicoll._arrays.adapters import on_host
from mpicoll._calls.collective import Shared
from mpicoll._calls.count_round import Agreement
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.dtypes import dtype_text, is_native
from mpicoll._model.pattern import Shape, Spec

CALL = "exchange"
_INT = frozenset([int])
#: The row kernel reads a `dest` of these dtypes, with any stride.
_READABLE = frozenset(map(np.dtype, ("int32", "uint32", "int64", "uint64")))


class Neighbourhood(Shared):
    def __init__(self, group: ProcessGroup, listed: tuple[int, ...]) -> None:
        for rank in integers(CALL, "neighbours", listed):
            check_group_rank(CALL, "an entry of neighbours", rank, group.size())
        #: With this rank among them.
        self.ranks = sorted({group.rank(), *listed})
        self.as_array = np.array(self.ranks, np.int64)
        self.own_place = self.ranks.index(group.rank())
        self.text = f"neighbours={[rank for rank in self.ranks if rank != group.rank()]}"


neighbourhood = functools.lru_cache(Neighbourhood)


def listed(neighbours: Any) -> tuple[int, ...]:
    is_short = type(neighbours) in (list, tuple) and len(neighbours) <= MOST_ENTRIES
    if is_short and _INT.issuperset(map(type, neighbours)):
        return tuple(neighbours)
    is_set = isinstance(neighbours, set | frozenset)
    return integers(CALL, "neighbours", list(neighbours) if is_set else neighbours)


def check_dest(arrays: Sequence[Any], ranks: Any) -> None:
    if ranks.dtype.kind not in "iu" and ranks.size:
        raise TypeError(f"{CALL}: dest has dtype {ranks.dtype}, but must hold ranks as integers")
    for index, array in enumerate(arrays):
        if ranks.ndim != 1 or array.shape[:1] != ranks.shape:
            which = f"array {index} of the list, which has" if len(arrays) > 1 else "an input of"
            raise ValueError(
                f"{CALL}: dest has shape {ranks.shape}, but must give one rank for each row "
                f"of {which} shape {tuple(array.shape)}"
            )


def plain_dest(arrays: Sequence[Any], dest: Any) -> np.ndarray:
    ranks = dest if type(dest) is np.ndarray else on_host(CALL, dest, "dest")
    check_dest(arrays, ranks)
    return ranks if ranks.dtype in _READABLE else ranks.astype(np.int64)


def bad_destination(dest: np.ndarray, row: int, rank: int, size: int, near: str = "") -> ValueError:
    subject = f"{CALL}: dest[{row}]={dest[row]}"
    if not near or not 0 <= int(dest[row]) < size:
        return ValueError(f"{subject} must be a rank within the group, 0 to {size - 1}")
    return ValueError(
        f"{subject} is neither this rank, {rank}, nor among {near}; "
        "list that rank, and this one in its list"
    )


class RowType(NamedTuple):
    """What a row of all columns together is like."""

    agreement: Agreement
    nbytes: int
    #: Whether all dtypes have the machine's byte order, and hold no Python objects.
    is_plain: bool


def row_type(columns: Iterable[Any]) -> RowType:
    """From arrays or Specs."""
    return _row_type(*[(column.shape[1:], column.dtype) for column in columns])


@functools.lru_cache
def _row_type(*kinds: tuple[Shape, np.dtype[Any]]) -> RowType:
    fields = (f"{dtype_text(dtype.newbyteorder('='))}{list(shape)}" for shape, dtype in kinds)
    return RowType(
        Agreement.on(CALL, f"rows of {', '.join(fields)}"),
        sum(Spec(*kind).nbytes for kind in kinds),
        all(is_native(dtype) and not dtype.hasobject for _, dtype in kinds),
    )
