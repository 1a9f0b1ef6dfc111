"""The one way in, which every public function takes.

    launch(subject, inputs, outputs, group, tag, config, *arguments)

`subject` is a Collective, or a Coalesced whose `inputs` are an `Inputs`. The arguments are as the
caller wrote them. `outputs` says what is returned:

- None: a lazy result, or a list of them. The call joins an open `batch()`.
- A tuple of C-ordered arrays of the right sizes: the started Operation that fills them.
- False: an Operation with new outputs, which is yet to be launched.

It is native, and for a call that has a plan it runs no Python. Inputs and arguments that it cannot
read take the detour, which makes them plain and comes back.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays.adapters import as_array
from mpicoll._arrays.lazy import Afterwards, AsyncCollectiveTensor
from mpicoll._calls.collective import Inputs, Part
from mpicoll._calls.keys import key_functions
from mpicoll._calls.planning import PARTS, check_options, make_plan, naming_array, without_factor
from mpicoll._calls.reduce_op import Premultiplier, ReduceOp, premultiplied, with_factors
from mpicoll._config import Config
from mpicoll._engine.runtime import launcher
from mpicoll._groups.mesh import DeviceMesh
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import resolve_group
from mpicoll._native import capi, loader
from mpicoll._native.records import runtime


def _load_and_launch(*call: Any) -> Any:
    return load()(*call)


#: Use it as `entry.launch`, since the first call replaces it.
launch = _load_and_launch


def load() -> Any:
    global launch
    launch = launcher()
    capi.set_float_slot(AsyncCollectiveTensor, loader.load("operations.to_float").address)
    return launch


def _as_numpy(subject: Any, value: Any) -> np.ndarray | None:
    array, library = as_array(subject.name, value)
    return None if library else array


def _detour(
    subject: Any, inputs: Any, outputs: Any, group: Any, tag: str, config: Any, *arguments: Any
) -> Any:
    name, values = subject.name, inputs if type(inputs) is Inputs else (inputs,)
    parts, premultiplier = without_factor(subject.parts(len(values), *arguments))
    check_options(name, tag, config)
    arrays, libraries = [], set()
    for value in values:
        array, library = (value, None) if type(value) is np.ndarray else as_array(name, value)
        arrays.append(array)
        libraries.add(library)
    if len(libraries) > 1:
        raise TypeError(f"{name}: the inputs mix array types; pass each type in its own call")
    group = resolve_group(name, group)
    if not arrays:
        return []
    if library:
        results = library.launch(name, parts, arrays, premultiplier, group, tag, config)
    else:
        results = launch_parts(name, parts, arrays, premultiplier, group, tag, config, outputs)
    return results if outputs is not None or type(inputs) is Inputs else results[0]


def launch_parts(
    name: str,
    parts: Sequence[Part],
    arrays: Sequence[np.ndarray],
    premultiplier: ReduceOp | None,
    group: ProcessGroup,
    tag: str,
    config: Config | None,
    outputs: Any = None,
) -> Any:
    """`launch` for checked parts and their ndarrays."""
    for index, array in enumerate(arrays):
        if array.dtype.hasobject:
            with naming_array(name, inner := parts[0].collective.name, index, len(parts)):
                as_array(inner, array)
    inputs = [x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("=")) for x in arrays]
    any_swapped, given = any(map(operator.is_not, inputs, arrays)), parts
    if premultiplier is not None:
        pairs, inner = [], parts[0].collective.name
        for index, array in enumerate(inputs):
            with naming_array(name, inner, index, len(parts)):
                pairs.append(premultiplied(inner, premultiplier, array))
        parts = [
            Part(*part[:2], True) if len(pair) == 2 else Part(*part[:2], False, array.dtype.type)
            for part, pair, array in zip(parts, pairs, inputs, strict=True)
        ]
        inputs = [array for pair in pairs for array in pair]
    results = launch(PARTS, Inputs(inputs), outputs, group, tag, config, name, parts)
    if any_swapped:
        return list(map(in_dtype_of, results, arrays[:: 1 + given[0].is_paired]))
    return results


def in_dtype_of(result: AsyncCollectiveTensor, array: np.ndarray) -> AsyncCollectiveTensor:
    if array.dtype.isnative:
        return result
    converted = np.empty(result.shape, array.dtype)
    swapping = Afterwards(result, functools.partial(np.copyto, converted))
    return AsyncCollectiveTensor(converted, swapping)


runtime.as_numpy, runtime.detour, runtime.make_plan = _as_numpy, _detour, make_plan
runtime.key_functions, runtime.parts_subject = key_functions, PARTS
runtime.lazy_type, runtime.list_of_inputs_type = AsyncCollectiveTensor, Inputs
runtime.premultiplier_type, runtime.with_factors = Premultiplier, with_factors
runtime.float_slowly, runtime.group_type = AsyncCollectiveTensor.__float__, ProcessGroup
runtime.mesh_type = DeviceMesh
