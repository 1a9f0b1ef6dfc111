"""The `ArrayLibrary` of device arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays.lazy import Afterwards, AsyncCollectiveTensor, Waitable
from mpicoll._calls import entry, planning
from mpicoll._calls.batch import Bucket, current_scope
from mpicoll._calls.collective import Part
from mpicoll._calls.reduce_op import ReduceOp
from mpicoll._config import Config
from mpicoll._engine import plan_cache
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.pattern import Pattern, Spec
from mpicoll._transports import device_routes
from mpicoll.cuda import _device
from mpicoll.cuda._device import DeviceArray, as_array
from mpicoll.cuda._plan import schedule_for
from mpicoll.cuda._tensor import AsyncCudaTensor

__all__ = ["as_array", "from_host", "in_out", "launch", "to_host", "writable"]


def to_host(call: str, array: DeviceArray) -> np.ndarray:
    with _device.drained(array.device):
        return _device.download(array)


def from_host(result: AsyncCollectiveTensor, like: DeviceArray) -> AsyncCudaTensor:
    with _device.drained(like.device):
        output = _device.empty(result.shape, result.dtype)
    return AsyncCudaTensor(output, Afterwards(result, functools.partial(_deliver, output)))


def writable(call: str, out: DeviceArray) -> np.ndarray:
    raise TypeError(f"{call}: out= and bind do not take device arrays; use the call's own result")


def in_out(result: AsyncCollectiveTensor, out: DeviceArray) -> AsyncCudaTensor:
    raise AssertionError("`writable` has refused it")


def _deliver(output: DeviceArray, values: np.ndarray) -> None:
    with _device.on_own_stream(output.device), _device.drained(output.device):
        _device.upload(output, values)


def launch(
    name: str,
    parts: Sequence[Part],
    arrays: Sequence[DeviceArray],
    premultiplier: ReduceOp | None,
    group: ProcessGroup,
    tag: str,
    config: Config | None,
) -> list[Any]:
    """The parts are described as for NumPy arrays, so errors and fusion are the same."""
    device, scope, specs = (
        arrays[0].device,
        current_scope(),
        [Spec(x.shape, x.dtype) for x in arrays],
    )
    if any(array.device.id != device.id for array in arrays):
        raise ValueError(f"{name}: the inputs lie on several GPUs; make one call for each GPU")

    def describe() -> list[Pattern]:
        device_routes.own_policy()  # raises for a bad MPICOLL_CUDA_ROUTE
        return planning.describe_all(name, parts, specs, group)[0]

    key = (name, group, *parts, *specs)
    patterns, results = plan_cache.remembered(key, describe), {}
    with device:
        inputs = _inputs(name, arrays, premultiplier)
        config = planning.open_group(group, patterns[0], tag, config)
        buckets: dict[object, list[int]] = {}
        for at, pattern in enumerate(patterns):
            if scope is not None and planning.joins_batches(pattern):
                call = parts[at], arrays[at], premultiplier, group, tag, config
                results[at] = _join_host_batch(name, *call)
            else:
                kind = planning.bucket_of(pattern, group, config) if scope is None else at
                buckets.setdefault((kind, specs[at].dtype), []).append(at)
        for members in buckets.values():
            own = [patterns[at] for at in members]
            schedule = plan_cache.remembered(
                (config, device.id, *own),
                lambda own=own: schedule_for(
                    device, group._channel, planning.fused(name, own), config
                ),  # type: ignore[misc]
            )
            outputs = tuple(_device.empty(*pattern.outputs[0]) for pattern in own)
            pending: Waitable = schedule.start(tuple(inputs[at] for at in members), outputs, tag)
            pending = pending if scope is None else Bucket(scope, pending)
            results |= {
                at: AsyncCudaTensor(x, pending) for at, x in zip(members, outputs, strict=True)
            }
    return [results[at] for at in range(len(parts))]


def _inputs(name: str, arrays: Sequence[DeviceArray], op: ReduceOp | None) -> Sequence[DeviceArray]:
    if op is None:
        return arrays
    from mpicoll.cuda import _premul  # it imports Numba, which takes a second

    factors = [_premul.checked_factor(name, op, array) for array in arrays]
    return list(map(_premul.products, arrays, factors))


def _join_host_batch(
    name: str, part: Part, array: DeviceArray, op: ReduceOp | None, *options: Any
) -> AsyncCudaTensor:
    """Small arrays share the buckets of NumPy's, where latency counts and bandwidth does not."""
    if op is not None:
        from mpicoll.cuda import _premul

        op = _premul.with_host_factor(name, op)
    return from_host(
        entry.launch_parts(name, [part], [to_host(name, array)], op, *options)[0], array
    )
