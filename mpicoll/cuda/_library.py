"""The `ArrayLibrary` of device arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays import adapters
from mpicoll._arrays.lazy import is_lazy, lazy_result
from mpicoll._calls import byte_order, planning
from mpicoll._calls.collective import Inputs, Part, Unplanned
from mpicoll._calls.entry import Binding
from mpicoll._calls.reduce_op import Premultiplier, ReduceOp
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import resolve_group
from mpicoll.cuda import _patches, _plan, _premul
from mpicoll.cuda._device import (
    DeviceArray,
    Gpu,
    as_array,
    callers_stream,
    cupy,
    driver,
    gpus,
    uploaded,
)
from mpicoll.cuda._exchange import exchange
from mpicoll.cuda._host import from_host, to_host
from mpicoll.cuda._starting import lazy_results, start
from mpicoll.cuda._tensor import AsyncCudaTensor
from mpicoll.cuda._transfer import Transfer

__all__ = ["as_array", "check_startable", "exchange", "from_host", "launch_on_device", "to_host"]


def _shortcut(
    subject: Any, inputs: Any, out: Any, group: Any, tag: Any, config: Any, arguments: Any
) -> Any:
    """For plain CuPy arrays of one GPU, with the arguments as the caller wrote them."""
    is_list = type(inputs) is Inputs
    arrays = inputs if is_list else (inputs,)
    outs = () if out is None else out if is_list and type(out) in (list, tuple) else (out,)
    device = arrays[0].data.device_id
    if is_list or out is not None:
        are_plain = all(
            type(x) is cupy.ndarray and x.data.device_id == device for x in (*arrays, *outs)
        )
        if not are_plain or len(set(map(id, outs))) < max(len(outs), out is not None):
            return None
    if arguments and type(arguments[0]) is Premultiplier:
        return None
    gpu = gpus[device]
    if driver.ctxGetCurrent() != gpu.context:
        with gpu:
            return _shortcut(subject, inputs, out, group, tag, config, arguments)
    try:
        plan = _plan.find(gpu, subject, inputs, outs, group, tag, config, *arguments)
    except Unplanned as miss:
        plan, key = None, miss.args
    if plan is None:
        if not key:
            return None
        name, parts = subject.name, subject.parts(len(arrays), *arguments)
        planning.check_options(name, tag, config)
        callers_stream(name)
        plan = _plan.plan_for(
            gpu, name, parts, arrays, outs, resolve_group(name, group), tag, config
        )
        _plan.remember(plan, *key)
    results = lazy_results(plan, arrays, outs, tag)
    return results if is_list else results[0]


adapters.shortcuts[cupy.ndarray] = _shortcut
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
    """Any call whose first input is a CuPy array. Indices and the like may lie elsewhere."""
    gpu = _gpu_of(name, arrays, outs)
    if premultiplier is not None:
        parts = [
            Part(*part[:2], False, x.dtype.type) for part, x in zip(parts, arrays, strict=True)
        ]
    prepare = functools.partial(_inputs, gpu, name, arrays, premultiplier)
    with gpu:
        inputs = prepare(callers_stream(name).ptr)
        plan = _plan.plan_for(gpu, name, parts, inputs, outs, group, tag, config)
        if binding is None:
            return lazy_results(plan, inputs, outs, tag)
        shown = outs or [cupy.ndarray(*spec) for spec in plan.results]
        plan.shares  # noqa: B018 (which plans them)

    foreign = [
        (value, array)
        for value, array in zip(binding.inputs, arrays, strict=True)
        if isinstance(array, cupy.ndarray) and value is not array and not is_lazy(value)
    ]

    def restart() -> tuple[Transfer, Sequence[DeviceArray]]:
        with gpu:
            stream = callers_stream(name).ptr
            for pair in foreign:
                _import_again(name, *pair)
            # CuPy's pool gives the memory of an earlier result, once nothing refers to that.
            outputs = outs or [cupy.ndarray(*spec) for spec in plan.results]
            return start(plan, (*prepare(stream), *outputs), stream, tag), outputs

    binding.restart = restart
    return [lazy_result(output, None, AsyncCudaTensor) for output in shown]


def _import_again(call: str, value: Any, bound: DeviceArray) -> None:
    """Only importing another library's array orders the current stream after its writes."""
    now, then = ((x.data.ptr, x.shape, x.strides, x.dtype) for x in (as_array(value), bound))
    if now != then:
        raise ValueError(f"{call}: the bound input has moved or changed its shape; bind it again")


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
