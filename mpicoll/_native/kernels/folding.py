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
from mpicoll._native.layout import CACHE_LINE, CACHED, DONE, OWN, PENDING, SEND, STREAMED, WORD

_fold_at = record_at(layout.Fold)
_combine_at, _COMBINE_BYTES = record_at(layout.Combine), layout.size_of(layout.Combine)
_source_at, _SOURCE_BYTES = record_at(layout.Source), layout.size_of(layout.Source)
call_fold = indirect_call(6)

# The claim of a chunk is one of these, or _REDUCED + the rank that holds its result.
_UNCLAIMED, _CLAIMED, _REDUCED = 0, 1, 2


@helper
def _fold_range(address: int, fields: int, first: int, items: int) -> int:
    """Returns where the result lies."""
    step, bases = _fold_at(fields), words(operation_at(address).bases)
    sources, offset = stack_bytes(step.peers * WORD), step.offset + first * step.item_bytes
    target = bases[step.target] + step.target_offset + first * step.target_item_bytes
    for rank in range(step.peers):
        words(sources)[rank] = payload_of(address, rank) + offset
    if step.in_place >= 0:
        words(sources)[step.in_place] = target
    nbytes = items * step.item_bytes
    call_fold(step.kernel, target, sources, step.peers, nbytes, step.divisor, step.stores)
    if step.stores == STREAMED:
        stream_fence()
    return target


@helper
def fold(address: int, fields: int) -> None:
    _fold_range(address, fields, 0, _fold_at(fields).items)


@helper
def claim(address: int, fields: int) -> None:
    """Reduce the chunks that nobody else has taken, and leave each in this rank's payload too."""
    step, rank = _fold_at(fields), channel_at(channel_of(address)).local_rank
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
    rank, claims = channel_at(channel_of(address)).local_rank, payload_of(address, 0) + step.claims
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


@helper
def _combine_range(address: int, fields: int, target: int, first: int, nbytes: int) -> None:
    step, bases = _combine_at(fields), words(operation_at(address).bases)
    sources = stack_bytes(step.source_count * WORD)
    for index in range(step.source_count):
        source = _source_at(fields + _COMBINE_BYTES + index * _SOURCE_BYTES)
        start = bases[source.base] if source.peer == OWN else payload_of(address, source.peer)
        words(sources)[index] = start + source.offset + first
    call_fold(step.kernel, target + first, sources, step.source_count, nbytes, step.divisor, CACHED)


def combine(address: int, fields: int) -> int:
    step = _combine_at(fields)
    target = words(operation_at(address).bases)[step.target] + step.target_offset
    _combine_range(address, fields, target, 0, step.nbytes)
    return DONE


def share(address: int, fields: int) -> int:
    """A Combine into the leader's payload, of whose chunks each rank takes those that are left.

    It follows the offset of the chunks' claims, and their size. The leader waits for them all.
    """
    leader, chunk_bytes, rest = payload_of(address, 0), words(fields)[1], fields + 2 * WORD
    step, is_whole = _combine_at(rest), True
    for chunk in range(-(-step.nbytes // chunk_bytes)):
        state, first = leader + words(fields)[0] + chunk * CACHE_LINE, chunk * chunk_bytes
        if load_acquire(state) == _UNCLAIMED and compare_and_swap(state, _UNCLAIMED, _CLAIMED):
            nbytes = min(chunk_bytes, step.nbytes - first)
            _combine_range(address, rest, leader + step.target_offset, first, nbytes)
            store_release(state, _REDUCED)
        is_whole &= load_acquire(state) == _REDUCED
    return DONE if is_whole or channel_at(channel_of(address)).local_rank else PENDING
