"""Reading the arrays of a call into its key. It runs with the GIL."""

from __future__ import annotations

from collections.abc import Callable

from mpicoll._model.arithmetic import SMALL_INTEGER_BITS
from mpicoll._native.kernels import buffers, keys, sorting, spares
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    c_ints,
    helper,
    indirect_call,
    objects,
    stack_bytes,
    words,
)
from mpicoll._native.layout import WORD
from mpicoll._native.word_types import NO_ADDRESS, NULL, Address, Object

_call_from_any: Callable[[Address, Object, Object, int, int, int, Object], Object] = indirect_call(
    6
)
#: Inputs beyond so many are taken to overlap, since their bounds would not fit on the stack.
_MOST_ARRAYS = 1 << 14


@helper
def _as_numpy(subject: Object, value: Object, op: Object) -> Object:
    arguments = stack_bytes(3 * WORD)
    objects(arguments)[0], objects(arguments)[1], objects(arguments)[2] = subject, value, op
    return py.call(py.upcalls().as_numpy, arguments, 3, NULL)


@helper
def _of_integer(subject: Object, value: Object, op: Object) -> Object:
    """Python must look at one that is beyond int64, or that a factor might take there."""
    runtime, overflow = py.runtime(), stack_bytes(WORD)
    number = py.int_value(value, overflow)
    if c_ints(overflow)[0] or py.type_of(op) == runtime.premultiplier_type:
        return _as_numpy(subject, value, op)
    array = buffers.new_array(runtime.int64_dtype, 0, NO_ADDRESS, WORD)
    if array:
        words(py.array_data(array))[0] = number
    return array


@helper
def as_inputs(subject: Object, given: Object, op: Object) -> Object:
    """A new tuple of ndarrays, or None if the call needs the slow path.

    `op` is the first of the collective's own arguments, or None if it has none.
    """
    runtime = py.runtime()
    is_list = py.type_of(given) == runtime.list_of_inputs_type
    arrays = spares.new_tuple(py.size_of(given) if is_list else 1)
    for index in range(py.size_of(arrays) if arrays else 0):
        value = py.items_of(given)[index] if is_list else given
        kind = py.type_of(value)
        if kind == runtime.array_type:
            array = py.retained(value)
        elif kind in (py.float_type(), runtime.float64_type) and py.is_unshared(runtime.number):
            array = py.retained(runtime.number)
            words(py.array_data(array))[0] = py.float_bits(value)
        elif kind == py.int_type():
            array = _of_integer(subject, value, op)
        elif kind == py.float_type() or py.is_subtype(kind, runtime.scalar_type):
            array = _call_from_any(runtime.array_from_any, value, NULL, 0, 0, 0, NULL)
        else:
            array = _as_numpy(subject, value, op)
        if not array or array == py.none():
            py.release(arrays)
            return array
        py.items_of(arrays)[index] = array
    return arrays


@helper
def as_outs(given: Object, may_be_list: bool) -> Object:
    """A new tuple of writable ndarrays, or None if `given` needs a closer look."""
    runtime, kind = py.runtime(), py.type_of(given)
    if may_be_list and kind in (py.list_type(), py.tuple_type()):
        outs = py.as_tuple(given)
    else:
        outs = spares.new_tuple(1)
        if outs:
            py.items_of(outs)[0] = py.retained(given)
    is_plain = True
    for index in range(py.size_of(outs) if outs else 0):
        out = py.items_of(outs)[index]
        is_plain &= py.type_of(out) == runtime.array_type and py.is_writable(out)
        for earlier in range(index if is_plain else 0):
            is_plain &= py.items_of(outs)[earlier] != out
    if outs and not (is_plain and py.size_of(outs)):
        py.release(outs)
        return py.retained(py.none())
    return outs


@helper
def add_integers(address: Address, given: Object) -> None:
    """Which inputs are Python's ints, and their bits, on which their plan's guard depends."""
    is_list = py.type_of(given) == py.runtime().list_of_inputs_type
    overflow = stack_bytes(WORD)
    for index in range(py.size_of(given) if is_list else 1):
        value = py.items_of(given)[index] if is_list else given
        if py.type_of(value) == py.int_type():
            number, bits = py.int_value(value, overflow), SMALL_INTEGER_BITS
            while (~number if number < 0 else number) >> bits:
                bits += 1
            keys.add_word(address, -(index * 64 + bits))  # the word that follows is never negative


@helper
def add_arrays(address: Address, arrays: Object) -> None:
    runtime = py.runtime()
    keys.add_word(address, py.size_of(arrays))
    for position in range(py.size_of(arrays)):
        array = py.items_of(arrays)[position]
        dtype = py.array_dtype(array)
        if dtype != runtime.last_dtype:
            dtype = py.set_default(runtime.dtypes, dtype, dtype)
            if not dtype:
                keys.key_at(address).state = keys.FAILED
                return
            runtime.last_dtype = dtype
        keys.add_word(address, dtype)
        keys.add_word(address, py.array_ndim(array))
        for axis in range(py.array_ndim(array)):
            keys.add_operand(address, py.array_shape(array)[axis])
        for axis in range(py.array_ndim(array)):
            keys.add_operand(address, py.array_strides(array)[axis])


@helper
def _add_overlap(address: Address, inputs: Object, over: int, out: Object, others: bool) -> None:
    keys.add_operand(address, over)
    keys.add_operand(address, py.data_of(inputs, over) - py.array_data(out) if over >= 0 else 0)
    keys.add_operand(address, others)


@helper
def add_overlaps(address: Address, inputs: Object, outs: Object) -> None:
    """For each of `outs`, the last three fields of a `placement.Out`."""
    count = py.size_of(inputs)
    if count == 1 and py.size_of(outs) == 1:  # the usual call, which needs no sorting
        own_low, own_high = py.bounds_of(py.items_of(inputs)[0])
        low, high = py.bounds_of(py.items_of(outs)[0])
        is_over = own_low < high and low < own_high
        _add_overlap(address, inputs, 0 if is_over else -1, py.items_of(outs)[0], False)
        return
    known = min(count, _MOST_ARRAYS)
    lows, highs = stack_bytes(known * WORD), stack_bytes(known * WORD)
    for index in range(known):
        words(lows)[index], words(highs)[index] = py.bounds_of(py.items_of(inputs)[index])
    if known > 1:
        sorting.sort(lows, known)
        sorting.sort(highs, known)
    for position in range(py.size_of(outs)):
        out, own = py.items_of(outs)[position], position * count // py.size_of(outs)
        (low, high), is_over = py.bounds_of(out), False
        if own < known:
            own_low, own_high = py.bounds_of(py.items_of(inputs)[own])
            is_over = own_low < high and low < own_high
        # The inputs that begin before its end meet it, unless they also end before its start.
        ended = sorting.count_below(highs, known, low + 1)
        overlaps = count - known + max(sorting.count_below(lows, known, high) - ended, 0)
        _add_overlap(address, inputs, own if is_over else -1, out, overlaps > is_over)
