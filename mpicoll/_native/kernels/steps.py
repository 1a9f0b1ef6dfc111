"""The engine: the one function that advances an operation, for any thread. It needs no GIL."""

from __future__ import annotations

from collections.abc import Callable

from numba import types

from mpicoll._native import layout, records
from mpicoll._native.cache import ASSERTS
from mpicoll._native.kernels import assertions, folding, window
from mpicoll._native.kernels.copying import copy
from mpicoll._native.kernels.intrinsics import (
    addresses,
    c_ints,
    compare_and_swap,
    helper,
    indirect_call,
    now,
    pause,
    record_at,
    require,
    sched_yield,
    stack_bytes,
    store_release,
    words,
)
from mpicoll._native.kernels.objects import operation_at
from mpicoll._native.layout import (
    AWAIT,
    BRIEFLY,
    CALL,
    CALL_NUMBER,
    CLAIM,
    COLLECT,
    COPY,
    DESCRIBE,
    DONE,
    END,
    FINALLY,
    FOLD,
    MOST_ARGUMENTS,
    OPEN,
    PATIENTLY,
    PAUSE,
    PENDING,
    PUBLISH,
    REQUESTS,
    RUN,
    STARTING,
    STATUS_BYTES,
    TAGGED_CALLS,
    TEST_MPI,
    WORD,
)
from mpicoll._native.word_types import Address, Object
from mpicoll._tuning import POLLS_PER_YIELD, YIELDS_PER_WAIT

_copy_at, _test_at = record_at(layout.Copy), record_at(layout.TestMpi)
_run_at, _RUN_BYTES = record_at(layout.Run), layout.size_of(layout.Run)
_call_at, _CALL_BYTES = record_at(layout.Call), layout.size_of(layout.Call)
_argument_at, _ARGUMENT_BYTES = record_at(layout.Argument), layout.size_of(layout.Argument)
_step_at, _STEP_BYTES = record_at(layout.Step), layout.size_of(layout.Step)
_LOCK = layout.offset_of(records.OperationRecord, "lock")
_call_any: Callable[..., int] = indirect_call(MOST_ARGUMENTS, types.int32)
_call_mpi_test: Callable[[Address, Address, Address, Address], int] = indirect_call(3, types.int32)
_call_kernel: Callable[[Address, Object, Address], int] = indirect_call(2)


@helper
def _call(handle: Object, fields: Address, count: int) -> int:
    bases, number = addresses(operation_at(handle).bases), operation_at(handle).sequence
    a = words(stack_bytes(MOST_ARGUMENTS * WORD))
    for index in range(count):
        argument = _argument_at(fields + _CALL_BYTES + index * _ARGUMENT_BYTES)
        base, offset = argument.base, argument.offset
        a[index] = (number % TAGGED_CALLS if base == CALL_NUMBER else bases[base]) + offset
    function = _call_at(fields).function
    error = _call_any(function, a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9])
    return -abs(error) if error else DONE


@helper
def _test(handle: Object, mpi_test: Address, first: int, requests: int) -> int:
    operation, flag, status = operation_at(handle), stack_bytes(WORD), stack_bytes(STATUS_BYTES)
    while operation.progress < requests:
        request = addresses(operation.bases)[REQUESTS] + (first + operation.progress) * WORD
        error = _call_mpi_test(mpi_test, request, flag, status)
        if error:
            return -abs(error)
        if not c_ints(flag)[0]:
            return PENDING
        operation.progress += 1
    operation.progress = 0
    return DONE


@helper
def _run(handle: Object) -> int:
    """Take steps until one has to wait, fails, or is the last."""
    operation = operation_at(handle)
    while True:
        if ASSERTS:
            assertions.may_take_step(handle)
        step, fields, status = _step_at(operation.step), operation.step + _STEP_BYTES, DONE
        if step.kind == COPY:
            operation.step += copy(fields, step.nbytes, operation.bases, operation.payload_stores)
            continue
        if step.kind == END:
            return DONE
        if step.kind == PAUSE:
            operation.step += step.nbytes
            if _step_at(operation.step).kind == AWAIT:
                window.look_ahead(handle, operation.step + _STEP_BYTES)
            return PENDING
        if step.kind == DESCRIBE:
            window.describe(handle, fields, step.nbytes - _STEP_BYTES)
        elif step.kind == PUBLISH:
            window.publish(handle, fields)
        elif step.kind == AWAIT:
            status = window.await_peers(handle, fields)
        elif step.kind == OPEN:
            status = window.open_message(handle, fields)
        elif step.kind == FOLD:
            folding.fold(handle, fields)
        elif step.kind == CLAIM:
            folding.claim(handle, fields)
        elif step.kind == COLLECT:
            status = folding.collect(handle, fields)
        elif step.kind == CALL:
            status = _call(handle, fields, (step.nbytes - _STEP_BYTES) // _ARGUMENT_BYTES)
        elif step.kind in (RUN, FINALLY):
            status = _call_kernel(_run_at(fields).kernel, handle, fields + _RUN_BYTES)
        else:
            if ASSERTS:
                require(step.kind == TEST_MPI, "a kind of step has no branch")
            test = _test_at(fields)
            status = _test(handle, test.mpi_test, test.first, test.requests)
        if status != DONE:
            return status
        operation.step += step.nbytes


@helper
def _take_final_steps(handle: Object) -> None:
    """Those of an operation that has failed."""
    step = operation_at(handle).step
    while _step_at(step).kind != END:
        if _step_at(step).kind == FINALLY:
            fields = step + _STEP_BYTES
            _call_kernel(_run_at(fields).kernel, handle, fields + _RUN_BYTES)
        step += _step_at(step).nbytes


def advance(handle: Object, patience: int) -> int:
    """Returns the operation's status. Several threads may call this at once."""
    operation = operation_at(handle)
    attempts = POLLS_PER_YIELD * YIELDS_PER_WAIT if patience == PATIENTLY else 1
    attempts = POLLS_PER_YIELD if patience == BRIEFLY else attempts
    if operation.job and patience == PATIENTLY:  # which keeps the progress thread away
        operation.polled_at = now()
    has_lock = patience == STARTING
    for attempt in range(1, attempts + 1):
        has_lock = has_lock or compare_and_swap(handle + _LOCK, 0, 1)
        will_yield = not attempt % POLLS_PER_YIELD
        if has_lock:
            status = operation.status
            if status == PENDING:
                status = operation.status = _run(handle)
                if status != PENDING:
                    if status != DONE:
                        _take_final_steps(handle)
                    window.finish(handle)
            is_last = status != PENDING or attempt == attempts
            if is_last or will_yield:
                has_lock = False
                store_release(handle + _LOCK, 0)
            if is_last:
                return status
        if will_yield:
            sched_yield()
        else:
            pause()
    return PENDING
