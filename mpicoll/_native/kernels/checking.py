"""The steps by which ranks compare calls that go to MPI. `_transports.checks` arranges them."""

from __future__ import annotations

from collections.abc import Callable

from mpicoll._native import layout
from mpicoll._native.kernels import window
from mpicoll._native.kernels.elements import combiner, element, nan_unifier
from mpicoll._native.kernels.intrinsics import (
    addresses,
    c_ints,
    full_fence,
    helper,
    load_acquire,
    pointer_to,
    record_at,
    words,
)
from mpicoll._native.kernels.objects import channel_at, operation_at
from mpicoll._native.layout import CLEAN_MISMATCH, DONE, MISMATCH, PUBLISHED_OFFSET, SCRATCH
from mpicoll._native.word_types import Address, Object
from mpicoll._tuning import ENVELOPE_BYTES

_envelope_at, _HEAD_BYTES = record_at(layout.Envelope), layout.size_of(layout.Envelope)
_seal_at, _posting_at = record_at(layout.Seal), record_at(layout.Posting)
_count_at, _COUNT_BYTES = record_at(layout.Count), layout.size_of(layout.Count)
_chain_at = record_at(layout.Chain)
_label_at = record_at(layout.Label)
_header_at = record_at(layout.Header)
_ODD = 0x5851F42D4C957F2D  # multiplying by an odd number loses no bit


@helper
def _mixed(digest: int, number: int) -> int:
    """A digest of both, in which each of their bits affects all."""
    value = digest * _ODD + number
    for _ in range(2):
        value = (value ^ (value >> 32 & 0xFFFFFFFF)) * _ODD
    return value ^ (value >> 32 & 0xFFFFFFFF)


def chain(handle: Object, fields: Address) -> int:
    """Tie a call that goes to MPI to the group's earlier ones.

    MPI pairs collectives by their order, and calls that differ may post different numbers of them.
    So this call is made to match only if all such calls before it did.
    """
    step = _chain_at(fields)
    posting = _posting_at(step.posting)
    operation_at(handle).salt += 2 * posting.earlier_calls  # a greeting needs the last bit
    posting.earlier_calls = _mixed(posting.earlier_calls, step.signature)
    return DONE


def look_at_arrived(handle: Object, fields: Address) -> int:
    """Compare the call with those that peers have published so far, after publishing it."""
    full_fence()  # so that of any two ranks, at least one sees the other
    channel = channel_at(window.channel_of(handle))
    own = _header_at(window.slot_for(handle, channel.local_rank)).signature
    for rank in range(channel.local_size):
        slot = window.slot_for(handle, rank)
        if (
            load_acquire(slot + PUBLISHED_OFFSET) > operation_at(handle).sequence
            and _header_at(slot).signature != own
        ):
            return MISMATCH
    return DONE


def seal(handle: Object, fields: Address) -> int:
    """Each rank mixes its call's digest with its own rank, and again with the next rank.

    So if all digests are equal, each value occurs twice, and cancels in the XOR over the group.
    What remains is a mark from rank 0, which no stray message is likely to hold.
    """
    operation, step = operation_at(handle), _seal_at(fields)
    channel = channel_at(window.channel_of(handle))
    call = _mixed(step.signature + operation.salt, operation.sequence)
    pair = _mixed(call, channel.rank) ^ _mixed(call, (channel.rank + 1) % channel.size)
    mark = 0 if channel.rank else _mixed(_ODD, operation.sequence)
    envelope = _envelope_at(addresses(operation.bases)[SCRATCH] + step.envelope)
    envelope.digest, envelope.is_loose = pair ^ step.balance ^ mark, step.is_loose
    return DONE


def mpi_op(op: str, wire_type: str) -> Callable[..., int]:
    """An MPI_User_function for envelopes. Whatever the op, it treats their heads alike."""
    wire = element(wire_type)
    combine, unify, widen = combiner(op, wire), nan_unifier(wire.working), wire.widen
    values_at, items = pointer_to(wire.stored), (ENVELOPE_BYTES - _HEAD_BYTES) // wire.nbytes

    def kernel(incoming: Address, accumulated: Address, length: Address, datatype: Address) -> int:
        for offset in range(0, c_ints(length)[0] * ENVELOPE_BYTES, ENVELOPE_BYTES):
            other, own = _envelope_at(incoming + offset), _envelope_at(accumulated + offset)
            own.digest ^= other.digest
            own.is_loose |= other.is_loose
            new = values_at(incoming + offset + _HEAD_BYTES)
            total = values_at(accumulated + offset + _HEAD_BYTES)
            for index in range(items):
                total[index] = unify(combine(widen(new[index]), widen(total[index])))
        return 0

    return kernel


def verify(handle: Object, fields: Address) -> int:
    """Find whether all ranks made the same call. The fields list the envelopes' offsets."""
    operation, digest, is_loose = operation_at(handle), 0, 0
    for index in range(_count_at(fields).entries):
        offset = words(fields + _COUNT_BYTES)[index]
        envelope = _envelope_at(addresses(operation.bases)[SCRATCH] + offset)
        digest, is_loose = digest ^ envelope.digest, is_loose | envelope.is_loose
    if digest == _mixed(_ODD, operation.sequence):
        return DONE
    return MISMATCH if is_loose else CLEAN_MISMATCH


@helper
def _label_of_this_call(handle: Object, label: int) -> int:
    return _mixed(label + operation_at(handle).salt, operation_at(handle).sequence)


def stamp(handle: Object, fields: Address) -> int:
    """Write the label of a message to a neighbour, which ties it to this call."""
    operation, step = operation_at(handle), _label_at(fields)
    words(addresses(operation.bases)[step.base] + step.offset)[0] = _label_of_this_call(
        handle, step.digest
    )
    return DONE


def expect(handle: Object, fields: Address) -> int:
    """Compare the label of a message that has come."""
    operation, step = operation_at(handle), _label_at(fields)
    label = words(addresses(operation.bases)[step.base] + step.offset)[0]
    if label == _label_of_this_call(handle, step.digest):
        return DONE
    operation.sender = 1 + step.peer
    return MISMATCH
