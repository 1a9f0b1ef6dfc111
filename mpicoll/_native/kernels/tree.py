"""Reducing up a tree on the window, with no rank waiting for another.

The last child to arrive at a branch folds the children's totals, within its call, and goes on to
the branch above. A total replaces the payload of its last rank, so the root's is ready when the
last call returns.
"""

from __future__ import annotations

from mpicoll._native import layout, records
from mpicoll._native.kernels import window
from mpicoll._native.kernels.folding import call_fold
from mpicoll._native.kernels.intrinsics import (
    addresses,
    compare_and_swap,
    helper,
    load_acquire,
    record_at,
    stack_bytes,
    store_release,
    words,
)
from mpicoll._native.kernels.objects import channel_at, operation_at
from mpicoll._native.layout import CACHED, DONE, MISMATCH, PENDING, PUBLISHED_OFFSET, STAGES, WORD
from mpicoll._native.word_types import NO_ADDRESS, Address, Object

_climb_at, _CLIMB_BYTES = record_at(layout.Climb), layout.size_of(layout.Climb)
_root_at = record_at(layout.AwaitRoot)
_header_at = record_at(layout.Header)
_ARRIVALS = layout.offset_of(layout.Tail, "arrivals")
_SETTLED = layout.offset_of(records.ChannelRecord, "settled")
_FOLDED = STAGES - 1  # in the place of the root's count
_POLLS_PER_LOOK = 256


@helper
def _arrive(counter: Address, sequence: int) -> int:
    """Returns how many have, with this one. A count from an earlier lap of the ring is 0."""
    while True:
        seen = load_acquire(counter)
        count = max(seen - sequence * STAGES, 0) + 1
        if compare_and_swap(counter, seen, sequence * STAGES + count):
            return count


@helper
def _fold_children(handle: Object, fields: Address, children: Address, count: int) -> bool:
    step, sources = _climb_at(fields), stack_bytes(count * WORD)
    last = _header_at(window.slot_for(handle, words(children)[count - 1]))
    for index in range(count):
        slot = window.slot_for(handle, words(children)[index])
        header = _header_at(slot)
        if (
            load_acquire(slot + PUBLISHED_OFFSET) <= operation_at(handle).sequence
            or header.signature != last.signature
        ):
            return False  # the waiters will find that out
        last.settled = min(last.settled, header.settled)
        addresses(sources)[index] = window.payload_of(handle, words(children)[index])
    for index in range(count - 1 if step.is_scan else 0):  # each gets the total up to itself
        pair = sources + index * WORD
        call_fold(step.kernel, addresses(pair)[1], pair, 2, step.nbytes, 1, CACHED)
    if not step.is_scan:
        call_fold(
            step.kernel, addresses(sources)[count - 1], sources, count, step.nbytes, 1, CACHED
        )
    return True


def climb(handle: Object, fields: Address) -> int:
    """A branch counts in the slot of its first child's last rank, which no other branch does."""
    sequence, branch, counter = operation_at(handle).sequence, fields + _CLIMB_BYTES, NO_ADDRESS
    for _ in range(_climb_at(fields).branches):
        count, children = words(branch)[0], branch + WORD
        counter = window.tail_of(handle, words(children)[0]) + _ARRIVALS
        if _arrive(counter, sequence) < count or not _fold_children(
            handle, fields, children, count
        ):
            return DONE
        branch = children + count * WORD
    store_release(counter, sequence * STAGES + _FOLDED)
    return DONE


def await_root(handle: Object, fields: Address) -> int:
    """Wait for the root's total. At times it looks for a mismatch."""
    operation, channel = operation_at(handle), window.channel_of(handle)
    counter = window.tail_of(handle, _root_at(fields).counting_rank) + _ARRIVALS
    if load_acquire(counter) == operation.sequence * STAGES + _FOLDED:
        settled = _header_at(window.slot_for(handle, _root_at(fields).holding_rank)).settled
        store_release(channel + _SETTLED, settled)
        operation.progress = 0
        return DONE
    operation.progress += 1
    own = _header_at(window.slot_for(handle, channel_at(channel).local_rank)).signature
    is_equal = True
    for rank in range(
        0 if operation.progress % _POLLS_PER_LOOK else channel_at(channel).local_size
    ):
        slot = window.slot_for(handle, rank)
        if load_acquire(slot + PUBLISHED_OFFSET) <= operation.sequence:
            return PENDING
        is_equal &= _header_at(slot).signature == own
    return PENDING if is_equal else MISMATCH
