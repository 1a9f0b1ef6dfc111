"""A sum that does not depend on the number of ranks or on how the data is split."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, overload

import numpy as np

from mpicoll._arguments import axis_of, integer, integers
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Arguments, OnHost
from mpicoll._calls.reduce_op import number_kind
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._hints import Array, ArrayT, Input, InputOfAnyDtype, LazyTensor, TorchTensor
from mpicoll._model.pattern import Epilogue, Prologue, Reduction, Shape, Spec, Spread, whole
from mpicoll._model.quoting import shown
from mpicoll._native import catalogue
from mpicoll._native.layout import ACCUMULATOR_WORDS

_CALL = "exact_sum"
_INT64 = np.dtype(np.int64)


@overload
def exact_sum(
    self: TorchTensor,
    group: GroupLike,
    tag: str = "",
    *,
    axis: int | Sequence[int] | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def exact_sum(
    self: InputOfAnyDtype[ArrayT],
    group: GroupLike,
    tag: str = "",
    *,
    axis: int | Sequence[int] | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def exact_sum(
    self: Input[Any],
    group: GroupLike,
    tag: str = "",
    *,
    axis: int | Sequence[int] | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Add up all elements on all ranks exactly, and round only the total.

    The result does not depend on the number of ranks, or on how the data is split among them.

    Parameters
    ----------
    self : array
        This rank's numbers. The ranks may differ in their lengths along the summed axes, and in
        their real dtypes.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    axis : int or tuple of int, optional
        The axes to sum over, by default all. There is a separate sum for each position along the
        other axes, and each of those sums sends 576 bytes.
    out : array, optional
        An array to write the result into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        The totals as float64, or as complex128 for complex input. It has the input's shape without
        the summed axes, and so is 0-d by default.

    Raises
    ------
    TypeError
        If the input does not hold numbers, or holds floats that are wider than float64.
    IndexError, ValueError
        If `axis` names an axis that the input lacks, or names one twice.

    Notes
    -----
    On floats the result equals `math.fsum`, except that it never raises. A total beyond the range
    of float64 is infinite, and opposite infinities give NaN. An overflow on the way does not affect
    the total. Integers of up to 64 bits are added exactly too.

    Examples
    --------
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
