"""The way in, which every call takes. Its entry points all have these parameters:

    launch(subject, inputs, outputs, group, tag, config, *arguments)

`subject` is a Collective, or a Coalesced whose `inputs` are an `Inputs`. The arguments are as the
caller wrote them.

- `launch` is for the public functions. `outputs` is None or the caller's `out`. It gives a lazy
  result, or a list of them, and the call joins an open `batch()`. If `out` is a `Binding`, nothing
  is sent, and it gives finished results that show what a bound call's wait will give.
- `start_into` gives the started Operation that fills `outputs`. They are a tuple of ndarrays that
  must be C-ordered, of the right sizes, and apart from the inputs. For a `Blocking` pattern, whose
  last step makes its results, it waits and gives those. Then `outputs` is empty, or holds the
  messages of a `Ragged`.
- `start_if_planned` does the same for a call that has a plan. For any other it gives None.
- `prepare` gives an Operation that is yet to be launched. `outputs` is a tuple of writable
  ndarrays, which may have any strides and overlaps, or is empty for new ones.
- `prepare_plan` is behind `Plan.bind`. Its subject is a Plan, its outputs are as for `start_into`,
  and it gives an Operation that is yet to be launched.

They are native, and for a call that has a plan they run no Python. Inputs and arguments that they
cannot read take the slow path, which makes them plain and comes back.
"""

from __future__ import annotations

import atexit
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpicoll._arrays.adapters import as_array, library_of, on_host, shortcuts
from mpicoll._arrays.buffers import refuse_as_buffer
from mpicoll._arrays.lazy import AsyncCollectiveTensor, LazyOut, lazy_result
from mpicoll._calls import byte_order, outs, python_numbers
from mpicoll._calls.collective import Device, Inputs, OnHost, Part
from mpicoll._calls.keys import key_functions
from mpicoll._calls.planning import (
    PARTS,
    check_options,
    describe_all,
    naming_array,
    result_specs,
    without_factor,
)
from mpicoll._calls.reduce_op import (
    ReduceOp,
    premultiplied,
    release_functions,
)
from mpicoll._config import Config
from mpicoll._engine import plan_cache
from mpicoll._engine.operation import Operation
from mpicoll._engine.runtime import entry_point
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import resolve_group
from mpicoll._model.dtypes import is_native
from mpicoll._model.pattern import Spec
from mpicoll._native import capi, loader
from mpicoll._native.layout import LAUNCH, PREPARE, START_IF_PLANNED, START_INTO
from mpicoll._native.records import runtime
from mpicoll._native.upcalls import upcalls
from mpicoll._native.word_types import NULL


class Binding:
    """Passed as `out`, it has a call checked and planned, and not sent."""

    def __init__(self, out: Any) -> None:
        self.out = out
        #: Set if it reads and writes the caller's arrays themselves, and so can be repeated.
        self.operation: Operation | None = None


def _loading_first(number: int) -> Callable[..., Any]:
    def load_and_call(*call: Any) -> Any:
        load()
        return entry_point(number)(*call)

    return load_and_call


# Use these as `entry.launch` and so on, since the first call replaces them all.
launch = _loading_first(LAUNCH)
start_into = _loading_first(START_INTO)
start_if_planned = _loading_first(START_IF_PLANNED)
prepare = _loading_first(PREPARE)


def load() -> Any:
    """Put the native entry points in place, and give `launch`."""
    global launch, start_into, start_if_planned, prepare
    native = [entry_point(x) for x in (LAUNCH, START_INTO, START_IF_PLANNED, PREPARE)]
    for kind in (AsyncCollectiveTensor, LazyOut):
        capi.replace_slot(kind, capi.NB_FLOAT, loader.load("operations.to_float").address)
    waiting = loader.load("operations.wait_for_result").address
    capi.replace_method(AsyncCollectiveTensor, upcalls.wait_for_result_slowly, waiting)
    capi.add_method(LazyOut, "__del__", loader.load("operations.drop").address)
    capi.replace_slot(LazyOut, capi.TP_FINALIZE, loader.load("operations.finalize").address)
    refuse_as_buffer(AsyncCollectiveTensor)
    launch, start_into, start_if_planned, prepare = native
    return launch


