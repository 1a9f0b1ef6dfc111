"""The methods of a BoundCall. Those for compiled code take the GIL, and the others have it."""

from __future__ import annotations

from collections.abc import Callable

from numba import types

from mpicoll._native import records
from mpicoll._native.kernels import buffers, launching, operations, results
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    c_function,
    copy_bytes,
    fields_of,
    helper,
    indirect_call,
    objects,
    stack_bytes,
    words,
)
from mpicoll._native.layout import START, WAIT, WORD
from mpicoll._native.sharing import InKernel
from mpicoll._native.word_types import NO_ADDRESS, NULL, Address, Object

_bound_at: Callable[[Object], records.BoundRecord[InKernel]] = fields_of(records.BoundRecord)
_item_by_text: Callable[[Object, Address], Object] = c_function(
    "PyMapping_GetItemString", types.int64, types.int64, types.int64
)
_call_use: Callable[[Address, Object, int, Object], int] = indirect_call(3)
_NOT_STARTED = -1


@helper
def _copy_of(template_handle: Object) -> Object:
    """An operation with the template's buffers, which only one at a time may use."""
    handle, template = launching.new_operation(), py.operation_at(template_handle)
    if not handle:
        return NULL
    operation = py.operation_at(handle)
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
    elif not launching.note_caller(handle, py.retained(frame)):
        py.release(handle)
        return NULL
    return handle


@helper
def _refuse(handle: Object) -> bool:
    """It raises, and so gives False."""
    return py.call_with(py.upcalls().refuse_bound_call, 1, handle, NULL) != NULL


@helper
def _have_arrays_changed(handle: Object) -> bool:
    """`ndarray.resize` frees the memory whose address the template holds."""
    arrays, place = _bound_at(handle)._arrays, py.content_of(_bound_at(handle)._layouts)
    for index in range(py.size_of(arrays)):
        array, known = py.items_of(arrays)[index], words(place)
        if py.array_data(array) != known[0] or py.array_dtype(array) != objects(place)[1]:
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
def _set_result(handle: Object, result: Object) -> None:
    """It takes over the reference."""
    bound = _bound_at(handle)
    earlier, bound._result = bound._result, result
    py.release(earlier)


@helper
def _renew_outputs(handle: Object) -> bool:
    """Give the template outputs that the caller does not hold, and make them the result.

    Two sets take turns in `total = call()`, which holds one result while the next is made.
    """
    bound = _bound_at(handle)
    template, latest = py.operation_at(bound._template), py.operation_at(bound._template).outputs
    if not buffers.may_reuse(bound._template, latest):
        earlier = template.outputs = bound._earlier_outputs
        bound._earlier_outputs = latest
        if not buffers.may_reuse(bound._template, earlier):
            template.outputs = NULL
            py.release(earlier)
            if not buffers.make_outputs(bound._template):
                unfinished, template.outputs = template.outputs, NULL
                py.release(unfinished)
                return False
    buffers.set_output_bases(bound._template)
    if bound._container:
        bound._result = py.call_with(bound._container, 1, template.outputs, NULL)
    else:
        bound._result = py.retained(py.items_of(template.outputs)[0])
    return bound._result != NULL


@helper
def _launch(handle: Object) -> bool:
    bound = _bound_at(handle)
    if _have_arrays_changed(handle):
        return py.call_with(py.upcalls().refuse_changed_arrays, 1, handle, NULL) != NULL
    if bound._makes_results:
        _set_result(handle, NULL)
    if not bound._template:
        bound._pending = py.call(bound._restart, NO_ADDRESS, 0, NULL)
        return bound._pending != NULL
    if bound._makes_results and not _renew_outputs(handle):
        return False
    operation = bound._pending = _copy_of(bound._template)
    outcome = results.start(operation) if operation else NULL
    py.release(outcome)
    if operation and py.operation_at(operation).sequence == _NOT_STARTED:
        bound._pending = NULL
        py.release(operation)
    return outcome != NULL


@helper
def _start(handle: Object) -> bool:
    bound = _bound_at(handle)
    if bound._pending or bound._is_starting:
        return _refuse(handle)
    bound._has_result, bound._is_starting = 0, 1
    is_sound = _launch(handle)
    bound._is_starting = 0
    return is_sound


