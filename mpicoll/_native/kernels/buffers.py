"""Giving an operation its outputs and its memory. It runs with the GIL."""

from __future__ import annotations

from collections.abc import Callable

from mpicoll._native import layout
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels import spares
from mpicoll._native.kernels.intrinsics import (
    addresses,
    helper,
    indirect_call,
    record_at,
    words,
)
from mpicoll._native.layout import (
    BASES,
    CACHE_LINE,
    FIRST_ARRAY,
    NOWHERE,
    REQUESTS,
    SCRATCH,
    SEND,
    TABLE,
    WORD,
)
from mpicoll._native.structs import C_CONTIGUOUS, WRITEABLE
from mpicoll._native.word_types import NO_ADDRESS, NULL, Address, Object
from mpicoll._tuning import KEPT_RESULT_BLOCK_BYTES, POOLED_BYTES

_needs_at = record_at(layout.Needs)
_output_at, _OUTPUT_BYTES = record_at(layout.Output), layout.size_of(layout.Output)
_call_set_base: Callable[[Address, Object, Object], int] = indirect_call(2)
_call_new_array: Callable[
    [Address, Object, Object, int, Address, Address, Address, int, Object], Object
] = indirect_call(8)
_FLAGS_OF_NEW_ARRAY = C_CONTIGUOUS | WRITEABLE


@helper
def _result_block(nbytes: int) -> Object:
    runtime = py.runtime()
    kept = py.size_of(runtime.result_blocks) if nbytes <= KEPT_RESULT_BLOCK_BYTES else 0
    for index in range(kept):
        block = py.list_item(runtime.result_blocks, index)
        is_idle = block != py.none() and py.is_unshared(block)
        if is_idle and nbytes <= py.array_shape(block)[0] <= 2 * nbytes:
            return py.retained(block)
    size = py.new_int(nbytes)
    block = py.call_with(py.upcalls().take_result_block, 1, size, NULL) if size else NULL
    py.release(size)
    if block and kept:
        runtime.result_block_turn = (runtime.result_block_turn + 1) % kept
        py.set_list_item(runtime.result_blocks, runtime.result_block_turn, py.retained(block))
    return block


@helper
def new_array(dtype: Object, ndim: int, shape: Address, nbytes: int) -> Object:
    runtime, block, data = py.runtime(), NULL, NO_ADDRESS
    if nbytes >= POOLED_BYTES:
        block = _result_block(nbytes)
        if not block:
            return NULL
        data = py.array_data(block)
    kind, flags = runtime.array_type, WRITEABLE if block else 0
    own = py.retained(dtype)
    strides = NO_ADDRESS  # for those of C order
    array = _call_new_array(runtime.new_array, kind, own, ndim, shape, strides, data, flags, NULL)
    if not array:
        py.release(block)
    elif block:
        _call_set_base(runtime.set_base, array, block)
    return array


@helper
def _dtype_of_output(handle: Object, index: int, place: Address) -> Object:
    operation, like = py.operation_at(handle), _output_at(place).like
    if like >= 0:
        return py.array_dtype(py.items_of(operation.inputs)[like])
    return py.items_of(py.plan_at(operation.plan).dtypes)[index]


@helper
def make_outputs(handle: Object) -> bool:
    operation = py.operation_at(handle)
    table, dtypes = py.content_of(operation.table), py.plan_at(operation.plan).dtypes
    operation.outputs = spares.new_tuple(py.size_of(dtypes))
    place = table + _needs_at(table).outputs
    for index in range(py.size_of(dtypes) if operation.outputs else 0):
        output, shape = _output_at(place), place + _OUTPUT_BYTES
        array = new_array(_dtype_of_output(handle, index, place), output.ndim, shape, output.nbytes)
        if not array:
            return False
        py.items_of(operation.outputs)[index] = array
        place = shape + output.ndim * WORD
    return operation.outputs != NULL


@helper
def may_reuse(handle: Object, outputs: Object) -> bool:
    """Whether nothing else refers to outputs that were made for it, and they are as they were made.

    A view or a buffer of an array refers to it. Its last holder may have reshaped it in place.
    """
    if not (outputs and py.is_unshared(outputs)):
        return False
    table = py.content_of(py.operation_at(handle).table)
    place = table + _needs_at(table).outputs
    for index in range(py.size_of(outputs)):
        array, ndim = py.items_of(outputs)[index], _output_at(place).ndim
        if not py.is_unshared(array) or py.array_ndim(array) != ndim:
            return False
        if py.array_dtype(array) != _dtype_of_output(handle, index, place):
            return False
        if py.array_flags(array) & _FLAGS_OF_NEW_ARRAY != _FLAGS_OF_NEW_ARRAY:
            return False
        for axis in range(ndim):
            if py.array_shape(array)[axis] != words(place + _OUTPUT_BYTES)[axis]:
                return False
        place += _OUTPUT_BYTES + ndim * WORD
    return True


@helper
def set_output_bases(handle: Object) -> None:
    operation = py.operation_at(handle)
    first = FIRST_ARRAY + py.size_of(operation.inputs)
    for index in range(py.size_of(operation.outputs)):
        addresses(operation.bases)[first + index] = py.data_of(operation.outputs, index)


@helper
def give_memory(handle: Object) -> bool:
    """Set its bases, apart from the payload's, which depends on its sequence."""
    operation = py.operation_at(handle)
    table = py.content_of(operation.table)
    needs, inputs = _needs_at(table), py.size_of(operation.inputs)
    outputs = py.size_of(operation.outputs) + py.plan_at(operation.plan).device_outputs
    base_bytes = (FIRST_ARRAY + inputs + outputs) * WORD
    head_bytes, is_small = base_bytes + needs.requests * WORD, needs.scratch_bytes < POOLED_BYTES
    room = needs.scratch_bytes + CACHE_LINE if is_small and needs.scratch_bytes else 0
    operation.memory = spares.new_memory(head_bytes + room)
    if not operation.memory:
        return False
    start = py.content_of(operation.memory)
    operation.bases, operation.step, bases = start, table + needs.steps, addresses(start)
    bases[NOWHERE], bases[TABLE], bases[SEND] = NO_ADDRESS, table, NO_ADDRESS
    bases[BASES], bases[REQUESTS] = start, start + base_bytes
    bases[SCRATCH] = (start + head_bytes + CACHE_LINE - 1) & -CACHE_LINE
    if not is_small:
        operation.scratch = _result_block(needs.scratch_bytes)
        if not operation.scratch:
            return False
        bases[SCRATCH] = py.array_data(operation.scratch)
    for index in range(inputs):
        bases[FIRST_ARRAY + index] = py.data_of(operation.inputs, index)
    set_output_bases(handle)
    return True
