"""The `ArrayLibrary` of device arrays."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays.lazy import Afterwards, AsyncCollectiveTensor
from mpicoll._calls import launch, planning
from mpicoll._calls.batch import current_scope
from mpicoll._calls.request import Request, calling_frame
from mpicoll._config import Config, default_config
from mpicoll._engine.operation import Waitable
from mpicoll._engine.plan import Plan
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._transports import device_routes
from mpicoll.cuda import _device
from mpicoll.cuda._device import DeviceArray, as_array
from mpicoll.cuda._plan import DevicePlan
from mpicoll.cuda._staged import stand_in
from mpicoll.cuda._tensor import AsyncCudaTensor

__all__ = ["as_array", "from_host", "launch_all", "to_host"]


def to_host(call: str, array: DeviceArray) -> np.ndarray:
    with _device.drained(array.device):
        return _device.download(array)


def from_host(result: AsyncCollectiveTensor, like: DeviceArray) -> AsyncCudaTensor:
    with _device.drained(like.device):
        output = _device.empty(result.shape, result.dtype)
    return AsyncCudaTensor(output, Afterwards(result, functools.partial(_deliver, output)))


def _deliver(output: DeviceArray, values: np.ndarray) -> None:
    with _device.on_own_stream(output.device), _device.drained(output.device):
        _device.upload(output, values)


def launch_all(
    name: str, requests: Sequence[Request], group: GroupLike, tag: str, config: Config | None
) -> list[Any]:
    """Host stand-ins are checked and planned, so errors and fusion are those of NumPy arrays."""
    own_group, device = resolve_group(name, group), requests[0].array.device
    if any(request.array.device.id != device.id for request in requests):
        raise ValueError(f"{name}: the inputs lie on several GPUs; make one call for each GPU")
    stand_ins = [
        Request(describe, stand_in(array.shape, array.dtype), arguments)
        for describe, array, arguments, _ in requests
    ]
    checked = launch.check_all(name, stand_ins, own_group, config)
    if not all(isinstance(entry.planned, Plan) for entry in checked):
        device_routes.own_policy()  # raises for a bad MPICOLL_CUDA_ROUTE
    with device:
        inputs = _inputs(name, requests)
        plans = [planning.plan_for(entry, own_group, tag, config) for entry in checked]
        start = functools.partial(_start, name, own_group, tag, config)
        if scope := current_scope():
            caller, results = calling_frame(), []
            for request, plan, array in zip(requests, plans, inputs, strict=True):
                if plan.batch_bytes is not None:
                    results.append(_join_host_batch(name, request, own_group, tag, config))
                    continue
                (output,), operation = start([plan], [array])
                results.append(AsyncCudaTensor(output, scope.guard(operation, own_group, caller)))
            return results
        buckets: dict[object, list[int]] = {}
        for index, plan in enumerate(plans):
            buckets.setdefault(plan.bucket, []).append(index)
        by_index = {}
        for members in buckets.values():
            outputs, operation = start([plans[i] for i in members], [inputs[i] for i in members])
            for index, output in zip(members, outputs, strict=True):
                by_index[index] = AsyncCudaTensor(output, operation)
        return [by_index[index] for index in range(len(plans))]


def _inputs(name: str, requests: Sequence[Request]) -> list[DeviceArray]:
    if (op := requests[0].premultiplier) is None:  # a call has one op for all its arrays
        return [request.array for request in requests]
    from mpicoll.cuda import _premul  # it imports Numba, which takes a second

    factors = [_premul.checked_factor(name, op, request.array) for request in requests]
    return [_premul.products(r.array, factor) for r, factor in zip(requests, factors, strict=True)]


def _join_host_batch(
    name: str, request: Request, group: ProcessGroup, tag: str, config: Config | None
) -> AsyncCudaTensor:
    """Small arrays share the buckets of NumPy's, where latency counts and bandwidth does not."""
    op = request.premultiplier
    if op is not None:
        from mpicoll.cuda import _premul

        op = _premul.with_host_factor(name, op)
    on_host = request._replace(array=to_host(name, request.array), premultiplier=op)
    return from_host(launch.launch_all(name, [on_host], group, tag, config)[0], request.array)


def _start(
    name: str,
    group: ProcessGroup,
    tag: str,
    config: Config | None,
    members: list[Plan],
    inputs: list[DeviceArray],
) -> tuple[tuple[DeviceArray, ...], Waitable]:
    """One operation for the host plans of a bucket, on the current device."""
    host, device = members[0], inputs[0].device
    if len(members) > 1:
        host = planning.plan_fusion(name, members, group, copied=False)
    plan = group._plans.get((host, device.id))
    if plan is None:
        device_routes.own_policy()  # raises for a bad MPICOLL_CUDA_ROUTE
        policy = group._channel.cuda_policy
        if (config or default_config()).transport == "shm":
            policy = device_routes.STAGED
        plan = DevicePlan(host, device, policy.route_of(host.pattern))
        planning.remember(group, (host, device.id), plan)
    outputs = tuple(_device.empty(*spec) for spec in plan.pattern.outputs)
    return outputs, plan.start(plan, tuple(inputs), outputs, tag, calling_frame())