@helper
def _wait(handle: Object, timeout: Object) -> bool:
    bound, passed = _bound_at(handle), stack_bytes(2 * WORD)
    if bound._is_starting or not bound._pending:
        return bound._has_result != 0 or _refuse(handle)
    pending = py.retained(bound._pending)
    if bound._template:
        outcome = operations.finish(pending, timeout)
    else:
        objects(passed)[0], objects(passed)[1] = pending, timeout
        outcome = py.call_method(py.runtime().wait_name, passed, 2, NULL)
    is_over = outcome or (bound._template and py.operation_at(pending).is_over)
    if is_over and bound._pending == pending:
        if bound._makes_results and not bound._template:
            _set_result(handle, py.retained(outcome))
        bound._pending, bound._has_result = NULL, outcome != NULL
        py.release(pending)
    py.release(pending)
    py.release(outcome)
    # Another thread may have seen the same end, and have started the call again since.
    return outcome != NULL and (bound._has_result != 0 or _refuse(handle))


def use(handle: Object, actions: int, timeout: Object) -> int:
    """Start it, wait for it, or both. Gives 0 if an exception has been set."""
    if actions & START and not _start(handle):
        return 0
    return not actions & WAIT or _wait(handle, timeout)


@helper
def _use(handle: Object, actions: int, timeout: Object) -> int:
    return _call_use(py.runtime().use_bound_call, handle, actions, timeout)


@helper
def _method(handle: Object, actions: int, count: int) -> Object:
    if count:
        return py.call_with(py.upcalls().refuse_bound_call, 2, handle, py.true())
    if not _use(handle, actions, py.none()):
        return NULL
    return py.retained(_bound_at(handle)._result if actions & WAIT else py.none())


def start(handle: Object, arguments: Address, count: int) -> Object:
    return _method(handle, START, count)


def call(handle: Object, arguments: Address, count: int) -> Object:
    return _method(handle, START | WAIT, count)


def wait(handle: Object, arguments: Address, count: int) -> Object:
    """It takes a timeout, or None."""
    return (
        py.retained(_bound_at(handle)._result)
        if _use(handle, WAIT, objects(arguments)[0])
        else NULL
    )


@helper
def _see_error_delivered() -> None:
    """A thread that no Python code has called, such as one of Numba's own, would drop it."""
    error = stack_bytes(3 * WORD)  # its type, itself and its traceback
    py.fetch_error(error, error + WORD, error + 2 * WORD)
    if not py.current_frame():
        py.normalize_error(error, error + WORD, error + 2 * WORD)
        py.release(py.call_with(py.upcalls().end_job_for_thread, 1, objects(error)[1], NULL))
    py.restore_error(objects(error)[0], objects(error)[1], objects(error)[2])


def use_from_compiled(handle: Object, actions: int) -> int | Object:
    """Gives 0 if it has raised. After a wait it gives the result, for a caller with the GIL."""
    state = py.ensure_gil()
    outcome: int | Object = _use(handle, actions, py.none())
    if not outcome:
        _see_error_delivered()
    elif actions & WAIT:
        outcome = _bound_at(handle)._result
    py.restore_gil(state)
    return outcome


@helper
def _reduce_in_cell(handle: Object, number: Address) -> bool:
    bound = _bound_at(handle)
    if bound._holds_number:
        return _refuse(handle)
    cell, is_sound, bound._holds_number = bound._result, False, 1
    # What a timeout or Ctrl-C left pending comes first, since it uses the cell.
    if not bound._pending or _use(handle, WAIT, py.none()):
        copy_bytes(py.array_data(cell), number, py.item_bytes(cell))
        is_sound = _use(handle, START | WAIT, py.none()) != 0
        copy_bytes(number, py.array_data(cell), py.item_bytes(cell))
    bound._holds_number = 0
    return is_sound


def reduce_number(calls: Object, text: Address, number: Address) -> int:
    """Replace a number with its reduction. `calls[text]` is a BoundCall in place on a 0-d array."""
    state = py.ensure_gil()
    bound = _item_by_text(calls, text)
    is_sound = bound != NULL and _reduce_in_cell(bound, number)
    if not is_sound:
        _see_error_delivered()
    py.release(bound)
    py.restore_gil(state)
    return is_sound
