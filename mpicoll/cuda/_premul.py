"""The products of a premul_sum, which are formed on the device on every route."""

from __future__ import annotations

from typing import Any

import numpy as np

from mpicoll._arrays.adapters import as_array, library_of
from mpicoll._arrays.lazy import wait_tensor
from mpicoll._calls.reduce_op import ReduceOp, check_factor_shape, factor_for
from mpicoll._model.arithmetic import accumulation_dtype
from mpicoll.cuda import _device, _kernels
from mpicoll.cuda._device import DeviceArray
from mpicoll.cuda._launching import launcher


def with_host_factor(call: str, op: ReduceOp) -> ReduceOp:
    factor = wait_tensor(op._factor)
    if library := library_of(factor):
        return ReduceOp.PREMUL_SUM(library.to_host(call, library.as_array(factor)))
    return op


def checked_factor(call: str, op: ReduceOp, array: DeviceArray) -> Any:
    """A device array of the input's dtype, or else a host array of the accumulation dtype."""
    factor = wait_tensor(op._factor)
    if library_of(factor):
        factor, _ = as_array(call, factor)
    if not (
        _device.is_array(factor)
        and factor.dtype == array.dtype
        and factor.device.id == array.device.id
    ):  # whether the input's dtype holds it then depends on its values
        factor = factor_for(call, with_host_factor(call, op), array.dtype)
    check_factor_shape(call, factor.shape, array.shape)
    return factor


def products(array: DeviceArray, factor: Any) -> DeviceArray:
    """Queue them on the current stream, in the accumulation dtype."""
    wide, device_id = accumulation_dtype(array.dtype), array.device.id
    if isinstance(factor, np.ndarray):
        host = np.array(factor, order="C")
        with _device.drained(array.device):
            factor = _device.uploaded(host)
    elif factor.dtype != wide:
        half, factor = _device.expanded(factor, factor.shape), _device.empty(factor.shape, wide)
        launcher(_kernels.widen(half.dtype), device_id)((factor, half), 0, 1, 1)
    step = int(factor.size != 1)
    factors = _device.expanded(factor, array.shape if step else factor.shape)
    values, target = _device.expanded(array, array.shape), _device.empty(array.shape, wide)
    launcher(_kernels.scale(array.dtype), device_id)((target, values, factors), step)
    return target
