"""What the last step of a blocking operation needs, which learns its results' sizes and makes them.

That step takes the GIL, so the progress thread must not run it.
"""

from __future__ import annotations

from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.copying import move_bytes
from mpicoll._native.kernels.intrinsics import copy_bytes, helper, stream_fence
from mpicoll._native.layout import PREFETCHED, STREAMED
from mpicoll._native.word_types import NO_ADDRESS, NULL, Address, Object
from mpicoll._tuning import LENGTHY_BYTES, PREFETCHED_BYTES, STREAMING_BYTES


@helper
def deliver(handle: Object, found: Object, is_whole: bool) -> bool:
    """Hand the tuple `found` to the call, or else the error that has left it incomplete."""
    operation = py.operation_at(handle)
    earlier, operation.found = operation.found, found if is_whole else py.retained(py.error_type())
    if not is_whole:
        py.clear_error()
        py.release(found)
    py.release(earlier)
    return is_whole


@helper
def announce_read(nbytes: int) -> None:
    """Before reading so much from the peers' payloads. It needs the GIL."""
    if nbytes >= STREAMING_BYTES:
        size = py.new_int(nbytes)
        outcome = py.call_with(py.upcalls().watch_residency, 1, size, NULL) if size else NULL
        if not outcome:  # the call can do without
            py.clear_error()
        py.release(outcome)
        py.release(size)


@helper
def release_gil_for(nbytes: int) -> Address:
    """Let go of it if so much is to be copied. `take_gil_back` takes the result."""
    return py.release_gil() if nbytes >= LENGTHY_BYTES else NO_ADDRESS


@helper
def take_gil_back(thread: Address) -> None:
    if thread:
        py.take_gil(thread)


@helper
def copy(target: Address, source: Address, nbytes: int) -> None:
    """With the kind of stores that suits its size."""
    if nbytes < PREFETCHED_BYTES:
        copy_bytes(target, source, nbytes)
    elif nbytes < STREAMING_BYTES:
        move_bytes(target, source, nbytes, PREFETCHED)
    else:
        move_bytes(target, source, nbytes, STREAMED)
        stream_fence()
