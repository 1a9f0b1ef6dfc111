"""The shared window's protocol.

Ranks are numbered within their node here. Each writes only to its own ring and arena, apart from
the reductions that ranks share. A call captures its input and publishes a header with a release
store. From then on any peer can finish alone, and says so in its own slot, which lets the payload
be reused.
"""

from __future__ import annotations

from mpicoll._native import layout, records
from mpicoll._native.cache import ASSERTS
from mpicoll._native.kernels import tagging
from mpicoll._native.kernels.intrinsics import (
    addresses,
    helper,
    load_acquire,
    prefetch_to_read,
    prefetch_to_write,
    record_at,
    require,
    store_release,
    words,
)
from mpicoll._native.kernels.objects import channel_at, operation_at, payload_block_at, plan_at
from mpicoll._native.layout import (
    CACHE_LINE,
    CHECKPOINT_OFFSET,
    DESCRIPTION_OFFSET,
    DONE,
    FINISHED_OFFSET,
    INLINE_OFFSET,
    MISMATCH,
    PENDING,
    PUBLISHED_OFFSET,
    RECEIVE,
    RING_SLOTS,
    SEARCHED,
    SEARCHED_IN_SLOT,
    SEND,
    SLOT,
    SLOT_BYTES,
    TAIL_OFFSET,
    WHOLE_PAYLOAD,
    WORD,
)
from mpicoll._native.word_types import Address, Object

_header_at, _open_at = record_at(layout.Header), record_at(layout.Open)
_publish_at = record_at(layout.Publish)
_SETTLED = layout.offset_of(records.ChannelRecord, "settled")
_await_at, _AWAIT_BYTES = record_at(layout.Await), layout.size_of(layout.Await)
_entry_at, _ENTRY_BYTES = record_at(layout.DirectoryEntry), layout.size_of(layout.DirectoryEntry)
_LINES_IN_FLIGHT = 16


@helper
def channel_of(operation: Object) -> Object:
    return plan_at(operation_at(operation).plan).channel


@helper
def slot_of(channel: Object, rank: int, sequence: int) -> Address:
    if ASSERTS:
        require(0 <= rank < channel_at(channel).local_size, "a rank is not on this node")
    return addresses(channel_at(channel).rings)[rank] + sequence % RING_SLOTS * SLOT_BYTES


@helper
def slot_for(operation: Object, rank: int) -> Address:
    """That of a local rank, for this operation."""
    return slot_of(channel_of(operation), rank, operation_at(operation).sequence)


@helper
def tail_of(operation: Object, rank: int) -> Address:
    return slot_for(operation, rank) + TAIL_OFFSET


@helper
def has_finished(operation: Object, rank: int) -> bool:
    return (
        load_acquire(slot_for(operation, rank) + FINISHED_OFFSET) > operation_at(operation).sequence
    )


@helper
def payload_of(operation: Object, rank: int) -> Address:
    channel = channel_of(operation)
    header = _header_at(slot_of(channel, rank, operation_at(operation).sequence))
    if ASSERTS:
        is_current = header.published == operation_at(operation).sequence + 1
        require(is_current, "a payload is read while its slot holds another call")
    return addresses(channel_at(channel).arenas)[rank] + header.payload


