"""The steps that reduce."""

from __future__ import annotations

from mpicoll._native import layout
from mpicoll._native.kernels.intrinsics import (
    compare_and_swap,
    copy_bytes,
    helper,
    indirect_call,
    load_acquire,
    record_at,
    stack_bytes,
    store_release,
    stream_fence,
    words,
)
from mpicoll._native.kernels.objects import channel_at, operation_at
from mpicoll._native.kernels.window import channel_of, payload_of
from mpicoll._native.layout import CACHE_LINE, DONE, PENDING, RECEIVE, SEND, STREAMED, WORD

_fold_at = record_at(layout.Fold)
_call_fold, _call_prepare = indirect_call(6), indirect_call(2)

# The claim of a chunk is one of these, or _REDUCED + the rank that holds its result.
_UNCLAIMED, _CLAIMED, _REDUCED = 0, 1, 2


@helper
def _fold_range(address: int, fields: int, first: int, items: int) -> int:
    """Returns where the result lies."""
    step, bases = _fold_at(fields), words(operation_at(address).bases)
    count, offset = max(step.peers, 1), step.offset + first * step.item_bytes
    sources = stack_bytes(count * WORD)
    target = bases[step.target] + step.target_offset + first * step.target_item_bytes
    for rank in range(count):
        words(sources)[rank] = offset + (
            payload_of(address, rank) if step.peers else bases[RECEIVE]
        )
    if step.in_place >= 0:
        words(sources)[step.in_place] = target
    nbytes = items * step.item_bytes
    if step.prepare:
        _call_prepare(step.prepare, words(sources)[0], nbytes)
    if step.kernel:
        _call_fold(step.kernel, target, sources, count, nbytes, step.divisor, step.stores)
    if step.stores == STREAMED:
        stream_fence()
    return target


@helper
def fold(address: int, fields: int) -> None:
    _fold_range(address, fields, 0, _fold_at(fields).items)


@helper
def claim(address: int, fields: int) -> None:
    """Reduce the chunks that nobody else has taken, and leave each in this rank's payload too."""
    step, rank = _fold_at(fields), channel_at(channel_of(address)).rank
    chunks, claims = -(-step.items // step.chunk_items), payload_of(address, 0) + step.claims
    own = words(operation_at(address).bases)[SEND] + step.offset
    for turn in range(chunks):
        chunk = (rank * chunks // step.peers + turn) % chunks
        state, first = claims + chunk * CACHE_LINE, chunk * step.chunk_items
        if load_acquire(state) == _UNCLAIMED and compare_and_swap(state, _UNCLAIMED, _CLAIMED):
            items = min(step.chunk_items, step.items - first)
            result = _fold_range(address, fields, first, items)
            copy_bytes(own + first * step.item_bytes, result, items * step.target_item_bytes)
            store_release(state, _REDUCED + rank)


@helper
def collect(address: int, fields: int) -> int:
    """Copy the other chunks from the ranks that claimed them."""
    step, operation = _fold_at(fields), operation_at(address)
    rank, claims = channel_at(channel_of(address)).rank, payload_of(address, 0) + step.claims
    target = words(operation.bases)[step.target] + step.target_offset
    while operation.progress * step.chunk_items < step.items:
        holder = load_acquire(claims + operation.progress * CACHE_LINE) - _REDUCED
        if holder < 0:
            return PENDING
        if holder != rank:
            first = operation.progress * step.chunk_items
            copy_bytes(
                target + first * step.target_item_bytes,
                payload_of(address, holder) + step.offset + first * step.item_bytes,
                min(step.chunk_items, step.items - first) * step.target_item_bytes,
            )
        operation.progress += 1
    operation.progress = 0
    return DONE
