"""Steps for inputs that peers read where they lie, through the operating system."""

from __future__ import annotations

from mpicoll._native import layout
from mpicoll._native.kernels import window
from mpicoll._native.kernels.folding import call_fold
from mpicoll._native.kernels.intrinsics import (
    addresses,
    helper,
    record_at,
    stack_bytes,
    transfer,
    words,
)
from mpicoll._native.kernels.objects import channel_at, operation_at
from mpicoll._native.layout import CACHED, DONE, PENDING, SCRATCH, UNREADABLE, WORD
from mpicoll._native.word_types import Address, Object

_message_at, _input_at = record_at(layout.LendMessage), record_at(layout.LendInput)
_entry_at = record_at(layout.DirectoryEntry)
_count_at, _COUNT_BYTES = record_at(layout.Count), layout.size_of(layout.Count)
_tail_at, _borrow_at = record_at(layout.Tail), record_at(layout.Borrow)


def lend_message(handle: Object, fields: Address) -> int:
    """Make a DirectoryEntry say where its message lies in this process."""
    bases, step = addresses(operation_at(handle).bases), _message_at(fields)
    message = bases[step.message_base] + step.message_offset
    _entry_at(bases[step.entry_base] + step.entry_offset).offset = -message
    return DONE


def lend_input(handle: Object, fields: Address) -> int:
    """Show where a reduction's input and output lie in this process."""
    operation, step = operation_at(handle), _input_at(fields)
    tail = _tail_at(window.tail_of(handle, channel_at(window.channel_of(handle)).local_rank))
    bases, tail.lent = addresses(operation.bases), operation.sequence + 1
    tail.input = bases[step.input_base] + step.input_offset
    tail.output = bases[step.output_base] + step.output_offset
    return DONE


def await_borrowers(handle: Object, fields: Address) -> int:
    """With a Count of their ranks. This rank has read all that it will, as they must know."""
    window.finish(handle)
    for index in range(_count_at(fields).entries):
        if not window.has_finished(handle, words(fields + _COUNT_BYTES)[index]):
            return PENDING
    return DONE


@helper
def _has_lent(handle: Object, rank: int) -> bool:
    return _tail_at(window.tail_of(handle, rank)).lent == operation_at(handle).sequence + 1


@helper
def _reduce_block(
    handle: Object, fields: Address, sources: Address, first: int, is_shared: bool
) -> bool:
    step, bases = _borrow_at(fields), addresses(operation_at(handle).bases)
    channel = channel_at(window.channel_of(handle))
    nbytes, is_sound = min(step.block_bytes, step.nbytes - first), True
    for rank in range(step.sources):
        if rank == channel.local_rank:
            addresses(sources)[rank] = bases[step.own_base] + step.own_offset + first
        elif _has_lent(handle, rank):
            block = addresses(sources)[rank] = (
                bases[SCRATCH] + step.blocks + rank * step.block_bytes
            )
            theirs = _tail_at(window.tail_of(handle, rank)).input + step.lent_offset + first
            is_sound &= transfer(words(channel.pids)[rank], block, theirs, nbytes, False)
        else:
            addresses(sources)[rank] = (
                window.payload_of(handle, rank) + step.captured_offset + first
            )
    target = bases[step.target] + step.target_offset + first
    call_fold(step.kernel, target, sources, step.sources, nbytes, step.divisor, CACHED)
    for rank in range(step.sources if is_shared and is_sound else 0):
        if rank != channel.local_rank and _has_lent(handle, rank):
            theirs = _tail_at(window.tail_of(handle, rank)).output + first
            is_sound &= transfer(words(channel.pids)[rank], target, theirs, nbytes, True)
    return is_sound


def reduce(handle: Object, fields: Address) -> int:
    """The lenders of an all-reduce divide it, and write to each other's outputs.

    An output may be its own input, so they begin once the ranks that captured theirs have finished.
    """
    step, channel = _borrow_at(fields), channel_at(window.channel_of(handle))
    is_shared = step.is_for_all != 0 and _has_lent(handle, channel.local_rank)
    lenders = place = 0
    for rank in range(channel.local_size):
        if _has_lent(handle, rank):
            lenders, place = lenders + 1, place + (rank < channel.local_rank)
        elif is_shared and not window.has_finished(handle, rank):
            return PENDING
    if not lenders:
        return DONE
    sources, blocks = stack_bytes(step.sources * WORD), -(-step.nbytes // step.block_bytes)
    shares, own = (lenders, place) if is_shared else (1, 0)
    for block in range(own * blocks // shares, (own + 1) * blocks // shares):
        if not _reduce_block(handle, fields, sources, block * step.block_bytes, is_shared):
            return UNREADABLE
    operation_at(handle).step += step.skipped_bytes
    return DONE
