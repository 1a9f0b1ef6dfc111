"""Reusing the tuples and the memory of an operation, which are a tenth of a small call's work."""

from __future__ import annotations

from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import helper
from mpicoll._native.word_types import NO_ADDRESS, NULL, Object
from mpicoll._tuning import KEPT_MEMORY_BYTES

_MOST_TUPLES = 8  # for the inputs and the outputs of a few calls that are pending together


@helper
def new_tuple(length: int) -> Object:
    """Its items are unset. The spare tuples have one item, which is the next of them."""
    runtime = py.runtime()
    if length != 1 or not runtime.spare_tuple_count:
        return py.new_tuple(length)
    spare = runtime.spare_tuples
    runtime.spare_tuple_count -= 1
    runtime.spare_tuples, py.items_of(spare)[0] = py.items_of(spare)[0], NULL
    return spare


@helper
def release_tuple(arrays: Object) -> None:
    runtime = py.runtime()
    is_own = arrays != NULL and py.type_of(arrays) == py.tuple_type() and py.is_unshared(arrays)
    item = py.items_of(arrays)[0] if is_own and py.size_of(arrays) == 1 else NULL
    # A tuple of an array has no hash that it could remember, and can be in no cycle.
    if item and py.type_of(item) == runtime.array_type and runtime.spare_tuple_count < _MOST_TUPLES:
        runtime.spare_tuple_count += 1
        py.items_of(arrays)[0], runtime.spare_tuples = runtime.spare_tuples, arrays
        py.release(item)
    else:
        py.release(arrays)


@helper
def new_memory(nbytes: int) -> Object:
    """A `bytes` of at least that size."""
    runtime = py.runtime()
    spare = runtime.spare_memory
    if not spare or py.size_of(spare) < nbytes:
        return py.new_bytes(NO_ADDRESS, nbytes)
    runtime.spare_memory = NULL
    return spare


@helper
def release_memory(memory: Object) -> None:
    runtime = py.runtime()
    if memory and py.size_of(memory) <= KEPT_MEMORY_BYTES and py.is_unshared(memory):
        memory, runtime.spare_memory = runtime.spare_memory, memory
    py.release(memory)
