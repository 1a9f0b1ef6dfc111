"""An elementwise minimum or maximum, with the index at which it was found."""

from __future__ import annotations

from typing import Any

import numpy as np

from mpicoll._arrays.adapters import as_array, like_input, on_host
from mpicoll._arrays.lazy import Afterwards, AsyncCollectiveTensor
from mpicoll._calls.launch import launch_all
from mpicoll._calls.reduce_op import ReduceOpLike, check_reducible, number_kind, resolve_op
from mpicoll._calls.request import Request, common_fields
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.arithmetic import LOCATED
from mpicoll._model.pattern import Reduction, Spec, Spread, whole

_CALL = "all_reduce_loc"
_INT64 = np.iinfo(np.int64)


def all_reduce_loc(
    self: Any,
    index: Any,
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    config: Config | None = None,
) -> tuple[Any, Any]:
    """The elementwise "min" or "max", and the `index` that came with it: `(value, index)`.

    Both have the input's shape, to which `index` must broadcast. Indices are int64, and the
    lowest wins a tie. As in `np.argmax`, NaN wins over any number.

    >>> value, owner = all_reduce_loc([rank, 5], rank, "max", WORLD)
    >>> value.tolist(), owner.tolist()
    ([1, 5], [1, 0])
    """
    op = resolve_op(_CALL, reduceOp)._name
    if op not in ("min", "max"):
        raise ValueError(f"{_CALL}: reduceOp={reduceOp!r} has no location; use 'min' or 'max'")
    array, _ = as_array(_CALL, self)
    given = on_host(_CALL, array)
    values = given.astype(given.dtype.newbyteorder("="), copy=False)
    check_reducible(_CALL, op, values.dtype)
    bits = np.dtype(f"u{values.itemsize}")
    entries = np.empty(values.shape, LOCATED)
    entries["index"] = _indices(index, values.shape)
    entries["key"], entries["bits"] = _ordering_keys(values, op), values.view(bits)
    request = Request(describe_all_reduce_loc, entries, (op, values.dtype))
    winners = launch_all(_CALL, [request], group, tag, config)[0]
    value, place = np.empty(values.shape, given.dtype), np.empty(values.shape, np.int64)

    def unpack(won: np.ndarray) -> None:
        value[...], place[...] = won["bits"].astype(bits).view(dtype), won["index"]

    dtype, unpacking = values.dtype, Afterwards(winners, unpack)
    return (
        like_input(AsyncCollectiveTensor(value, unpacking), array),
        like_input(AsyncCollectiveTensor(place, unpacking), array),
    )


def describe_all_reduce_loc(
    spec: Spec, group: ProcessGroup, op: str, dtype: np.dtype[Any]
) -> Reduction:
    return Reduction(
        **common_fields(_CALL, spec, group),
        agreed=f"{op}, {Spec(spec.shape, dtype)}",
        outputs=(spec,),
        op="min",
        dtype=LOCATED,
        spread=Spread.ALL,
        parts=([whole(spec.shape)],),
    )


def _indices(index: Any, shape: tuple[int, ...]) -> np.ndarray:
    indices = on_host(_CALL, index, "index")
    if indices.size and (indices.dtype.kind not in "iu" or indices.max() > _INT64.max):
        raise TypeError(f"{_CALL}: index has dtype {indices.dtype}, but must hold int64 values")
    try:
        return np.broadcast_to(indices, shape)
    except ValueError:
        raise ValueError(
            f"{_CALL}: index has shape {indices.shape}, but must broadcast to the input's {shape}"
        ) from None


def _ordering_keys(values: np.ndarray, op: str) -> np.ndarray:
    """Integers of which the smallest marks the winner. One kernel then serves every dtype."""
    kind = number_kind(values.dtype)
    if kind != "f":
        keys = values.astype(np.int64) ^ (_INT64.min if kind == "u" else 0)
        return np.asarray(keys if op == "min" else ~keys)
    with np.errstate(invalid="ignore"):
        wide = values.astype(np.float64)
    magnitude = wide.view(np.int64) & _INT64.max  # ordered like the absolute values
    keys = np.where((wide < 0) == (op == "min"), -magnitude, magnitude)
    return np.where(np.isnan(wide), _INT64.min, keys)
