"""The products of a premul_sum, which are formed on the device on every route."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays.adapters import as_array, library_of, on_host
from mpicoll._arrays.lazy import wait_tensor
from mpicoll._calls.reduce_op import ReduceOp, check_factor_shape, check_reducible, factor_for
from mpicoll._model.arithmetic import accumulation_dtype
from mpicoll._model.pattern import Shape, c_strides
from mpicoll._native.layout import FIRST_ARRAY
from mpicoll._transports.placement import Grid
from mpicoll.cuda import _kernels, _work
from mpicoll.cuda._device import DeviceArray, Gpu, cupy, uploaded

_TARGET, _VALUES, _FACTORS, _NUMBER = range(FIRST_ARRAY, FIRST_ARRAY + 4)  # bases
_NUMBER_BYTES = 16


def products(
    gpu: Gpu, call: str, op: ReduceOp, arrays: Sequence[DeviceArray], stream: int
) -> list[DeviceArray]:
    """Queue them on the current stream, in the accumulation dtype."""
    factors = [_checked_factor(call, op, array) for array in arrays]
    return [_multiply(gpu, *pair, stream) for pair in zip(arrays, factors, strict=True)]


def _checked_factor(call: str, op: ReduceOp, array: DeviceArray) -> Any:
    """A device array of the input's dtype, or else a host array of the accumulation dtype."""
    check_reducible(call, op._name, array.dtype)
    factor = wait_tensor(op._factor)
    if library := library_of(factor):
        factor, _ = as_array(call, factor)
    if not (
        isinstance(factor, cupy.ndarray)
        and factor.dtype == array.dtype
        and factor.data.device_id == array.data.device_id
    ):  # whether the input's dtype holds it then depends on its values
        own = ReduceOp.PREMUL_SUM(on_host(call, factor)) if library else op
        factor = factor_for(call, own, array.dtype)
    check_factor_shape(call, factor.shape, array.shape)
    return factor


def _multiply(gpu: Gpu, array: DeviceArray, factor: Any, stream: int) -> DeviceArray:
    target = cupy.ndarray(array.shape, accumulation_dtype(array.dtype))
    bases, strides = [target.data.ptr, array.data.ptr, 0], None
    if isinstance(factor, np.ndarray) and factor.size == 1:
        bases += memoryview(factor.tobytes().ljust(_NUMBER_BYTES, b"\0")).cast("q")
    else:
        factor = uploaded(factor, stream) if isinstance(factor, np.ndarray) else factor
        steps = (step * (n != 1) for n, step in zip(factor.shape, factor.strides, strict=True))
        bases[-1], strides = factor.data.ptr, (*[0] * (array.ndim - factor.ndim), *steps)
    layout = array.shape, array.dtype, array.strides, factor.dtype, strides
    _work.run(_multiplying(gpu, *layout), stream, bases)
    return target


@functools.lru_cache(1024)
def _multiplying(
    gpu: Gpu, shape: Shape, dtype: Any, strides: Shape, factor: Any, factor_strides: Shape | None
) -> list[_work.Work]:
    wide = accumulation_dtype(dtype)
    sides = [Grid(_TARGET, 0, c_strides(shape, wide.itemsize)), Grid(_VALUES, 0, strides)]
    sides += [] if factor_strides is None else [Grid(_FACTORS, 0, factor_strides)]
    kernel, task = _kernels.fold("product", wide, dtype, factor), _work.Task(shape, 0, (*sides,))
    return _work.folds(gpu, kernel, [task], 1, constant=_NUMBER if factor_strides is None else None)