def as_numpy(subject: Any, value: Any, first_argument: Any) -> np.ndarray | None:
    if type(value) in shortcuts:
        return None
    if python_numbers.may_hold_integers(value) and (
        op := python_numbers.growing_op(subject, first_argument)
    ):
        return python_numbers.as_unguarded_array(subject, value, op)
    if type(value) is bool:
        return np.array(value)
    array, library = as_array(subject.name, value)
    return None if library else array


def slow_path(
    through: int,
    subject: Any,
    inputs: Any,
    outputs: Any,
    group: Any,
    tag: str,
    config: Any,
    *arguments: Any,
) -> Any:
    """`through` is the number of the entry point that the call has come through."""
    is_list = type(inputs) is Inputs
    shortcut = shortcuts.get(type(inputs[0] if is_list and inputs else inputs))
    if shortcut:
        results = shortcut(subject, inputs, outputs, group, tag, config, arguments)
        if results is not None:
            return results
    if arguments and isinstance(arguments[-1], Device):
        return None  # its adapter makes the arguments plain, and comes back
    name = subject.name
    values = inputs if is_list else (inputs,)
    parts, premultiplier = without_factor(subject.parts(len(values), *arguments))
    check_options(name, tag, config)
    arrays, libraries, bits = _read_inputs(subject, values, arguments)
    if len(set(libraries)) > 1 and not isinstance(subject, OnHost):
        raise TypeError(f"{name}: the inputs mix array types; pass each type in its own call")
    group = resolve_group(name, group)
    options = premultiplier, group, tag, config
    if any(bits):
        size = group._channel.size
        parts = python_numbers.guarded_parts(parts, arrays, bits, size, premultiplier)
    if through != LAUNCH:
        return launch_parts(name, parts, arrays, *options, outputs, through)
    binding = outputs if type(outputs) is Binding else None
    out = binding.out if binding else outputs
    given = [] if out is None else outs.listed(name, out, is_list)
    if not arrays or (out is not None and not given):
        outs.check_fit(name, [Spec((), x.dtype) for x in arrays], given, ())
        return []
    library = libraries[0]
    if on_device := getattr(library, "launch_on_device", None):
        results = on_device(name, parts, arrays, *options, given, binding)
        return results if is_list else results[0]
    is_for_library = not isinstance(subject, OnHost) or (subject.adjoint and len({*libraries}) == 1)
    if library and outputs is None and is_for_library:
        results = library.launch(name, parts, arrays, *options)
        return results if is_list else results[0]

    if library and binding and not given:
        library.writable(name, arrays[0], "the bound input")
    views = outs.writable(name, given, library)
    python_numbers.check_outs(name, parts, views)
    host = [on_host(name, x) if own else x for x, own in zip(arrays, libraries, strict=True)]
    if binding:
        results = _bind(binding, name, parts, values, host, views, *options)
    elif views:
        results = _launch_into(name, parts, host, views, *options)
    else:
        results = launch_parts(name, parts, host, *options)
    if library and given:
        results = list(map(library.in_out, results, given))
    elif library:
        results = [library.from_host(result, arrays[0]) for result in results]
    for result, own in zip(results, () if library else given, strict=False):
        result._array = own  # which may be of a subclass
    return results if is_list else results[0]


def _read_inputs(
    subject: Any, values: Sequence[Any], arguments: Sequence[Any]
) -> tuple[list[Any], list[Any], list[int]]:
    """Each one's array, its library, and the bits of Python's integers in it that need a guard."""
    has_numbers = any(map(python_numbers.may_hold_integers, values))
    is_numpys = has_numbers and arguments and not any(map(library_of, values))
    op = python_numbers.growing_op(subject, arguments[0]) if is_numpys else ""
    arrays, libraries, bits = [], [], []
    for value in values:
        array, library, own_bits = value, None, 0
        if op and python_numbers.may_hold_integers(value):
            array, own_bits = python_numbers.as_array_and_bits(subject.name, value, op)
        elif type(value) is not np.ndarray:
            array, library = as_array(subject.name, value)
        arrays.append(array)
        libraries.append(library)
        bits.append(own_bits)
    return arrays, libraries, bits


