"""Finding the plan of a call.

A call's arguments are read as the caller wrote them, into a key and a list of operands. The
operands are the shapes and strides of its arrays, the integers in its lists, and its floats. The
key is all the rest. A plan serves the calls with its key whose operands meet its formulas.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import float32, float64, int64, uint32

from mpicoll._model.lengths import Operator
from mpicoll._native import layout
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    c_ints,
    helper,
    indirect_call,
    pointer_to,
    record_at,
    reinterpret,
    stack_bytes,
    words,
)
from mpicoll._native.layout import LONGEST_OPERAND, WORD
from mpicoll._native.word_types import NULL, Address, Object, WritableStruct
from mpicoll._tuning import PLAN_BUCKETS


class _Key(WritableStruct):
    capacity: int  # of each list; what lies beyond it is only counted
    words: Address
    word_count: int
    operands: Address
    operand_count: int
    state: int


key_at, KEY_BYTES = record_at(_Key), layout.size_of(_Key)
_any_words = pointer_to(int64)  # a key knows some objects by their addresses
_line_at, _LINE_BYTES = record_at(layout.Line), layout.size_of(layout.Line)
_patch_at, _PATCH_BYTES = record_at(layout.Patch), layout.size_of(layout.Patch)
call_add: Callable[[Address, Address, Object, int, int], int] = indirect_call(4)
_ADD, _SUBTRACT, _MULTIPLY, _DIVIDE, _XOR, _LESS, _EQUAL, _NARROW, _REQUIRE = map(int, Operator)
_float_of, _bits_of = reinterpret(int64, float64), reinterpret(float32, uint32)
_DEEPEST = 8  # a list may contain itself
_MOST_WORDS = 1 << 22  # a few rows that each repeat the next may stand for billions of entries

# A key's state
WHOLE, UNREADABLE, FAILED = 0, 1, 2
# What becomes of integers
IN_KEY, OPERANDS_IN_LISTS, _OPERANDS = 0, 1, 2


@helper
def add_word(address: Address, word: int | Object) -> None:
    key = key_at(address)
    if key.word_count < key.capacity:
        _any_words(key.words)[key.word_count] = word
    key.word_count += 1


@helper
def add_operand(address: Address, number: int) -> None:
    key = key_at(address)
    if key.operand_count < key.capacity:
        words(key.operands)[key.operand_count] = number
    key.operand_count += 1


def add_value(address: Address, value: Object, integers: int, depth: int) -> int:
    """`_calls.keys` says how each type is read."""
    key, kind, overflow = key_at(address), py.type_of(value), stack_bytes(WORD)
    runtime = py.runtime()
    if key.state != WHOLE:
        return 0
    if kind == py.int_type():
        number = py.int_value(value, overflow)
        key.state = UNREADABLE if c_ints(overflow)[0] else WHOLE
        add_word(address, kind)
        if integers == _OPERANDS:
            add_operand(address, number)
        else:
            add_word(address, number)
        return 0
    add_word(address, kind)
    if kind == py.str_type():
        add_word(address, py.hash_of(value))
        return 0
    if kind == py.float_type():
        bits = py.float_bits(value)
        if integers == OPERANDS_IN_LISTS:  # a fill, which may follow the time
            add_operand(address, bits >> 32)
            add_operand(address, bits & 0xFFFFFFFF)
        else:
            add_word(address, bits)
        return 0
    if kind == runtime.handle_type:
        add_word(address, words(value + runtime.handle_offset)[0])
        return 0
    function = py.retained(py.dict_item(runtime.key_functions, kind))
    if not function:  # only this slower look-up asks for a type that is new
        function = py.item_of(runtime.key_functions, kind)
    if not function:
        key.state = FAILED
    elif function == py.true():
        add_word(address, value)
    elif py.type_of(function) == py.int_type():
        runtime.handle_offset = py.int_value(function, overflow)
        add_word(address, words(value + runtime.handle_offset)[0])
        runtime.handle_type = kind
    elif function == py.false() or depth > _DEEPEST or key.word_count > _MOST_WORDS:
        key.state = UNREADABLE
    elif function == py.none():
        add_word(address, py.size_of(value))
        index = 0
        while index < py.size_of(value) and key.state == WHOLE:
            item = py.sequence_item(value, index)
            if item:
                call_add(runtime.add_to_key, address, item, integers and _OPERANDS, depth + 1)
            else:
                key.state = FAILED
            py.release(item)
            index += 1
    else:
        stand_in = py.call_with(function, 1, value, NULL)
        if stand_in:
            call_add(runtime.add_to_key, address, stand_in, integers, depth + 1)
        else:
            key.state = FAILED
        py.release(stand_in)
    py.release(function)
    return 0


@helper
def serves(plan_handle: Object, operands: Address, count: int) -> bool:
    """Work out the plan's values for these operands, unless they fail a requirement."""
    plan = py.plan_at(plan_handle)
    values = words(plan.values)
    if plan.is_fixed:
        difference = 0
        for index in range(count):
            difference |= values[index] ^ words(operands)[index]
        return not difference
    for index in range(count):
        values[index] = words(operands)[index]
        if plan.patch_count and abs(values[index]) > LONGEST_OPERAND:
            return False
    for index in range(plan.line_count):
        line = _line_at(plan.lines + index * _LINE_BYTES)
        kind, left, right = line.operator, values[line.left], values[line.right]
        if kind == _REQUIRE:
            if left != right:
                return False
        elif kind == _MULTIPLY:
            values[line.result] = left * right
        elif kind == _ADD:
            values[line.result] = left + right
        elif kind == _SUBTRACT:
            values[line.result] = left - right
        elif kind == _DIVIDE:
            values[line.result] = left // right
        elif kind == _NARROW:
            values[line.result] = _bits_of(float32(_float_of(left)))
        elif kind == _XOR:
            values[line.result] = left ^ right
        else:
            values[line.result] = left < right if kind == _LESS else left == right
    return True


@helper
def seal(address: Address) -> None:
    """Make the key's first word the number of its bucket."""
    key, mixed = key_at(address), 0
    for index in range(1, key.word_count):
        mixed = (mixed ^ words(key.words)[index]) * 0x2545F4914F6CDD1D
    words(key.words)[0] = (mixed >> 40) & (PLAN_BUCKETS - 1)


@helper
def find_plan(address: Address) -> Object:
    """A borrowed reference, or NULL. The plan's values are this call's until Python code runs."""
    key = key_at(address)
    bucket = py.list_item(py.runtime().plans, words(key.words)[0])
    for position in range(py.size_of(bucket)):
        plan = py.items_of(bucket)[position]
        theirs = py.plan_at(plan).key
        if py.size_of(theirs) != key.word_count * WORD:
            continue
        difference = 0
        for index in range(key.word_count):
            difference |= words(py.content_of(theirs))[index] ^ words(key.words)[index]
        if not difference and serves(plan, key.operands, key.operand_count):
            return plan
    return NULL


@helper
def table_for(plan_handle: Object) -> Object:
    """A new reference to the plan's table, with the lengths for which it was last found."""
    plan = py.plan_at(plan_handle)
    if not plan.patch_count:
        return py.retained(plan.table)
    table = py.new_bytes(py.content_of(plan.table), py.size_of(plan.table))
    if table:
        patches = plan.patches
        for index in range(plan.patch_count):
            patch = _patch_at(patches + index * _PATCH_BYTES)
            words(py.content_of(table))[patch.word] = words(plan.values)[patch.value]
    return table
