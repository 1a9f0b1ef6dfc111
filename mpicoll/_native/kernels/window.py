"""The shared window's protocol.

Each rank writes only to its own ring and arena, apart from the chunk claims of a shared
reduction. A call captures its input and publishes a header with a release store. From then on
any peer can finish alone, and says so in its own slot, which lets the payload be reused.
"""

from __future__ import annotations

from mpicoll._native import layout, records
from mpicoll._native.kernels.intrinsics import (
    helper,
    load_acquire,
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
    MISMATCH,
    PENDING,
    RECEIVE,
    RING_SLOTS,
    SEND,
    SLOT_BYTES,
)

_header_at, _open_at = record_at(layout.Header), record_at(layout.Open)
_loan_at = record_at(records.Loan)
_publish_at, _PUBLISH_BYTES = record_at(layout.Publish), layout.size_of(layout.Publish)
_await_at, _AWAIT_BYTES = record_at(layout.Await), layout.size_of(layout.Await)
_parcel_at, _PARCEL_BYTES = record_at(layout.Parcel), layout.size_of(layout.Parcel)


@helper
def channel_of(operation: int) -> int:
    return plan_at(operation_at(operation).plan).channel


@helper
def slot_of(channel: int, rank: int, sequence: int) -> int:
    return words(channel_at(channel).rings)[rank] + sequence % RING_SLOTS * SLOT_BYTES


@helper
def payload_of(operation: int, rank: int) -> int:
    channel = channel_of(operation)
    header = _header_at(slot_of(channel, rank, operation_at(operation).sequence))
    return words(channel_at(channel).arenas)[rank] + header.payload


@helper
def publish(address: int, fields: int) -> None:
    operation, step, channel = operation_at(address), _publish_at(fields), channel_of(address)
    rank = channel_at(channel).rank
    slot = slot_of(channel, rank, operation.sequence)
    for index in range(step.description_words):
        words(slot + DESCRIPTION_OFFSET)[index] = words(fields + _PUBLISH_BYTES)[index]
    header = _header_at(slot)
    header.signature, header.balance = step.signature, step.balance
    header.payload = words(operation.bases)[SEND] - words(channel_at(channel).arenas)[rank]
    store_release(slot, operation.sequence + 1)
    # The next slot has been out of the cache for a whole turn of the ring.
    following = slot_of(channel, rank, operation.sequence + 1)
    for line in range(DESCRIPTION_OFFSET // CACHE_LINE, SLOT_BYTES // CACHE_LINE):
        prefetch_to_write(following + line * CACHE_LINE)


@helper
def await_peers(address: int, fields: int) -> int:
    step, peers = _await_at(fields), words(fields + _AWAIT_BYTES)
    channel, sequence = channel_of(address), operation_at(address).sequence
    balance, agree = 0, True
    for index in range(step.peers):
        slot = slot_of(channel, peers[index], sequence)
        if load_acquire(slot) <= sequence:
            return PENDING
        agree &= _header_at(slot).signature == step.signature
        balance ^= _header_at(slot).balance
    return DONE if agree and (balance == 0 or step.peers < channel_at(channel).size) else MISMATCH


@helper
def open_message(address: int, fields: int) -> int:
    step = _open_at(fields)
    payload = payload_of(address, step.peer)
    parcel = _parcel_at(payload + step.entry * _PARCEL_BYTES)
    words(operation_at(address).bases)[RECEIVE] = payload + parcel.offset
    return DONE if parcel.nbytes == step.nbytes else MISMATCH


@helper
def finish(address: int) -> None:
    channel, sequence = channel_of(address), operation_at(address).sequence
    if channel_at(channel).rings:
        slot = slot_of(channel, channel_at(channel).rank, sequence)
        store_release(slot + FINISHED_OFFSET, sequence + 1)


@helper
def is_repaid(address: int) -> bool:
    """Whether every rank that reads the payload of a Loan has finished with it."""
    loan = _loan_at(address)
    for rank in range(channel_at(loan.channel).size):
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
