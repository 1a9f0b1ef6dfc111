"""The messages in which the rows of an `exchange` go to other nodes.

Each has a RowHead. Rows that do not fit behind that follow in a message of their own, which both
ends post once the head has told its length. The messages lie in arrays that the operation keeps as
its `outputs`, so that they outlive it if it fails while MPI still uses them.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import types

from mpicoll._native import layout, row_layout
from mpicoll._native.kernels import migrating
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    copy_bytes,
    helper,
    indirect_call,
    record_at,
    words,
)
from mpicoll._native.kernels.migrating import base_of, head_at, route_of, step_of
from mpicoll._native.layout import DONE, NO_ROOM, REQUESTS, SCRATCH, WORD
from mpicoll._native.row_layout import FAR, ROW_UNIT_BYTES
from mpicoll._native.word_types import Address, Object
from mpicoll._tuning import MAX_COUNT

_post_at, _HEAD_BYTES = record_at(row_layout.PostRows), layout.size_of(row_layout.RowHead)
_call_post: Callable[[Address, Address, int, int, int, int, int, Address], int] = indirect_call(
    7, types.int32
)


@helper
def _post(
    handle: Object,
    fields: Address,
    function: Address,
    message: tuple[Address, int, int],
    peer: int,
    index: int,
) -> int:
    """`message` is its address, count and datatype. Gives MPI's error code."""
    step, (buffer, count, datatype) = _post_at(fields), message
    tag = step.first_tag + py.operation_at(handle).sequence % step.tags
    request = base_of(handle, REQUESTS) + step.requests + index * WORD
    return _call_post(function, buffer, count, datatype, peer, tag, step.comm, request)


@helper
def _apart_bytes(handle: Object, fields: Address, head: Address) -> int:
    """The size of the rows that a head announces, if they do not ride with it."""
    nbytes = head_at(head).rows * step_of(handle).row_bytes
    return nbytes if _HEAD_BYTES + nbytes > _post_at(fields).capacity else 0


def send_heads(handle: Object, fields: Address) -> int:
    step, posted = _post_at(fields), 0
    for place in range(step_of(handle).peers):
        if route_of(handle, place).local_rank != FAR:
            continue
        head = base_of(handle, SCRATCH) + route_of(handle, place).head
        message, nbytes = head_at(head).data - _HEAD_BYTES, _HEAD_BYTES
        copy_bytes(message, head, _HEAD_BYTES)
        if not _apart_bytes(handle, fields, head):
            nbytes += head_at(head).rows * step_of(handle).row_bytes
        peer = words(migrating.peers_of(handle))[place]
        error = _post(handle, fields, step.isend, (message, nbytes, step.byte), peer, posted)
        if error:
            return -abs(error)
        posted += 1
    return DONE


@helper
def _units(nbytes: int) -> int:
    return -(-nbytes // ROW_UNIT_BYTES)


@helper
def _room_for_long_messages(handle: Object, fields: Address) -> bool:
    """Set the `data` of each head that has come."""
    scratch, units = base_of(handle, SCRATCH), 0
    for place in range(step_of(handle).peers):
        if route_of(handle, place).local_rank == FAR:
            inbox = scratch + route_of(handle, place).inbox
            head_at(inbox).data = inbox + _HEAD_BYTES
            units += _units(_apart_bytes(handle, fields, inbox))
    if not units:
        return True
    state = py.ensure_gil()
    data = migrating.keep_buffer(handle, 1, units * ROW_UNIT_BYTES)
    if not data:
        py.clear_error()
    py.restore_gil(state)
    for place in range(step_of(handle).peers if data else 0):
        inbox = scratch + route_of(handle, place).inbox
        if route_of(handle, place).local_rank == FAR and _apart_bytes(handle, fields, inbox):
            head_at(inbox).data = data
            data += _units(_apart_bytes(handle, fields, inbox)) * ROW_UNIT_BYTES
    return data != 0


def post_long_messages(handle: Object, fields: Address) -> int:
    """Where there is none, its request is for MPI_PROC_NULL, and so is complete at once."""
    if not _room_for_long_messages(handle, fields):
        return NO_ROOM
    step, posted = _post_at(fields), 0
    for is_send in (False, True):
        for place in range(step_of(handle).peers):
            route = route_of(handle, place)
            if route.local_rank != FAR:
                continue
            head = base_of(handle, SCRATCH) + (route.head if is_send else route.inbox)
            units = _units(_apart_bytes(handle, fields, head))
            if units > MAX_COUNT:
                return NO_ROOM
            peer = words(migrating.peers_of(handle))[place] if units else step.nobody
            function, message = (
                step.isend if is_send else step.irecv,
                (head_at(head).data, units, step.unit),
            )
            error = _post(handle, fields, function, message, peer, posted)
            if error:
                return -abs(error)
            posted += 1
    return DONE
