"""Sending each row to a rank of its own, as particles migrate."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from mpicoll._arrays.adapters import as_array, like_input, on_host
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls.launch import first_round, launch_all
from mpicoll._calls.request import Request
from mpicoll._collectives.transposes import transpose
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._model.pattern import Movement, Spec
from mpicoll._native.loader import load
from mpicoll._native.memory import pool

_CALL = "exchange"
_LIST_NAMES = ("rows to each rank", "rows from each rank")


def exchange(
    self: Any, dest: Any, group: GroupLike, tag: str = "", *, config: Config | None = None
) -> tuple[Any, Any]:
    """Send row i to group rank `dest[i]`. Returns `(rows, counts)`.

    Rows arrive ordered by their source rank, then as they were ordered there. `counts[r]` of
    them came from rank r. A list of equally long arrays gives a list of results. The call waits
    for its peers while they exchange the counts.

    >>> rows, counts = exchange(np.array([1, 2, 3]) + 10 * rank, [1, 0, 0], WORLD)
    >>> rows.tolist(), counts.tolist()  # on rank 0
    ([2, 3, 12, 13], [2, 2])
    """
    own_group = resolve_group(_CALL, group)
    is_list = isinstance(self, list | tuple) and bool(self) and all(_has_rows(x) for x in self)
    arrays = [as_array(_CALL, value)[0] for value in (self if is_list else [self])]
    ranks = _destinations(dest, arrays)
    sent = np.zeros(own_group.size(), np.int64)
    bad_row = load("routing.count_rows").call((ranks, sent), len(ranks), len(sent))
    if bad_row >= 0:
        raise ValueError(
            f"{_CALL}: dest[{bad_row}]={on_host(_CALL, dest)[bad_row]} must be a rank "
            f"within the group, 0 to {len(sent) - 1}"
        )
    ordered = [_sorted_rows(on_host(_CALL, array), ranks, sent) for array in arrays]
    fields = ", ".join(f"{x.dtype.newbyteorder('=')}{list(x.shape[1:])}" for x in ordered)
    received = first_round(
        _CALL, Request(describe_count_round, sent, (f"rows of {fields}",)), own_group, tag, config
    )
    arguments = (tuple(sent.tolist()), tuple(received.tolist()))
    requests = [Request(describe_exchange, rows, arguments) for rows in ordered]
    moved = launch_all(_CALL, requests, own_group, tag, config)
    results = [like_input(rows, array) for rows, array in zip(moved, arrays, strict=True)]
    counts = like_input(AsyncCollectiveTensor(received), arrays[0])
    return (results if is_list else results[0]), counts


def _has_rows(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0


def _destinations(dest: Any, arrays: list[Any]) -> np.ndarray:
    ranks = on_host(_CALL, dest, "dest")
    if ranks.dtype.kind not in "iu" and ranks.size:
        raise TypeError(f"{_CALL}: dest has dtype {ranks.dtype}, but must hold ranks as integers")
    for array in arrays:
        if ranks.ndim != 1 or tuple(array.shape[:1]) != ranks.shape:
            raise ValueError(
                f"{_CALL}: dest has shape {ranks.shape}, but must give one rank for each row "
                f"of an input of shape {tuple(array.shape)}"
            )
    return np.ascontiguousarray(ranks, np.int64)


def _sorted_rows(array: np.ndarray, ranks: np.ndarray, counts: np.ndarray) -> np.ndarray:
    ordered = pool.allocator(array.shape, array.dtype)()
    if array.nbytes:
        arrays = (ranks, np.cumsum(counts) - counts, np.ascontiguousarray(array), ordered)
        load("routing.sort_rows").call(arrays, len(array), array.nbytes // len(array))
    return ordered


def describe_count_round(spec: Spec, group: ProcessGroup, rows: str) -> Movement:
    counts = transpose(_CALL, spec, group, (0, 0), _LIST_NAMES, None, None)
    return dataclasses.replace(counts, agreed=f"counts for {rows}", local="")


def describe_exchange(
    spec: Spec, group: ProcessGroup, sent: tuple[int, ...], received: tuple[int, ...]
) -> Movement:
    return transpose(_CALL, spec, group, (0, 0), _LIST_NAMES, sent, received)
