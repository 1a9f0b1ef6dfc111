"""The progress thread's loop and its board of jobs.

The thread never returns to Python, so it works even while the caller holds the GIL in a long
native call. A job is an operation. The jobs are linked to each other in the order of their starts,
so the board has room for any number. Its lock guards those links, and is never held during a step.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import types

from mpicoll._native import layout, records
from mpicoll._native.kernels.intrinsics import (
    c_function,
    compare_and_swap,
    fetch_and_add,
    fields_of,
    full_fence,
    helper,
    indirect_call,
    load_acquire,
    now,
    sched_yield,
    stack_bytes,
    store_release,
)
from mpicoll._native.kernels.objects import operation_at
from mpicoll._native.layout import ONCE, PENDING, WORD
from mpicoll._native.sharing import InKernel
from mpicoll._native.word_types import NULL, Address, Object
from mpicoll._tuning import GRACE_NANOSECONDS, IDLE_NAPS, MAX_NAP_MICROSECONDS, MIN_NAP_MICROSECONDS

_board_at: Callable[[Object], records.JobBoard[InKernel]] = fields_of(records.JobBoard)
_STOP, _ASLEEP, _LOCK, _SERIAL = (
    layout.offset_of(records.JobBoard, name) for name in ("stop", "asleep", "lock", "serial")
)
_call_advance: Callable[[Address, Object, int], int] = indirect_call(2)
_usleep = c_function("usleep", types.int32, types.uint32)
_read = c_function("read", types.int64, types.int32, types.int64, types.int64)
_write = c_function("write", types.int64, types.int32, types.int64, types.int64)

_NAP_PER_AGE = 64_000  # microseconds of nap for nanoseconds of age: a 64th of the time waited


@helper
def _lock(board: Object) -> None:
    while not compare_and_swap(board + _LOCK, 0, 1):
        sched_yield()


@helper
def _unlock(board: Object) -> None:
    store_release(board + _LOCK, 0)


@helper
def _link(board: Object, earlier: Object, later: Object) -> None:
    """Make two jobs adjacent. In the place of either, NULL stands for that end of the list."""
    if earlier:
        operation_at(earlier).next_job = later
    else:
        _board_at(board).first = later
    if later:
        operation_at(later).previous_job = earlier
    else:
        _board_at(board).last = earlier


def submit(board: Object, handle: Object) -> int:
    """Queue an operation, which must stay alive until it has been withdrawn."""
    operation = operation_at(handle)
    operation.polled_at = operation.moved_at = now()
    operation.job = 1
    fetch_and_add(board + _SERIAL, 1)
    _lock(board)
    _link(board, _board_at(board).last, handle)
    _link(board, handle, NULL)
    _unlock(board)
    full_fence()  # pairs with the fence in `run`: either it sees the job, or we see it asleep
    if compare_and_swap(board + _ASLEEP, 1, 0):
        _write(_board_at(board).write_fd, board, 1)
    return 0


def withdraw(board: Object, handle: Object) -> int:
    """Take a job back, once the thread is out of it."""
    operation = operation_at(handle)
    _lock(board)
    while _board_at(board).current == handle:
        _unlock(board)
        sched_yield()
        _lock(board)
    if not operation.finished_at:  # or else the thread has unlinked it
        _link(board, operation.previous_job, operation.next_job)
    _unlock(board)
    operation.job = 0
    return 0


@helper
def _poll(board: Object, handle: Object) -> int:
    """Advance a job if it is due. Returns how long it may be left alone, or 0 if it has ended."""
    operation, moment = operation_at(handle), now()
    if moment - operation.polled_at < GRACE_NANOSECONDS:
        return MAX_NAP_MICROSECONDS
    step = operation.step
    if _call_advance(_board_at(board).advance, handle, ONCE) != PENDING:
        return 0
    if operation.step != step:
        operation.moved_at = moment
    wanted = (moment - operation.moved_at) // _NAP_PER_AGE
    return min(max(wanted, MIN_NAP_MICROSECONDS), MAX_NAP_MICROSECONDS)


@helper
def _work_through(board: Object) -> int:
    """Poll every job. Returns how long to nap, or 0 if nothing is queued."""
    own, nap = _board_at(board), 0
    _lock(board)
    handle = own.current = own.first
    _unlock(board)
    while handle:
        operation, wanted = operation_at(handle), _poll(board, handle)
        _lock(board)
        if wanted:
            nap = min(nap, wanted) if nap else wanted
        else:
            operation.finished_at = now()
            _link(board, operation.previous_job, operation.next_job)
        handle = own.current = operation.next_job
        _unlock(board)
    return nap


def run(board: Object) -> int:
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
