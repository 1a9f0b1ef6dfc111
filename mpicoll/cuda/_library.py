"""The `ArrayLibrary` of device arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays import adapters
from mpicoll._arrays.lazy import lazy_result
from mpicoll._calls import byte_order, planning
from mpicoll._calls.collective import Inputs, Part
from mpicoll._calls.entry import Binding
from mpicoll._calls.reduce_op import ReduceOp
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.dtypes import is_native
from mpicoll._model.pattern import Spec
from mpicoll.cuda import _calls, _patches, _premul
from mpicoll.cuda._device import (
    DeviceArray,
    Gpu,
    as_array,
    callers_stream,
    cupy,
    gpus,
    uploaded,
)
from mpicoll.cuda._exchange import exchange
from mpicoll.cuda._host import from_host, to_host
from mpicoll.cuda._shortcut import shortcut
from mpicoll.cuda._tensor import AsyncCudaTensor, CudaOut

__all__ = ["as_array", "check_startable", "exchange", "from_host", "launch_on_device", "to_host"]

adapters.shortcuts.update(dict.fromkeys((cupy.ndarray, AsyncCudaTensor, CudaOut), shortcut))
_patches.apply()


def launch_on_device(
    name: str,
    parts: Sequence[Part],
    arrays: Sequence[Any],
    premultiplier: ReduceOp | None,
    group: ProcessGroup,
    tag: str,
    config: Config | None,
    outs: Sequence[Any] = (),
    binding: Binding | None = None,
) -> list[Any]:
    """Any call whose first input is a CuPy array. Indices and the like may lie elsewhere.

    With a `binding` it is only checked and planned. Each start then makes the call anew.
    """
    gpu = _gpu_of(name, arrays, outs)
    if premultiplier is not None:
        parts = [
            Part(*part[:2], False, x.dtype.type) for part, x in zip(parts, arrays, strict=True)
        ]
    call = group, tag, config, name, tuple(parts)
    with gpu:
        inputs = Inputs(_inputs(gpu, name, arrays, premultiplier, callers_stream(name).ptr))
        _check_byte_order(name, inputs)
        if binding is None:
            results = _calls.launch(gpu, name, planning.PARTS, inputs, outs, call)
            assert results is not None  # since checked parts always get a plan
            return results
        _calls.find(gpu, planning.PARTS, inputs, outs, call, False)
        specs = [Spec(x.shape, x.dtype) for x in inputs]
        patterns, _ = planning.describe_all(name, parts, specs, group)
        shown = outs or [cupy.ndarray(*spec) for spec in planning.result_specs(patterns)]
    return [lazy_result(output, None, AsyncCudaTensor) for output in shown]


def _check_byte_order(call: str, inputs: Sequence[DeviceArray]) -> None:
    for array in inputs:
        if not is_native(array.dtype):
            raise TypeError(
                f"{call}: the input has dtype {array.dtype}, whose byte order a GPU cannot read; "
                "convert it on the host before copying it there"
            )


def check_startable(call: str, array: DeviceArray) -> None:
    with gpus[array.data.device_id]:
        callers_stream(call)


def _gpu_of(call: str, arrays: Sequence[Any], outs: Sequence[Any]) -> Gpu:
    device = arrays[0].data.device_id
    if any(isinstance(x, cupy.ndarray) and x.data.device_id != device for x in arrays):
        raise ValueError(f"{call}: the inputs lie on several GPUs; make one call for each GPU")
    for out in outs:
        if not isinstance(out, cupy.ndarray):
            raise TypeError(
                f"{call}: out holds a {type(out).__module__}.{type(out).__name__}, but must be a "
                "CuPy array, as the result is; cupy.asarray wraps another library's device array"
            )
        if out.data.device_id != device:
            raise ValueError(
                f"{call}: out lies on GPU {out.data.device_id}, "
                f"but must lie on the input's, {device}"
            )
    return gpus[device]


def _inputs(
    gpu: Gpu, call: str, arrays: Sequence[Any], op: ReduceOp | None, stream: int
) -> list[DeviceArray]:
    if op is not None:
        return _premul.products(gpu, call, op, arrays, stream)
    return [x if isinstance(x, cupy.ndarray) else uploaded(_plain(call, x), stream) for x in arrays]


def _plain(call: str, value: Any) -> np.ndarray:
    return byte_order.native(adapters.on_host(call, value))
