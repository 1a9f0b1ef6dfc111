"""The progress thread's loop and its board of jobs.

The thread never returns to Python, so it works even while the caller holds the GIL in a long
native call. A job is an operation.
"""

from __future__ import annotations

from numba import types

from mpicoll._native import layout
from mpicoll._native.kernels.intrinsics import (
    c_function,
    compare_and_swap,
    fetch_and_add,
    full_fence,
    helper,
    indirect_call,
    load_acquire,
    now,
    record_at,
    sched_yield,
    stack_bytes,
    store_release,
)
from mpicoll._native.kernels.objects import operation_at
from mpicoll._native.layout import JOB_CAPACITY, ONCE, PENDING, WORD
from mpicoll._tuning import GRACE_NANOSECONDS, IDLE_NAPS, MAX_NAP_MICROSECONDS, MIN_NAP_MICROSECONDS

_board_at, _BOARD_BYTES = record_at(layout.JobBoard), layout.size_of(layout.JobBoard)
_job_at, _JOB_BYTES = record_at(layout.Job), layout.size_of(layout.Job)
_STOP, _ASLEEP, _USED, _SERIAL = (
    layout.offset_of(layout.JobBoard, name) for name in ("stop", "asleep", "used", "serial")
)
_call_advance = indirect_call(2)
_usleep = c_function("usleep", types.int32, types.uint32)
_read = c_function("read", types.int64, types.int32, types.int64, types.int64)
_write = c_function("write", types.int64, types.int32, types.int64, types.int64)

# A job's phase. Only whoever moved it to _HELD may touch its fields.
_HELD, _QUEUED, _FINISHED = 1, 2, 3
_PHASES = 4
_NAP_PER_AGE = 64_000  # microseconds of nap for nanoseconds of age: a 64th of the time waited


@helper
def _job(board: int, index: int) -> int:
    return board + _BOARD_BYTES + index * _JOB_BYTES


def submit(board: int, operation: int) -> int:
    """Queue a job and return its ticket, or 0 if the board is full."""
    serial = fetch_and_add(board + _SERIAL, 1) + 1
    for index in range(JOB_CAPACITY):
        address, ticket = _job(board, index), serial * JOB_CAPACITY + index
        if load_acquire(address) or not compare_and_swap(address, 0, ticket * _PHASES + _HELD):
            continue
        job = _job_at(address)
        job.operation, job.moved_at = operation, now()
        operation_at(operation).polled_at = job.moved_at
        used = load_acquire(board + _USED)
        while used <= index and not compare_and_swap(board + _USED, used, index + 1):
            used = load_acquire(board + _USED)
        store_release(address, ticket * _PHASES + _QUEUED)
        full_fence()  # pairs with the fence in `run`: either it sees the job, or we see it asleep
        if compare_and_swap(board + _ASLEEP, 1, 0):
            _write(_board_at(board).write_fd, board, 1)
        return ticket
    return 0


def withdraw(board: int, ticket: int) -> int:
    """Take a job back, once the thread is out of it."""
    address = _job(board, ticket % JOB_CAPACITY)
    while True:
        state = load_acquire(address)
        if state % _PHASES == _HELD:
            sched_yield()
        elif compare_and_swap(address, state, 0):
            return 0


@helper
def _work_through(board: int) -> int:
    """Poll every job that is due. Returns how long to nap, or 0 if nothing is queued."""
    nap = 0
    for index in range(load_acquire(board + _USED)):
        address = _job(board, index)
        state = load_acquire(address)
        base = state - _QUEUED
        if state % _PHASES != _QUEUED or not compare_and_swap(address, state, base + _HELD):
            continue
        job, moment, wanted = _job_at(address), now(), MAX_NAP_MICROSECONDS
        operation = operation_at(job.operation)
        if moment - operation.polled_at >= GRACE_NANOSECONDS:
            step = operation.step
            if _call_advance(_board_at(board).advance, job.operation, ONCE) != PENDING:
                operation.finished_at = now()
                store_release(address, base + _FINISHED)
                continue
            if operation.step != step:
                job.moved_at = moment
            wanted = (moment - job.moved_at) // _NAP_PER_AGE
            wanted = min(max(wanted, MIN_NAP_MICROSECONDS), MAX_NAP_MICROSECONDS)
        store_release(address, state)
        nap = min(nap, wanted) if nap else wanted
    return nap


def run(board: int) -> int:
    byte, idle_naps, serial = stack_bytes(WORD), 0, 0
    while not load_acquire(board + _STOP):
        drowsy = idle_naps >= IDLE_NAPS
        if drowsy:
            store_release(board + _ASLEEP, 1)
            full_fence()
        nap = _work_through(board)
        latest = load_acquire(board + _SERIAL)
        idle_naps = 0 if nap or latest != serial else idle_naps + 1
        serial = latest
        if drowsy and not nap:
            _read(_board_at(board).read_fd, byte, 1)
        else:
            store_release(board + _ASLEEP, 0)
            _usleep(nap if nap else MAX_NAP_MICROSECONDS)
    return 0
