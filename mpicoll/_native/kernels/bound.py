"""The methods of a BoundCall. Those for compiled code take the GIL, and the others have it."""

from __future__ import annotations

from numba import types

from mpicoll._native import records
from mpicoll._native.kernels import launching, operations, results
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    c_function,
    copy_bytes,
    helper,
    indirect_call,
    record_at,
    stack_bytes,
    words,
)
from mpicoll._native.layout import START, WAIT, WORD

_bound_at = record_at(records.BoundRecord)
_item_by_text = c_function("PyMapping_GetItemString", types.int64, types.int64, types.int64)
_call_use = indirect_call(3)
_NOT_STARTED = -1


@helper
def _copy_of(template_address: int) -> int:
    """An operation with the template's buffers, which only one at a time may use."""
    address, template = launching.new_operation(), py.operation_at(template_address)
    if not address:
        return 0
    operation = py.operation_at(address)
    operation.plan, operation.tag = py.retained(template.plan), py.retained(template.tag)
    operation.table, operation.memory = py.retained(template.table), py.retained(template.memory)
    operation.inputs = py.retained(template.inputs)
    operation.outputs = py.retained(template.outputs)
    operation.operands = py.retained(template.operands)
    operation.scratch = py.retained(template.scratch)
    operation.bases, operation.step = template.bases, template.step
    operation.sequence = _NOT_STARTED
    frame = py.current_frame()
    if not frame:  # a thread of a parallel loop
        operation.code, operation.instruction = py.retained(template.code), template.instruction
    elif not launching.note_caller(address, py.retained(frame)):
        py.release(address)
        return 0
    return address


@helper
def _start(address: int) -> bool:
    bound = _bound_at(address)
    if bound._pending:
        return py.call_with(py.runtime().refuse_bound_call, 1, address, 0) != 0
    bound._has_result = 0
    if not bound._template:
        bound._pending = py.call(bound._restart, 0, 0, 0)
        return bound._pending != 0
    operation = bound._pending = _copy_of(bound._template)
    outcome = results.start(operation) if operation else 0
    py.release(outcome)
    if operation and py.operation_at(operation).sequence == _NOT_STARTED:
        bound._pending = 0
        py.release(operation)
    return outcome != 0


@helper
def _wait(address: int, timeout: int) -> bool:
    bound, passed = _bound_at(address), stack_bytes(2 * WORD)
    if not bound._pending:
        return bound._has_result or py.call_with(py.runtime().refuse_bound_call, 1, address, 0) != 0
    pending = py.retained(bound._pending)
    if bound._template:
        outcome = operations.finish(pending, timeout)
    else:
        words(passed)[0], words(passed)[1] = pending, timeout
        outcome = py.call_method(py.runtime().wait_name, passed, 2, 0)
    is_over = outcome or (bound._template and py.operation_at(pending).is_over)
    if is_over and bound._pending == pending:
        bound._pending, bound._has_result = 0, outcome != 0
        py.release(pending)
    py.release(pending)
    py.release(outcome)
    return outcome != 0


def use(address: int, actions: int, timeout: int) -> int:
    """Start it, wait for it, or both. Gives 0 if an exception has been set."""
    if actions & START and not _start(address):
        return 0
    return not actions & WAIT or _wait(address, timeout)


@helper
def _use(address: int, actions: int, timeout: int) -> int:
    return _call_use(py.runtime().use_bound_call, address, actions, timeout)


@helper
def _method(address: int, actions: int, count: int) -> int:
    if count:
        return py.call_with(py.runtime().refuse_bound_call, 2, address, py.true())
    if not _use(address, actions, py.none()):
        return 0
    return py.retained(_bound_at(address)._result if actions & WAIT else py.none())


def start(address: int, arguments: int, count: int) -> int:
    return _method(address, START, count)


def call(address: int, arguments: int, count: int) -> int:
    return _method(address, START | WAIT, count)


def wait(address: int, arguments: int, count: int) -> int:
    """It takes a timeout, or None."""
    return (
        py.retained(_bound_at(address)._result) if _use(address, WAIT, words(arguments)[0]) else 0
    )


def use_from_compiled(address: int, actions: int) -> int:
    state = py.ensure_gil()
    is_sound = _use(address, actions, py.none())
    py.restore_gil(state)
    return is_sound


def reduce_number(calls: int, text: int, number: int) -> int:
    """Replace a number with its reduction. `calls[text]` is a BoundCall in place on a 0-d array."""
    state = py.ensure_gil()
    bound, is_sound = _item_by_text(calls, text), 0
    if bound:
        cell = _bound_at(bound)._result
        # What a timeout or Ctrl-C left pending comes first, since it uses the cell.
        if not _bound_at(bound)._pending or _use(bound, WAIT, py.none()):
            copy_bytes(py.array_data(cell), number, py.item_bytes(cell))
            is_sound = _use(bound, START | WAIT, py.none())
            copy_bytes(number, py.array_data(cell), py.item_bytes(cell))
    py.release(bound)
    py.restore_gil(state)
    return is_sound
