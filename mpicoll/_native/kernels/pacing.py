"""The steps that count the messages in flight. `_transports.pacing` says why."""

from __future__ import annotations

from mpicoll._native import layout
from mpicoll._native.kernels.intrinsics import (
    fetch_and_add,
    load_acquire,
    record_at,
)
from mpicoll._native.kernels.objects import operation_at
from mpicoll._native.layout import DONE, PENDING
from mpicoll._native.word_types import Address, Object
from mpicoll._tuning import EARLY_MESSAGES

_pace_at, _posting_at = record_at(layout.Pace), record_at(layout.Posting)
_TURN, _IN_FLIGHT = (layout.offset_of(layout.Posting, name) for name in ("turn", "in_flight"))


def admit(handle: Object, fields: Address) -> int:
    """Go on after the group's earlier calls, once there is room.

    A group with nothing in flight always has room, since ranks may take groups in any order.
    """
    operation, pace = operation_at(handle), _pace_at(fields)
    if not operation.progress:  # this is within the call, so the tickets are in the calls' order
        posting = _posting_at(pace.posting)
        posting.tickets += 1
        operation.progress = posting.tickets
    if load_acquire(pace.posting + _TURN) != operation.progress - 1:
        return PENDING
    is_full = load_acquire(pace.in_flight) + pace.messages > EARLY_MESSAGES
    if is_full and load_acquire(pace.posting + _IN_FLIGHT):
        return PENDING
    fetch_and_add(pace.in_flight, pace.messages)
    fetch_and_add(pace.posting + _IN_FLIGHT, pace.messages)
    operation.progress = 0
    return DONE


def pass_turn(handle: Object, fields: Address) -> int:
    fetch_and_add(_pace_at(fields).posting + _TURN, 1)
    return DONE


def release(handle: Object, fields: Address) -> int:
    pace = _pace_at(fields)
    fetch_and_add(pace.in_flight, -pace.messages)
    fetch_and_add(pace.posting + _IN_FLIGHT, -pace.messages)
    return DONE
