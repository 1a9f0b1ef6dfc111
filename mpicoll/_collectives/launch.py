"""Starting a collective: the path that every public function ends in."""

from __future__ import annotations

import functools
import sys
from collections.abc import Hashable, Sequence
from types import FrameType
from typing import Any

import numpy as np

from mpicoll._collectives import planning
from mpicoll._collectives.arrays import as_array
from mpicoll._collectives.batch import current_scope, open_scopes, outside_batch
from mpicoll._collectives.request import Describe, Request, call_name
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._reduce_op import ReduceOp
from mpicoll._runtime.plan import Plan
from mpicoll._tensor import Afterwards, AsyncCollectiveTensor

_ndarray, _getframe, _new = np.ndarray, sys._getframe, object.__new__


def launch(
    describe: Describe,
    array: Any,
    arguments: tuple[Hashable, ...],
    group: GroupLike,
    tag: str,
    config: Config | None,
    premultiplier: ReduceOp | None = None,
) -> Any:
    """Start one collective. It must be called straight from a public function."""
    # A repeated call on an ndarray takes this path, on which every step shows in the latency.
    if type(array) is _ndarray and type(tag) is str:
        if type(group) is not ProcessGroup:
            group = resolve_group(call_name(describe), group)
        key: Hashable = (describe, arguments, array.shape, array.strides, array.dtype, config)
        inputs: tuple[np.ndarray, ...] = (array,)
        try:
            if premultiplier is not None:
                key, inputs = (key, 2), (array, premultiplier._scalars[array.dtype])
            plan = group._plans[key]
        except (KeyError, TypeError):
            pass
        else:
            if open_scopes and (scope := current_scope()):
                return scope.add(plan, inputs, group, tag, _getframe(2))
            result = _new(AsyncCollectiveTensor)
            output = result._array = plan.allocate()
            result._pending = plan.start(plan, inputs, (output,), tag, _getframe(2))
            return result
    request = Request(describe, array, arguments, premultiplier)
    return launch_all(call_name(describe), [request], group, tag, config)[0]


def launch_all(
    name: str, requests: Sequence[Request], group: GroupLike, tag: str, config: Config | None
) -> list[Any]:
    """Check every request, then start them, fused into one operation for each dtype."""
    planning.check_options(name, tag, config)
    if any(type(request.array) is not _ndarray for request in requests):
        arrays, libraries = zip(
            *(as_array(name, request.array) for request in requests), strict=True
        )
        requests = [r._replace(array=array) for r, array in zip(requests, arrays, strict=True)]
        if len(set(libraries)) > 1:
            raise TypeError(f"{name}: the inputs mix array types; pass each type in its own call")
        if library := libraries[0]:
            return library.launch_all(name, requests, group, tag, config)
    own_group = resolve_group(name, group)
    checked = _check_all(name, requests, own_group, config)
    plans = [planning.plan_for(entry, own_group, tag, config) for entry in checked]
    caller = calling_frame()
    if open_scopes and (scope := current_scope()):
        results = [
            scope.add(plan, entry.inputs, own_group, tag, caller)
            for plan, entry in zip(plans, checked, strict=True)
        ]
    else:
        results = _start_fused(name, plans, checked, own_group, tag, caller)
    return [
        result if request.array.dtype.isnative else in_dtype(result, request.array.dtype)
        for result, request in zip(results, requests, strict=True)
    ]


def _check_all(
    name: str, requests: Sequence[Request], group: ProcessGroup, config: Config | None
) -> list[planning.Checked]:
    checked: list[planning.Checked] = []
    try:
        for request in requests:
            if request.array.dtype.hasobject:
                as_array(call_name(request.describe), request.array)
            checked.append(planning.check(request, group, config))
    except (TypeError, ValueError, IndexError) as error:
        inner = f"{call_name(request.describe)}: "
        if inner == f"{name}: " or not str(error).startswith(inner):
            raise
        place = f"array {len(checked)}: " if len(requests) > 1 else ""
        raise type(error)(f"{name}: {place}{str(error).removeprefix(inner)}") from None
    return checked


def _start_fused(
    name: str,
    plans: list[Plan],
    checked: list[planning.Checked],
    group: ProcessGroup,
    tag: str,
    caller: FrameType,
) -> list[AsyncCollectiveTensor]:
    outputs = [plan.allocate() for plan in plans]
    buckets: dict[object, list[int]] = {}
    for index, plan in enumerate(plans):
        buckets.setdefault(plan.bucket, []).append(index)
    operations = {}
    for bucket, members in buckets.items():
        plan = plans[members[0]]
        if len(members) > 1:
            plan = planning.plan_fusion(name, [plans[at] for at in members], group, copied=False)
        inputs = tuple([array for at in members for array in checked[at].inputs])
        own_outputs = tuple([outputs[at] for at in members])
        operations[bucket] = plan.start(plan, inputs, own_outputs, tag, caller)
    return [
        AsyncCollectiveTensor(output, operations[plan.bucket])
        for output, plan in zip(outputs, plans, strict=True)
    ]


def first_round(
    name: str, request: Request, group: ProcessGroup, tag: str, config: Config | None
) -> np.ndarray:
    """Run the blocking collective with which a call begins, even inside `batch()`."""
    with outside_batch():
        result = launch_all(name, [request], group, tag, config)[0]
    with group._channel.first_round():
        values: np.ndarray = result.wait()
    return values


def in_dtype(result: AsyncCollectiveTensor, dtype: np.dtype[Any]) -> AsyncCollectiveTensor:
    converted = np.empty(result.shape, dtype)
    return AsyncCollectiveTensor(
        converted, Afterwards(result, functools.partial(np.copyto, converted))
    )


def calling_frame() -> FrameType:
    """The innermost frame that is not mpicoll's."""
    frame = _getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("mpicoll."):
        frame = frame.f_back
    return frame
