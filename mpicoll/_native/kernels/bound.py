"""The methods of a BoundCall. Those for compiled code take the GIL, and the others have it."""

from __future__ import annotations

from numba import types

from mpicoll._native import records
from mpicoll._native.kernels import buffers, launching, operations, results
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
    if not frame:  # a thread that no Python code has called
        operation.code, operation.instruction = py.retained(template.code), template.instruction
    elif not launching.note_caller(address, py.retained(frame)):
        py.release(address)
        return 0
    return address


@helper
def _refuse(address: int) -> bool:
    """It raises, and so gives False."""
    return py.call_with(py.runtime().refuse_bound_call, 1, address, 0) != 0


@helper
def _have_arrays_changed(address: int) -> bool:
    """`ndarray.resize` frees the memory whose address the template holds."""
    arrays, place = _bound_at(address)._arrays, py.content_of(_bound_at(address)._layouts)
    for index in range(py.size_of(arrays)):
        array, known = py.items_of(arrays)[index], words(place)
        if py.array_data(array) != known[0] or py.array_dtype(array) != known[1]:
            return True
        if py.array_ndim(array) != known[2]:
            return True
        place += 3 * WORD
        for axis in range(known[2]):
            length, stride = words(place)[0], words(place)[1]
            if py.array_shape(array)[axis] != length or py.array_strides(array)[axis] != stride:
                return True
            place += 2 * WORD
    return False


@helper
def _set_result(address: int, result: int) -> None:
    """It takes over the reference."""
    bound = _bound_at(address)
    earlier, bound._result = bound._result, result
    py.release(earlier)


@helper
def _renew_outputs(address: int) -> bool:
    """Give the template outputs that the caller does not hold, and make them the result.

    Two sets take turns in `total = call()`, which holds one result while the next is made.
    """
    bound = _bound_at(address)
    template, latest = py.operation_at(bound._template), py.operation_at(bound._template).outputs
    if not buffers.may_reuse(bound._template, latest):
        earlier = template.outputs = bound._earlier_outputs
        bound._earlier_outputs = latest
        if not buffers.may_reuse(bound._template, earlier):
            template.outputs = 0
            py.release(earlier)
            if not buffers.make_outputs(bound._template):
                unfinished, template.outputs = template.outputs, 0
                py.release(unfinished)
                return False
    buffers.set_output_bases(bound._template)
    if bound._container:
        bound._result = py.call_with(bound._container, 1, template.outputs, 0)
    else:
        bound._result = py.retained(py.items_of(template.outputs)[0])
    return bound._result != 0


@helper
def _launch(address: int) -> bool:
    bound = _bound_at(address)
    if _have_arrays_changed(address):
        return py.call_with(py.runtime().refuse_changed_arrays, 1, address, 0) != 0
    if bound._makes_results:
        _set_result(address, 0)
    if not bound._template:
        bound._pending = py.call(bound._restart, 0, 0, 0)
        return bound._pending != 0
    if bound._makes_results and not _renew_outputs(address):
        return False
    operation = bound._pending = _copy_of(bound._template)
    outcome = results.start(operation) if operation else 0
    py.release(outcome)
    if operation and py.operation_at(operation).sequence == _NOT_STARTED:
        bound._pending = 0
        py.release(operation)
    return outcome != 0


@helper
def _start(address: int) -> bool:
    bound = _bound_at(address)
    if bound._pending or bound._is_starting:
        return _refuse(address)
    bound._has_result, bound._is_starting = 0, 1
    is_sound = _launch(address)
    bound._is_starting = 0
    return is_sound


@helper
def _wait(address: int, timeout: int) -> bool:
    bound, passed = _bound_at(address), stack_bytes(2 * WORD)
    if bound._is_starting or not bound._pending:
        return bound._has_result or _refuse(address)
    pending = py.retained(bound._pending)
    if bound._template:
        outcome = operations.finish(pending, timeout)
    else:
        words(passed)[0], words(passed)[1] = pending, timeout
        outcome = py.call_method(py.runtime().wait_name, passed, 2, 0)
    is_over = outcome or (bound._template and py.operation_at(pending).is_over)
    if is_over and bound._pending == pending:
        if bound._makes_results and not bound._template:
            _set_result(address, py.retained(outcome))
        bound._pending, bound._has_result = 0, outcome != 0
        py.release(pending)
    py.release(pending)
    py.release(outcome)
    # Another thread may have seen the same end, and have started the call again since.
    return outcome != 0 and (bound._has_result or _refuse(address))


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


@helper
def _see_error_delivered() -> None:
    """A thread that no Python code has called, such as one of Numba's own, would drop it."""
    error = stack_bytes(3 * WORD)  # its type, itself and its traceback
    py.fetch_error(error, error + WORD, error + 2 * WORD)
    if not py.current_frame():
        py.normalize_error(error, error + WORD, error + 2 * WORD)
        py.release(py.call_with(py.runtime().end_job_for_thread, 1, words(error)[1], 0))
    py.restore_error(words(error)[0], words(error)[1], words(error)[2])


def use_from_compiled(address: int, actions: int) -> int:
    """Gives 0 if it has raised. After a wait it gives the result, for a caller with the GIL."""
    state = py.ensure_gil()
    outcome = _use(address, actions, py.none())
    if not outcome:
        _see_error_delivered()
    elif actions & WAIT:
        outcome = _bound_at(address)._result
    py.restore_gil(state)
    return outcome


@helper
def _reduce_in_cell(address: int, number: int) -> bool:
    bound = _bound_at(address)
    if bound._holds_number:
        return _refuse(address)
    cell, is_sound, bound._holds_number = bound._result, False, 1
    # What a timeout or Ctrl-C left pending comes first, since it uses the cell.
    if not bound._pending or _use(address, WAIT, py.none()):
        copy_bytes(py.array_data(cell), number, py.item_bytes(cell))
        is_sound = _use(address, START | WAIT, py.none()) != 0
        copy_bytes(number, py.array_data(cell), py.item_bytes(cell))
    bound._holds_number = 0
    return is_sound


def reduce_number(calls: int, text: int, number: int) -> int:
    """Replace a number with its reduction. `calls[text]` is a BoundCall in place on a 0-d array."""
    state = py.ensure_gil()
    bound = _item_by_text(calls, text)
    is_sound = bound != 0 and _reduce_in_cell(bound, number)
    if not is_sound:
        _see_error_delivered()
    py.release(bound)
    py.restore_gil(state)
    return is_sound
