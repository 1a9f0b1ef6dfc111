"""Completing an operation of the MPI transport, from any thread."""

from __future__ import annotations

from numba import types

from mpicoll._native import layout
from mpicoll._native.kernels.copying import run_copies
from mpicoll._native.kernels.folding import run_folds
from mpicoll._native.kernels.intrinsics import (
    compare_and_swap,
    data_of,
    helper,
    indirect_call,
    pointer_to,
    record_at,
    sched_yield,
    stack_bytes,
    store_release,
    words,
)
from mpicoll._native.layout import DONE, PENDING, WORD
from mpicoll._tuning import POLLS_PER_YIELD, YIELDS_PER_WAIT

_transfer_at, _TRANSFER_BYTES = record_at(layout.Transfer), layout.size_of(layout.Transfer)
_LOCK = layout.offset_of(layout.Transfer, "lock")
_call_mpi_test = indirect_call(3, types.int32)
_c_ints = pointer_to(types.int32)
_STATUS_BYTES = 128  # more than any library's MPI_Status


@helper
def _advance(address: int) -> int:
    transfer = _transfer_at(address)
    flag, status, buffers = stack_bytes(WORD), stack_bytes(_STATUS_BYTES), stack_bytes(WORD)
    while transfer.completed < transfer.request_count:
        request = words(address + _TRANSFER_BYTES)[transfer.completed]
        error = _call_mpi_test(transfer.mpi_test, request, flag, status)
        if error:
            return -abs(error)
        if not _c_ints(flag)[0]:
            return PENDING
        transfer.completed += 1
    received = data_of(transfer.received, 0)
    if transfer.copies:
        run_copies(transfer.copies, 0, transfer.outputs, received, 0)
    if transfer.folding:
        words(buffers)[0] = received
        run_folds(transfer.folding, buffers, 1, transfer.outputs)
    return DONE


def poll(address: int, unused: int, patient: int) -> int:
    """Test the requests and, once all are complete, turn what arrived into the outputs."""
    transfer = _transfer_at(address)
    for attempt in range(1, POLLS_PER_YIELD * YIELDS_PER_WAIT + 1):
        status = PENDING
        if compare_and_swap(address + _LOCK, 0, 1):
            if transfer.status == PENDING:
                transfer.status = _advance(address)
            status = transfer.status
            store_release(address + _LOCK, 0)
        if status != PENDING or not patient:
            return status
        if attempt % POLLS_PER_YIELD == 0:
            sched_yield()
    return PENDING
