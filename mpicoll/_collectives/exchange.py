"""Sending each row to a rank of its own, as particles migrate."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from mpicoll._arrays.adapters import as_array, like_input, on_host
from mpicoll._arrays.lazy import lazy_result
from mpicoll._calls import entry
from mpicoll._calls.collective import Coalesced, Collective, Inputs
from mpicoll._calls.count_round import Agreement, count_round
from mpicoll._calls.describing import (
    Lengths,
    as_written,
    same_shape,
)
from mpicoll._collectives.all_to_all import transpose
from mpicoll._collectives.all_to_all_single import rows_shape
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._model.pattern import (
    Movement,
    Shape,
    Spec,
)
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
    is_list = isinstance(self, (list, tuple)) and bool(self) and all(map(_has_rows, self))
    arrays = [as_array(_CALL, value)[0] for value in (self if is_list else (self,))]
    ranks, size = _destinations(dest, arrays), own_group._channel.size
    hosts = [on_host(_CALL, array) for array in arrays]
    agreement = _agreement(*[(x.dtype, x.shape[1:]) for x in hosts])
    marked, ordered = np.empty(size, np.int64), [pool.empty(x.shape, x.dtype) for x in hosts]
    buffers = (ranks, marked, *map(np.ascontiguousarray, hosts), *ordered)
    bad_row = load("routing.sort_rows").call(buffers, agreement.mark)
    if bad_row >= 0:
        raise ValueError(
            f"{_CALL}: dest[{bad_row}]={on_host(_CALL, dest)[bad_row]} must be a rank "
            f"within the group, 0 to {size - 1}"
        )
    received = count_round(_COUNT_ROUND, marked, agreement, own_group, tag, config)
    sent = [count ^ agreement.mark for count in marked.tolist()]
    moved = entry.launch(_EACH, Inputs(ordered), None, own_group, tag, config, received, sent)
    results = list(map(like_input, moved, arrays))
    counts = like_input(lazy_result(np.array(received), None), arrays[0])
    return (results if is_list else results[0]), counts


def _has_rows(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 0


def _destinations(dest: Any, arrays: list[Any]) -> np.ndarray:
    ranks = on_host(_CALL, dest, "dest")
    if ranks.dtype.kind not in "iu" and ranks.size:
        raise TypeError(f"{_CALL}: dest has dtype {ranks.dtype}, but must hold ranks as integers")
    for array in arrays:
        if ranks.ndim != 1 or array.shape[:1] != ranks.shape:
            raise ValueError(
                f"{_CALL}: dest has shape {ranks.shape}, but must give one rank for each row "
                f"of an input of shape {tuple(array.shape)}"
            )
    return np.ascontiguousarray(ranks, np.int64)


@functools.lru_cache
def _agreement(*rows: tuple[np.dtype[Any], Shape]) -> Agreement:
    fields = ", ".join(f"{dtype.newbyteorder('=')}{list(shape)}" for dtype, shape in rows)
    return Agreement.on(_CALL, f"rows of {fields}")


def _describe_round(spec: Spec, group: ProcessGroup, call: str, rows: str) -> Movement:
    counts = transpose(call, spec, group, (0, 0), _LIST_NAMES, None, None)
    return dataclasses.replace(counts, agreed=f"counts for {rows}", local="")


def _describe(spec: Spec, group: ProcessGroup, received: Lengths, sent: Lengths) -> Movement:
    return transpose(_CALL, spec, group, (0, 0), _LIST_NAMES, sent, received)


_COUNT_ROUND = Collective("counts of exchange", as_written, _describe_round, same_shape, None)
_ROWS = Collective(_CALL, as_written, _describe, rows_shape, adjoint=None)
_EACH = Coalesced(_CALL, _ROWS, lambda count, *lists: [tuple(map(tuple, lists))] * count)
