"""Steps for inputs that peers read where they lie, through the operating system."""

from __future__ import annotations

from mpicoll._native import layout
from mpicoll._native.kernels import window
from mpicoll._native.kernels.folding import call_fold
from mpicoll._native.kernels.intrinsics import helper, record_at, stack_bytes, transfer, words
from mpicoll._native.kernels.objects import channel_at, operation_at
from mpicoll._native.layout import CACHED, DONE, PENDING, SCRATCH, UNREADABLE, WORD

_tail_at, _borrow_at = record_at(layout.Tail), record_at(layout.Borrow)


def lend_message(address: int, fields: int) -> int:
    """With the place of a Parcel, and of its message."""
    bases, given = words(operation_at(address).bases), words(fields)
    words(bases[given[0]] + given[1])[0] = -(bases[given[2]] + given[3])
    return DONE


def lend_input(address: int, fields: int) -> int:
    """With the places of a reduction's input and output."""
    operation, given = operation_at(address), words(fields)
    tail = _tail_at(window.tail_of(address, channel_at(window.channel_of(address)).local_rank))
    bases, tail.lent = words(operation.bases), operation.sequence + 1
    tail.input, tail.output = bases[given[0]] + given[1], bases[given[2]] + given[3]
    return DONE


def await_borrowers(address: int, fields: int) -> int:
    """With their number and ranks. This rank has read all that it will, as they must know."""
    window.finish(address)
    for index in range(words(fields)[0]):
        if not window.has_finished(address, words(fields)[1 + index]):
            return PENDING
    return DONE


@helper
def _has_lent(address: int, rank: int) -> bool:
    return _tail_at(window.tail_of(address, rank)).lent == operation_at(address).sequence + 1


@helper
def _reduce_block(address: int, fields: int, sources: int, first: int, is_shared: bool) -> bool:
    step, bases = _borrow_at(fields), words(operation_at(address).bases)
    channel = channel_at(window.channel_of(address))
    nbytes, is_sound = min(step.block_bytes, step.nbytes - first), True
    for rank in range(step.sources):
        if rank == channel.local_rank:
            words(sources)[rank] = bases[step.own_base] + step.own_offset + first
        elif _has_lent(address, rank):
            block = words(sources)[rank] = bases[SCRATCH] + step.blocks + rank * step.block_bytes
            theirs = _tail_at(window.tail_of(address, rank)).input + step.lent_offset + first
            is_sound &= transfer(words(channel.pids)[rank], block, theirs, nbytes, False)
        else:
            words(sources)[rank] = window.payload_of(address, rank) + step.captured_offset + first
    target = bases[step.target] + step.target_offset + first
    call_fold(step.kernel, target, sources, step.sources, nbytes, step.divisor, CACHED)
    for rank in range(step.sources if is_shared and is_sound else 0):
        if rank != channel.local_rank and _has_lent(address, rank):
            theirs = _tail_at(window.tail_of(address, rank)).output + first
            is_sound &= transfer(words(channel.pids)[rank], target, theirs, nbytes, True)
    return is_sound


def reduce(address: int, fields: int) -> int:
    """The lenders of an all-reduce divide it, and write to each other's outputs.

    An output may be its own input, so they begin once the ranks that captured theirs have finished.
    """
    step, channel = _borrow_at(fields), channel_at(window.channel_of(address))
    is_shared = step.is_for_all != 0 and _has_lent(address, channel.local_rank)
    lenders = place = 0
    for rank in range(channel.local_size):
        if _has_lent(address, rank):
            lenders, place = lenders + 1, place + (rank < channel.local_rank)
        elif is_shared and not window.has_finished(address, rank):
            return PENDING
    if not lenders:
        return DONE
    sources, blocks = stack_bytes(step.sources * WORD), -(-step.nbytes // step.block_bytes)
    shares, own = (lenders, place) if is_shared else (1, 0)
    for block in range(own * blocks // shares, (own + 1) * blocks // shares):
        if not _reduce_block(address, fields, sources, block * step.block_bytes, is_shared):
            return UNREADABLE
    operation_at(address).step += step.skipped_bytes
    return DONE