def launch_parts(
    name: str,
    parts: Sequence[Part],
    arrays: Sequence[np.ndarray],
    premultiplier: ReduceOp | None,
    group: ProcessGroup,
    tag: str,
    config: Config | None,
    outputs: Any = None,
    through: int = LAUNCH,
) -> Any:
    """`launch`, or another entry point, for checked parts and their ndarrays."""
    for index, array in enumerate(arrays):
        if array.dtype.hasobject:
            with naming_array(name, inner := parts[0].collective.name, index, len(parts)):
                as_array(inner, array)
    inputs, models = list(map(byte_order.native, arrays)), _models(parts, arrays)
    if premultiplier is not None:
        pairs, inner = [], parts[0].collective.name
        for index, array in enumerate(inputs):
            with naming_array(name, inner, index, len(parts)):
                pairs.append(premultiplied(inner, premultiplier, array))
        parts = [
            part._replace(is_paired=True)
            if len(pair) == 2
            else part._replace(products_of=array.dtype.type)
            for part, pair, array in zip(parts, pairs, inputs, strict=True)
        ]
        inputs = [array for pair in pairs for array in pair]
    enter = launch if through == LAUNCH else entry_point(through)
    results = enter(PARTS, Inputs(inputs), outputs, group, tag, config, name, parts)
    if outputs is None:
        results[: len(models)] = map(byte_order.in_dtype_of, results, models)
    return results


def _models(parts: Sequence[Part], arrays: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """The inputs whose dtypes the first results have."""
    return arrays[:: parts[0].input_count] if getattr(parts[0][0], "keeps_dtype", True) else ()


def _native_outs(
    name: str, parts: Sequence[Part], arrays: Sequence[np.ndarray], views: Sequence[np.ndarray]
) -> list[np.ndarray]:
    converted = list(views)
    for at, (view, model) in enumerate(zip(views, _models(parts, arrays), strict=False)):
        if not is_native(model.dtype):
            if view.dtype != model.dtype:
                raise outs.wrong_dtype(name, "out", view.dtype, model.dtype)
            converted[at] = byte_order.native(view)
    return converted


def _launch_into(
    name: str, parts: Sequence[Part], arrays: list[Any], views: list[Any], *options: Any
) -> list[AsyncCollectiveTensor]:
    targets = _native_outs(name, parts, arrays, views)
    before = [None if x is view else x.copy() for x, view in zip(targets, views, strict=True)]
    results = launch_parts(name, parts, arrays, *options, targets)  # type: ignore[call-arg]
    return [
        result if old is None else byte_order.copied_to(result, view, old)
        for result, view, old in zip(results, views, before, strict=True)
    ]


def _bind(
    binding: Binding,
    name: str,
    parts: Sequence[Part],
    values: Sequence[Any],
    arrays: list[np.ndarray],
    views: list[np.ndarray],
    *options: Any,
) -> list[AsyncCollectiveTensor]:
    premultiplier, group, *_ = options
    if any(
        isinstance(x, int | float | complex | np.generic) for x in values[:: parts[0].input_count]
    ):
        raise TypeError(
            f"bind: the input of {name} is a number, which could never change; "
            "pass an array, such as np.zeros(1), and write to it before each start"
        )
    targets = tuple(_native_outs(name, parts, arrays, views))
    operation = launch_parts(name, parts, arrays, *options, targets, PREPARE)  # type: ignore[call-arg]
    are_read_in_place = all(
        isinstance(value, np.ndarray | int | np.integer) and is_native(array.dtype)
        for value, array in zip(values, arrays, strict=True)
    )
    is_constant = premultiplier is None or isinstance(
        premultiplier._factor, int | float | np.number
    )
    if are_read_in_place and is_constant and not operation.plan.is_split:
        binding.operation, views = operation, views or operation.outputs
    elif not views:
        specs = [Spec(x.shape, x.dtype.newbyteorder("=")) for x in arrays]
        results = result_specs(describe_all(name, parts, specs, group)[0])
        dtypes = dict(enumerate(model.dtype for model in _models(parts, arrays)))
        views = [np.zeros(x.shape, dtypes.get(at, x.dtype)) for at, x in enumerate(results)]
    return [lazy_result(view, None) for view in views]


@atexit.register  # on import, so that it runs after the handlers that the program adds
def _release_the_programs_objects() -> None:
    """Native code keeps the Runtime for good, and Python never closes a file that this can reach.

    Any function or class of the program leads to its globals.
    """
    plan_cache.clear()  # their keys hold the addresses of the classes
    runtime.handle_type = NULL
    key_functions.clear()
    release_functions()