@helper
def describe(handle: Object, text: Address, nbytes: int) -> None:
    target = addresses(operation_at(handle).bases)[SLOT] - INLINE_OFFSET + DESCRIPTION_OFFSET
    for index in range(nbytes // WORD):
        words(target)[index] = words(text)[index]
    if operation_at(handle).tag_bytes:
        tagging.add_to_description(handle, target, nbytes // WORD - 1)  # without its final zero


@helper
def publish(handle: Object, fields: Address) -> None:
    operation, step, channel = operation_at(handle), _publish_at(fields), channel_of(handle)
    own, slot = channel_at(channel), addresses(operation.bases)[SLOT] - INLINE_OFFSET
    header = _header_at(slot)
    header.signature, header.balance = step.signature + operation.salt, step.balance
    header.settled = own.first_pending
    header.payload = addresses(operation.bases)[SEND] - addresses(own.arenas)[own.local_rank]
    store_release(slot + PUBLISHED_OFFSET, operation.sequence + 1)
    # The next slot has been out of the cache for a whole turn of the ring.
    following = slot_of(channel, own.local_rank, operation.sequence + 1)
    prefetch_to_write(following)
    for line in range(DESCRIPTION_OFFSET // CACHE_LINE, SLOT_BYTES // CACHE_LINE):
        prefetch_to_write(following + line * CACHE_LINE)


@helper
def look_ahead(handle: Object, fields: Address) -> None:
    """Fetch the headers that an AWAIT step will read, while the call returns."""
    channel, sequence = channel_of(handle), operation_at(handle).sequence
    for index in range(min(_await_at(fields).peers, _LINES_IN_FLIGHT)):
        prefetch_to_read(slot_of(channel, words(fields + _AWAIT_BYTES)[index], sequence))


@helper
def await_peers(handle: Object, fields: Address) -> int:
    step, peers = _await_at(fields), words(fields + _AWAIT_BYTES)
    channel, sequence = channel_of(handle), operation_at(handle).sequence
    signature, balance = step.signature + operation_at(handle).salt, 0
    agree, settled = True, sequence
    for index in range(step.peers):
        slot = slot_of(channel, peers[index], sequence)
        if load_acquire(slot + PUBLISHED_OFFSET) <= sequence:
            return PENDING
        header = _header_at(slot)
        agree &= header.signature == signature
        balance, settled = balance ^ header.balance, min(settled, header.settled)
    if step.peers == channel_at(channel).local_size:
        agree &= balance == 0
        store_release(channel + _SETTLED, settled)
    return DONE if agree else MISMATCH


@helper
def open_message(handle: Object, fields: Address) -> int:
    step, operation = _open_at(fields), operation_at(handle)
    payload = payload_of(handle, step.peer)
    if step.entry == WHOLE_PAYLOAD:
        addresses(operation.bases)[RECEIVE] = payload
        return DONE
    inline = slot_of(channel_of(handle), step.peer, operation.sequence) + INLINE_OFFSET
    directory, entries = (inline if step.in_slot else payload) + step.entry * _ENTRY_BYTES, 1
    if step.entry == SEARCHED:
        entries = words(inline)[0]
        directory = inline + WORD if entries <= SEARCHED_IN_SLOT else payload
    for entry in range(entries):
        found = _entry_at(directory + entry * _ENTRY_BYTES)
        if found.label == step.label:
            addresses(operation.bases)[RECEIVE] = payload + found.offset
            return DONE
    operation.sender = 1 + step.peer_in_group
    return MISMATCH


@helper
def finish(handle: Object) -> None:
    channel, sequence = channel_of(handle), operation_at(handle).sequence
    if channel_at(channel).rings:
        slot = slot_of(channel, channel_at(channel).local_rank, sequence)
        store_release(slot + FINISHED_OFFSET, sequence + 1)


@helper
def is_free(handle: Object) -> bool:
    """Whether every rank that reads the payload of a PayloadBlock has finished with it."""
    block = payload_block_at(handle)
    if block.sequence < load_acquire(block.channel + _SETTLED):  # which spares reading their slots
        return True
    for rank in range(channel_at(block.channel).local_size):
        finished = slot_of(block.channel, rank, block.sequence) + FINISHED_OFFSET
        if block.readers >> rank % 64 & 1 and load_acquire(finished) <= block.sequence:
            return False
    return True


def has_been_read(block: Object) -> int:
    return is_free(block)


@helper
def reaches_checkpoint(handle: Object, required: int) -> bool:
    """Publish a channel's checkpoint, and tell whether all ranks have reached `required`."""
    channel = channel_at(handle)
    rings = addresses(channel.rings)
    store_release(rings[channel.local_rank] + CHECKPOINT_OFFSET, channel.checkpoint)
    behind = 0
    for peer in range(channel.local_size):
        behind += load_acquire(rings[peer] + CHECKPOINT_OFFSET) < required
    return not behind


def reach_checkpoint(channel: Object, required: int) -> int:
    return reaches_checkpoint(channel, required)
