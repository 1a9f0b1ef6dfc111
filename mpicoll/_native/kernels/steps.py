"""The engine: the one function that advances an operation, for any thread. It needs no GIL."""

from __future__ import annotations

from numba import types

from mpicoll._native import layout, records
from mpicoll._native.kernels import folding, window
from mpicoll._native.kernels.copying import copy, fetch
from mpicoll._native.kernels.intrinsics import (
    c_ints,
    compare_and_swap,
    helper,
    indirect_call,
    now,
    pause,
    record_at,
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
    RECEIVE,
    REQUESTS,
    RUN,
    STARTING,
    STATUS_BYTES,
    TAGGED_CALLS,
    UNREADABLE,
    WORD,
)
from mpicoll._tuning import POLLS_PER_YIELD, YIELDS_PER_WAIT

_step_at, _STEP_BYTES = record_at(layout.Step), layout.size_of(layout.Step)
_LOCK = layout.offset_of(records.OperationRecord, "lock")
_call_any, _call_mpi_test = (
    indirect_call(MOST_ARGUMENTS, types.int32),
    indirect_call(3, types.int32),
)
_call_kernel = indirect_call(2)


@helper
def _call(address: int, fields: int, count: int) -> int:
    bases, number = words(operation_at(address).bases), operation_at(address).sequence
    given, a = words(fields), words(stack_bytes(MOST_ARGUMENTS * WORD))
    for index in range(count):
        base, offset = given[2 * index + 1], given[2 * index + 2]
        a[index] = (number % TAGGED_CALLS if base == CALL_NUMBER else bases[base]) + offset
    error = _call_any(given[0], a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9])
    return -abs(error) if error else DONE


@helper
def _test(address: int, mpi_test: int, first: int, requests: int) -> int:
    operation, flag, status = operation_at(address), stack_bytes(WORD), stack_bytes(STATUS_BYTES)
    while operation.progress < requests:
        request = words(operation.bases)[REQUESTS] + (first + operation.progress) * WORD
        error = _call_mpi_test(mpi_test, request, flag, status)
        if error:
            return -abs(error)
        if not c_ints(flag)[0]:
            return PENDING
        operation.progress += 1
    operation.progress = 0
    return DONE


@helper
def _run(address: int) -> int:
    """Take steps until one has to wait, fails, or is the last."""
    operation = operation_at(address)
    while True:
        step, fields, status = _step_at(operation.step), operation.step + _STEP_BYTES, DONE
        if step.kind == COPY and operation.lender and words(fields)[0] == RECEIVE:
            if not fetch(fields, operation.bases, operation.lender):
                return UNREADABLE
            operation.step += step.nbytes
            continue
        if step.kind == COPY:
            operation.step += copy(fields, step.nbytes, operation.bases, operation.payload_stores)
            continue
        if step.kind == END:
            return DONE
        if step.kind == PAUSE:
            operation.step += step.nbytes
            if _step_at(operation.step).kind == AWAIT:
                window.look_ahead(address, operation.step + _STEP_BYTES)
            return PENDING
        if step.kind == DESCRIBE:
            window.describe(address, fields, step.nbytes - _STEP_BYTES)
        elif step.kind == PUBLISH:
            window.publish(address, fields)
        elif step.kind == AWAIT:
            status = window.await_peers(address, fields)
        elif step.kind == OPEN:
            status = window.open_message(address, fields)
        elif step.kind == FOLD:
            folding.fold(address, fields)
        elif step.kind == CLAIM:
            folding.claim(address, fields)
        elif step.kind == COLLECT:
            status = folding.collect(address, fields)
        elif step.kind == CALL:
            status = _call(address, fields, (step.nbytes - _STEP_BYTES) // (2 * WORD))
        elif step.kind in (RUN, FINALLY):
            status = _call_kernel(words(fields)[0], address, fields + WORD)
        else:
            status = _test(address, words(fields)[0], words(fields)[1], words(fields)[2])
        if status != DONE:
            return status
        operation.step += step.nbytes


@helper
def _take_final_steps(address: int) -> None:
    """Those of an operation that has failed."""
    step = operation_at(address).step
    while _step_at(step).kind != END:
        if _step_at(step).kind == FINALLY:
            _call_kernel(words(step + _STEP_BYTES)[0], address, step + _STEP_BYTES + WORD)
        step += _step_at(step).nbytes


def advance(address: int, patience: int) -> int:
    """Returns the operation's status. Several threads may call this at once."""
    operation = operation_at(address)
    attempts = POLLS_PER_YIELD * YIELDS_PER_WAIT if patience == PATIENTLY else 1
    attempts = POLLS_PER_YIELD if patience == BRIEFLY else attempts
    if operation.job and patience == PATIENTLY:  # which keeps the progress thread away
        operation.polled_at = now()
    for attempt in range(1, attempts + 1):
        if patience == STARTING or compare_and_swap(address + _LOCK, 0, 1):
            status = operation.status
            if status == PENDING:
                status = operation.status = _run(address)
                if status != PENDING:
                    if status != DONE:
                        _take_final_steps(address)
                    window.finish(address)
            store_release(address + _LOCK, 0)
            if status != PENDING or attempt == attempts:
                return status
        if attempt % POLLS_PER_YIELD:
            pause()
        else:
            sched_yield()
    return PENDING
