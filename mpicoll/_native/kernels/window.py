"""The shared window's protocol.

Ranks are numbered within their node here. Each writes only to its own ring and arena, apart from
the reductions that ranks share. A call captures its input and publishes a header with a release
store. From then on any peer can finish alone, and says so in its own slot, which lets the payload
be reused.
"""

from __future__ import annotations

from mpicoll._native import layout, records
from mpicoll._native.kernels import tagging
from mpicoll._native.kernels.intrinsics import (
    helper,
    load_acquire,
    prefetch_to_read,
    prefetch_to_write,
    record_at,
    store_release,
    words,
)
from mpicoll._native.kernels.objects import channel_at, operation_at, plan_at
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

_header_at, _open_at = record_at(layout.Header), record_at(layout.Open)
_loan_at = record_at(records.Loan)
_publish_at = record_at(layout.Publish)
_SETTLED = layout.offset_of(records.ChannelRecord, "settled")
_await_at, _AWAIT_BYTES = record_at(layout.Await), layout.size_of(layout.Await)
_parcel_at, _PARCEL_BYTES = record_at(layout.Parcel), layout.size_of(layout.Parcel)
_LINES_IN_FLIGHT = 16


@helper
def channel_of(operation: int) -> int:
    return plan_at(operation_at(operation).plan).channel


@helper
def slot_of(channel: int, rank: int, sequence: int) -> int:
    return words(channel_at(channel).rings)[rank] + sequence % RING_SLOTS * SLOT_BYTES


@helper
def slot_for(operation: int, rank: int) -> int:
    """That of a local rank, for this operation."""
    return slot_of(channel_of(operation), rank, operation_at(operation).sequence)


@helper
def tail_of(operation: int, rank: int) -> int:
    return slot_for(operation, rank) + TAIL_OFFSET


@helper
def has_finished(operation: int, rank: int) -> bool:
    return (
        load_acquire(slot_for(operation, rank) + FINISHED_OFFSET) > operation_at(operation).sequence
    )


@helper
def payload_of(operation: int, rank: int) -> int:
    channel = channel_of(operation)
    header = _header_at(slot_of(channel, rank, operation_at(operation).sequence))
    return words(channel_at(channel).arenas)[rank] + header.payload


@helper
def describe(address: int, text: int, nbytes: int) -> None:
    target = words(operation_at(address).bases)[SLOT] - INLINE_OFFSET + DESCRIPTION_OFFSET
    for index in range(nbytes // WORD):
        words(target)[index] = words(text)[index]
    if operation_at(address).tag_bytes:
        tagging.add_to_description(address, target, nbytes // WORD - 1)  # without its final zero


@helper
def publish(address: int, fields: int) -> None:
    operation, step, channel = operation_at(address), _publish_at(fields), channel_of(address)
    own, slot = channel_at(channel), words(operation.bases)[SLOT] - INLINE_OFFSET
    header = _header_at(slot)
    header.signature, header.balance = step.signature + operation.skew, step.balance
    header.settled = own.first_pending
    header.payload = words(operation.bases)[SEND] - words(own.arenas)[own.local_rank]
    store_release(slot + PUBLISHED_OFFSET, operation.sequence + 1)
    # The next slot has been out of the cache for a whole turn of the ring.
    following = slot_of(channel, own.local_rank, operation.sequence + 1)
    for line in range(DESCRIPTION_OFFSET // CACHE_LINE, SLOT_BYTES // CACHE_LINE):
        prefetch_to_write(following + line * CACHE_LINE)


@helper
def look_ahead(address: int, fields: int) -> None:
    """Fetch the headers that an AWAIT step will read, while the call returns."""
    channel, sequence = channel_of(address), operation_at(address).sequence
    for index in range(min(_await_at(fields).peers, _LINES_IN_FLIGHT)):
        prefetch_to_read(slot_of(channel, words(fields + _AWAIT_BYTES)[index], sequence))


@helper
def await_peers(address: int, fields: int) -> int:
    step, peers = _await_at(fields), words(fields + _AWAIT_BYTES)
    channel, sequence = channel_of(address), operation_at(address).sequence
    signature, balance = step.signature + operation_at(address).skew, 0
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
def open_message(address: int, fields: int) -> int:
    step, operation = _open_at(fields), operation_at(address)
    payload, operation.lender = payload_of(address, step.peer), 0
    if step.entry == WHOLE_PAYLOAD:
        words(operation.bases)[RECEIVE] = payload
        return DONE
    inline = slot_of(channel_of(address), step.peer, operation.sequence) + INLINE_OFFSET
    directory, entries = (inline if step.in_slot else payload) + step.entry * _PARCEL_BYTES, 1
    if step.entry == SEARCHED:
        entries = words(inline)[0]
        directory = inline + WORD if entries <= SEARCHED_IN_SLOT else payload
    for entry in range(entries):
        parcel = _parcel_at(directory + entry * _PARCEL_BYTES)
        if parcel.label == step.label:
            words(operation.bases)[RECEIVE] = payload + parcel.offset
            if parcel.offset < 0:
                operation.lender = words(channel_at(channel_of(address)).pids)[step.peer]
                words(operation.bases)[RECEIVE] = -parcel.offset
            return DONE
    operation.sender = 1 + step.peer_in_group
    return MISMATCH


@helper
def finish(address: int) -> None:
    channel, sequence = channel_of(address), operation_at(address).sequence
    if channel_at(channel).rings:
        slot = slot_of(channel, channel_at(channel).local_rank, sequence)
        store_release(slot + FINISHED_OFFSET, sequence + 1)


@helper
def is_repaid(address: int) -> bool:
    """Whether every rank that reads the payload of a Loan has finished with it."""
    loan = _loan_at(address)
    if loan.sequence < load_acquire(loan.channel + _SETTLED):  # which spares reading their slots
        return True
    for rank in range(channel_at(loan.channel).local_size):
        finished = slot_of(loan.channel, rank, loan.sequence) + FINISHED_OFFSET
        if loan.readers >> rank % 64 & 1 and load_acquire(finished) <= loan.sequence:
            return False
    return True


def has_been_read(loan: int) -> int:
    return is_repaid(loan)


def reach_checkpoint(rings: int, size: int, rank: int, checkpoint: int, required: int) -> int:
    """Publish this rank's checkpoint, and count the ranks that have not reached `required`."""
    store_release(words(rings)[rank] + CHECKPOINT_OFFSET, checkpoint)
    behind = 0
    for peer in range(size):
        behind += load_acquire(words(rings)[peer] + CHECKPOINT_OFFSET) < required
    return behind
