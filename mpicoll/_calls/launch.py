"""Starting a collective: the path that every public function ends in."""

from __future__ import annotations

import functools
import operator
import sys
import zlib
from collections.abc import Hashable, Sequence
from threading import get_ident
from typing import Any

import numpy as np

from mpicoll._arrays.adapters import ArrayLibrary, as_array
from mpicoll._arrays.lazy import Afterwards, AsyncCollectiveTensor
from mpicoll._calls import planning
from mpicoll._calls.batch import current_scope, open_scopes, outside_batch
from mpicoll._calls.coalescing import Coalesced
from mpicoll._calls.reduce_op import ReduceOp
from mpicoll._calls.request import Describe, Request, call_name, calling_frame
from mpicoll._config import Config
from mpicoll._diagnosis import reports
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group

_ndarray, _getframe, _new = np.ndarray, sys._getframe, object.__new__
_COUNT_BITS = 40  # enough for 10**12 rows on a rank
_layout_of = operator.attrgetter("shape", "strides", "dtype")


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
        inputs: tuple[np.ndarray, ...] = (array,)
        try:
            options = None if config is None else config._key
            key: Hashable = (describe, arguments, array.shape, array.strides, array.dtype, options)
            if premultiplier is not None:
                key, inputs = (key, 2), (array, premultiplier._scalars[array.dtype])
            plan = group._plans[key]
        except (KeyError, AttributeError):
            pass
        else:
            if open_scopes and (scope := open_scopes.get(get_ident())):
                return scope.add(plan, inputs, group, tag)
            result = _new(AsyncCollectiveTensor)
            output = result._array = plan.allocate()
            result._pending = plan.start(plan, inputs, (output,), tag, _getframe(2))
            return result
    request = Request(describe, array, arguments, premultiplier)
    return launch_all(call_name(describe), [request], group, tag, config)[0]


def launch_list(
    name: str,
    describe: Describe,
    arrays: Sequence[Any],
    arguments: tuple[tuple[Hashable, ...], ...],
    group: GroupLike,
    tag: str,
    config: Config | None,
    premultiplier: ReduceOp | None = None,
) -> list[Any]:
    """Start a coalesced call, straight from its public function. `arguments` is by array."""
    if premultiplier is None and _are_ndarrays(arrays) and not current_scope():
        planning.check_options(name, tag, config)
        group = resolve_group(name, group)
        key = (name, arguments, config, *map(_layout_of, arrays))
        coalesced: Coalesced | None = group._plans.get(key)
        if coalesced is None and all(array.dtype.isnative for array in arrays):
            requests = [Request(describe, *pair) for pair in zip(arrays, arguments, strict=True)]
            checked = check_all(name, requests, group, config)
            plans = [planning.plan_for(entry, group, tag, config) for entry in checked]
            coalesced = planning.remember(group, key, Coalesced(name, plans, group))
        if coalesced is not None:
            return coalesced.start(arrays, tag, _getframe(2))
    requests = [
        Request(describe, array, own, premultiplier)
        for array, own in zip(arrays, arguments, strict=True)
    ]
    return launch_all(name, requests, group, tag, config)


def _are_ndarrays(arrays: Sequence[Any]) -> bool:
    # The first test spares torch.compile the second.
    return len(arrays) > 0 and type(arrays[0]) is _ndarray and len(set(map(type, arrays))) == 1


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
        library: ArrayLibrary | None = libraries[0]
        if library:
            return library.launch_all(name, requests, group, tag, config)
    own_group = resolve_group(name, group)
    checked = check_all(name, requests, own_group, config)
    plans = [planning.plan_for(entry, own_group, tag, config) for entry in checked]
    if open_scopes and (scope := current_scope()):
        results = [
            scope.add(plan, entry.inputs, own_group, tag)
            for plan, entry in zip(plans, checked, strict=True)
        ]
    else:
        inputs = [array for entry in checked for array in entry.inputs]
        results = Coalesced(name, plans, own_group).start(inputs, tag, calling_frame())
    return [
        result if request.array.dtype.isnative else in_dtype(result, request.array.dtype)
        for result, request in zip(results, requests, strict=True)
    ]


def check_all(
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


def first_round(
    name: str, request: Request, group: ProcessGroup, tag: str, config: Config | None
) -> np.ndarray:
    """Exchange the counts with which a call begins. This blocks, even inside `batch()`.

    The request's last argument describes what the ranks must agree on. A digest of it rides in
    the counts' spare bits, so this catches a mismatch on any transport, for free.
    """
    agreed = str(request.arguments[-1])
    digest = zlib.crc32(f"{name} {agreed}".encode()) >> (_COUNT_BITS - 31)
    marked = request._replace(array=request.array | (digest << _COUNT_BITS))
    with outside_batch():
        result = launch_all(name, [marked], group, tag, config)[0]
    with group._channel.keeping_step():
        counts: np.ndarray = result.wait() ^ (digest << _COUNT_BITS)
    if others := np.flatnonzero(counts >> _COUNT_BITS).tolist():
        calls = {group.rank(): f"{name}({agreed})", **dict.fromkeys(others, "something else")}
        subject = reports.headline(name, tag, group._channel)
        raise reports.mismatch(subject, group._channel, calls, group._channel.history[-1].call_site)
    return counts


def in_dtype(result: AsyncCollectiveTensor, dtype: np.dtype[Any]) -> AsyncCollectiveTensor:
    converted = np.empty(result.shape, dtype)
    return AsyncCollectiveTensor(
        converted, Afterwards(result, functools.partial(np.copyto, converted))
    )
