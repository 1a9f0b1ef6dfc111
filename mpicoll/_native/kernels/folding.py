"""The steps that reduce."""

from __future__ import annotations

from collections.abc import Callable

from mpicoll._native import layout
from mpicoll._native.kernels.copying import stores_to_use
from mpicoll._native.kernels.intrinsics import (
    addresses,
    compare_and_swap,
    copy_bytes,
    helper,
    indirect_call,
    load_acquire,
    record_at,
    stack_bytes,
    store_release,
    stream_fence,
)
from mpicoll._native.kernels.objects import channel_at, operation_at
from mpicoll._native.kernels.window import channel_of, payload_of
from mpicoll._native.layout import CACHE_LINE, CACHED, DONE, OWN, PENDING, SEND, STREAMED, WORD
from mpicoll._native.word_types import Address, Object

_fold_at = record_at(layout.Fold)
_combine_at, _COMBINE_BYTES = record_at(layout.Combine), layout.size_of(layout.Combine)
_source_at, _SOURCE_BYTES = record_at(layout.Source), layout.size_of(layout.Source)
_share_at, _SHARE_BYTES = record_at(layout.Share), layout.size_of(layout.Share)
call_fold: Callable[[Address, Address, Address, int, int, int, int], int] = indirect_call(6)

# The claim of a chunk is one of these, or _REDUCED + the rank that holds its result.
_UNCLAIMED, _CLAIMED, _REDUCED = 0, 1, 2


@helper
def _fold_range(handle: Object, fields: Address, first: int, items: int) -> Address:
    """Returns where the result lies."""
    step, bases = _fold_at(fields), addresses(operation_at(handle).bases)
    sources, offset = stack_bytes(step.peers * WORD), step.offset + first * step.item_bytes
    target = bases[step.target] + step.target_offset + first * step.target_item_bytes
    for rank in range(step.peers):
        addresses(sources)[rank] = payload_of(handle, rank) + offset
    if step.in_place >= 0:
        addresses(sources)[step.in_place] = target
    nbytes = items * step.item_bytes
    stores = step.stores
    if step.peers == 2:  # the processor follows so few streams by itself
        stores = stores_to_use(stores, operation_at(handle).payload_stores)
    call_fold(step.kernel, target, sources, step.peers, nbytes, step.divisor, stores)
    if step.stores == STREAMED:
        stream_fence()
    return target


@helper
def fold(handle: Object, fields: Address) -> None:
    _fold_range(handle, fields, 0, _fold_at(fields).items)


@helper
def claim(handle: Object, fields: Address) -> None:
    """Reduce the chunks that nobody else has taken, and leave each in this rank's payload too."""
    step, rank = _fold_at(fields), channel_at(channel_of(handle)).local_rank
    chunks, claims = -(-step.items // step.chunk_items), payload_of(handle, 0) + step.claims
    own = addresses(operation_at(handle).bases)[SEND] + step.offset
    for turn in range(chunks):
        chunk = (rank * chunks // step.peers + turn) % chunks
        state, first = claims + chunk * CACHE_LINE, chunk * step.chunk_items
        if load_acquire(state) == _UNCLAIMED and compare_and_swap(state, _UNCLAIMED, _CLAIMED):
            items = min(step.chunk_items, step.items - first)
            result = _fold_range(handle, fields, first, items)
            copy_bytes(own + first * step.item_bytes, result, items * step.target_item_bytes)
            store_release(state, _REDUCED + rank)


@helper
def collect(handle: Object, fields: Address) -> int:
    """Copy the other chunks from the ranks that claimed them."""
    step, operation = _fold_at(fields), operation_at(handle)
    rank, claims = channel_at(channel_of(handle)).local_rank, payload_of(handle, 0) + step.claims
    target = addresses(operation.bases)[step.target] + step.target_offset
    while operation.progress * step.chunk_items < step.items:
        holder = load_acquire(claims + operation.progress * CACHE_LINE) - _REDUCED
        if holder < 0:
            return PENDING
        if holder != rank:
            first = operation.progress * step.chunk_items
            copy_bytes(
                target + first * step.target_item_bytes,
                payload_of(handle, holder) + step.offset + first * step.item_bytes,
                min(step.chunk_items, step.items - first) * step.target_item_bytes,
            )
        operation.progress += 1
    operation.progress = 0
    return DONE


@helper
def _combine_range(
    handle: Object, fields: Address, target: Address, first: int, nbytes: int
) -> None:
    step, bases = _combine_at(fields), addresses(operation_at(handle).bases)
    sources = stack_bytes(step.source_count * WORD)
    for index in range(step.source_count):
        source = _source_at(fields + _COMBINE_BYTES + index * _SOURCE_BYTES)
        start = bases[source.base] if source.peer == OWN else payload_of(handle, source.peer)
        addresses(sources)[index] = start + source.offset + first
    call_fold(step.kernel, target + first, sources, step.source_count, nbytes, step.divisor, CACHED)


def combine(handle: Object, fields: Address) -> int:
    step = _combine_at(fields)
    target = addresses(operation_at(handle).bases)[step.target] + step.target_offset
    _combine_range(handle, fields, target, 0, step.nbytes)
    return DONE


def share(handle: Object, fields: Address) -> int:
    """A Combine into the leader's payload, of whose chunks each rank takes those that are left.

    The leader waits for them all.
    """
    leader, shares, rest = payload_of(handle, 0), _share_at(fields), fields + _SHARE_BYTES
    chunk_bytes = shares.chunk_bytes
    step, is_whole = _combine_at(rest), True
    for chunk in range(-(-step.nbytes // chunk_bytes)):
        state, first = leader + shares.claims + chunk * CACHE_LINE, chunk * chunk_bytes
        if load_acquire(state) == _UNCLAIMED and compare_and_swap(state, _UNCLAIMED, _CLAIMED):
            nbytes = min(chunk_bytes, step.nbytes - first)
            _combine_range(handle, rest, leader + step.target_offset, first, nbytes)
            store_release(state, _REDUCED)
        is_whole &= load_acquire(state) == _REDUCED
    return DONE if is_whole or channel_at(channel_of(handle)).local_rank else PENDING
