"""An elementwise minimum or maximum, with the index at which it was found."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mpicoll._arrays.adapters import as_array, like_input, on_host
from mpicoll._calls import entry
from mpicoll._calls.collective import Collective, Inputs
from mpicoll._calls.describing import as_written, common_fields, same_shape
from mpicoll._calls.reduce_op import ReduceOpLike, check_reducible, resolve_op
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.arithmetic import LOCATED
from mpicoll._model.pattern import Epilogue, Reduction, Shape, Spec, Spread, whole
from mpicoll._native.loader import load

_CALL = "all_reduce_loc"
_INT64 = np.dtype(np.int64)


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
    array, library = as_array(_CALL, self)
    given = library.to_host(_CALL, array) if library else array
    (native, pack), shape = _packing(op, given.dtype), given.shape
    indices, entries = _indices(index, shape), np.empty(shape, LOCATED)
    pack((np.asarray(given, native, "C"), indices, entries), given.size, indices.size > 1)
    _, value, place = entry.launch(
        _ENTRIES, Inputs((entries,)), None, group, tag, config, op, native.type
    )
    if native is given.dtype and given is array:
        return value, place
    return like_input(entry.in_dtype_of(value, given), array), like_input(place, array)


@functools.lru_cache
def _packing(op: str, dtype: np.dtype[Any]) -> tuple[np.dtype[Any], Any]:
    native = dtype if dtype.isnative else dtype.newbyteorder("=")
    check_reducible(_CALL, op, native)
    return native, load("locating.pack", op, native.name).call


def _indices(index: Any, shape: Shape) -> np.ndarray:
    """In C order, one for each element or one for all."""
    indices = on_host(_CALL, index, "index")
    kind = indices.dtype.kind
    if indices.size and kind != "i" and (kind != "u" or indices.max() > np.iinfo(_INT64).max):
        raise TypeError(f"{_CALL}: index has dtype {indices.dtype}, but must hold int64 values")
    try:
        if indices.shape not in ((), shape):
            indices = np.broadcast_to(indices, shape)
    except ValueError:
        raise ValueError(
            f"{_CALL}: index has shape {indices.shape}, but must broadcast to the input's {shape}"
        ) from None
    return np.asarray(indices, _INT64, "C")


def _describe(spec: Spec, group: ProcessGroup, op: str, kind: type) -> Reduction:
    values, box = Spec(spec.shape, np.dtype(kind)), whole(spec.shape)
    return Reduction(
        **common_fields(_CALL, spec, group),
        agreed=f"{op}, {values}",
        outputs=(spec, values, Spec(spec.shape, _INT64)),
        epilogues=(Epilogue("locating.unpack", (0, 1, 2), (box.size, values.dtype.itemsize)),),
        op="min",
        dtype=LOCATED,
        spread=Spread.ALL,
        parts=([box],),
    )


_ENTRIES = Collective(_CALL, as_written, _describe, same_shape, adjoint=None)
