"""Giving an operation its outputs and its memory. It runs with the GIL."""

from __future__ import annotations

from mpicoll._native import layout
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import helper, indirect_call, record_at, words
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
from mpicoll._tuning import POOLED_BYTES

_needs_at = record_at(layout.Needs)
_output_at, _OUTPUT_BYTES = record_at(layout.Output), layout.size_of(layout.Output)
_call_set_base, _call_new_array = indirect_call(2), indirect_call(8)


@helper
def _lease(nbytes: int) -> int:
    size = py.new_int(nbytes)
    lease = py.call_with(py.runtime().lease_block, 1, size, 0) if size else 0
    py.release(size)
    return lease


@helper
def make_outputs(address: int) -> bool:
    runtime, operation = py.runtime(), py.operation_at(address)
    table, dtypes = py.content_of(operation.table), py.plan_at(operation.plan).dtypes
    operation.outputs, place = py.new_tuple(py.size_of(dtypes)), table + _needs_at(table).outputs
    for index in range(py.size_of(dtypes) if operation.outputs else 0):
        output, dtype, lease, data = _output_at(place), py.items_of(dtypes)[index], 0, 0
        if output.like >= 0:
            dtype = py.array_dtype(py.items_of(operation.inputs)[output.like])
        if output.nbytes >= POOLED_BYTES:
            lease = _lease(output.nbytes)
            if not lease:
                return False
            data = py.array_data(lease)
        shape, flags = place + _OUTPUT_BYTES, py.WRITEABLE if lease else 0
        array = _call_new_array(
            runtime.new_array,
            runtime.array_type,
            py.retained(dtype),
            output.ndim,
            shape,
            0,
            data,
            flags,
            0,
        )
        if not array:
            py.release(lease)
            return False
        if lease:
            _call_set_base(runtime.set_base, array, lease)
        py.items_of(operation.outputs)[index] = array
        place = shape + output.ndim * WORD
    return operation.outputs != 0


@helper
def give_memory(address: int) -> bool:
    """Set its bases, apart from the payload's, which depends on its sequence."""
    operation = py.operation_at(address)
    table = py.content_of(operation.table)
    needs, inputs = _needs_at(table), py.size_of(operation.inputs)
    base_bytes = (FIRST_ARRAY + inputs + py.size_of(operation.outputs)) * WORD
    head_bytes, is_small = base_bytes + needs.requests * WORD, needs.scratch_bytes < POOLED_BYTES
    room = needs.scratch_bytes + CACHE_LINE if is_small and needs.scratch_bytes else 0
    operation.memory = py.new_bytes(0, head_bytes + room)
    if not operation.memory:
        return False
    start = py.content_of(operation.memory)
    operation.bases, operation.step, bases = start, table + needs.steps, words(start)
    bases[NOWHERE], bases[TABLE], bases[SEND] = 0, table, 0
    bases[BASES], bases[REQUESTS] = start, start + base_bytes
    bases[SCRATCH] = (start + head_bytes + CACHE_LINE - 1) & -CACHE_LINE
    if not is_small:
        operation.scratch = _lease(needs.scratch_bytes)
        if not operation.scratch:
            return False
        bases[SCRATCH] = py.array_data(operation.scratch)
    for index in range(inputs):
        bases[FIRST_ARRAY + index] = py.data_of(operation.inputs, index)
    for index in range(py.size_of(operation.outputs)):
        bases[FIRST_ARRAY + inputs + index] = py.data_of(operation.outputs, index)
    return True
