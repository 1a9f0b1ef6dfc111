"""A sum that does not depend on the number of ranks or on how the data is split."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arguments import axis_of, integer, integers
from mpicoll._calls import entry
from mpicoll._calls.collective import Arguments, OnHost
from mpicoll._calls.reduce_op import number_kind
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Epilogue, Prologue, Reduction, Shape, Spec, Spread, whole
from mpicoll._model.quoting import shown
from mpicoll._native import catalogue
from mpicoll._native.layout import ACCUMULATOR_WORDS

_CALL = "exact_sum"
_INT64 = np.dtype(np.int64)


def exact_sum(
    self: Any,
    group: GroupLike,
    tag: str = "",
    *,
    axis: int | Sequence[int] | None = None,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """The correctly rounded sum of all elements on all ranks, as float64 or complex128.

    On floats it equals `math.fsum`, except that it never raises: a total beyond float64 is
    infinite, and opposite infinities give NaN. Integers are added exactly too, and only the total
    is rounded. With `axis` there is a sum for each position along the other axes. The ranks'
    lengths along the summed axes may differ, and so may their real dtypes.

    >>> float(exact_sum([1e16, 1.0] if rank == 0 else [-1e16, 1.0], WORLD))
    2.0
    >>> exact_sum(np.ones((rank + 1, 2)), WORLD, axis=0).tolist()
    [3.0, 3.0]
    """
    return entry.launch(_EXACT_SUM, self, out, group, tag, config, axis)


def _check(axis: Any) -> Arguments:
    if axis is None:
        return (None,)
    is_list = isinstance(axis, list | tuple)
    return (integers(_CALL, "axis", axis) if is_list else (integer(_CALL, "axis", axis),),)


def _summed(shape: Shape, axes: Shape | None) -> Sequence[int]:
    if axes is None:
        return range(len(shape))
    summed = [axis_of(_CALL, "axis", int(axis), shape) for axis in axes]
    if len(set(summed)) < len(summed):
        raise ValueError(f"{_CALL}: axis={shown(axes)} names an axis twice; list each once")
    return summed


def _result_shape(shape: Shape, rank: int, size: int, axes: Shape | None) -> Shape:
    summed = _summed(shape, axes)
    return tuple(n for axis, n in enumerate(shape) if axis not in summed)


def _describe(spec: Spec, group: ProcessGroup, axes: Shape | None) -> Reduction:
    if not (kind := number_kind(spec.dtype)):
        raise TypeError(
            f"{_CALL}: the input has dtype {spec.dtype}, but must hold real or complex numbers "
            "no wider than float64; convert it"
        )
    parts = 2 if kind == "c" else 1
    shape = _result_shape(spec.shape, 0, 0, axes)
    totals, count = Spec(shape, np.dtype("c16" if kind == "c" else "f8")), math.prod(shape) * parts
    digits, summed = Spec((count, ACCUMULATOR_WORDS), _INT64), _summed(spec.shape, axes)
    numbers = sum(1 << axis for axis in summed), parts
    return Reduction(
        name=_CALL,
        agreed=f"totals of {totals}" if shape or kind == "c" else "",
        rank=group.rank(),
        size=group.size(),
        inputs=(spec, digits),
        outputs=(digits, totals),
        prologues=(Prologue(catalogue.accumulate(spec.dtype), (0,), 1, numbers),),
        epilogues=(Epilogue("exact_sum.round_all", (0, 1), (count,)),),
        op="sum",
        dtype=_INT64,
        spread=Spread.ALL,
        parts=([whole(digits.shape, 1)],),
    )


_EXACT_SUM = OnHost(_CALL, _check, _describe, _result_shape, adjoint=None, keeps_dtype=False)
