"""The steps by which the first rank of each node speaks for it, and those by which the rest follow.

Leaders begin every collective with a greeting, whose messages do not depend on the call. So it
ends even if the ranks' calls differ, and tells every leader whether they do.
"""

from __future__ import annotations

from numba import types

from mpicoll._native import layout, records
from mpicoll._native.kernels import window
from mpicoll._native.kernels.folding import call_fold
from mpicoll._native.kernels.intrinsics import (
    c_ints,
    copy_bytes,
    helper,
    indirect_call,
    load_acquire,
    record_at,
    stack_bytes,
    store_release,
    words,
)
from mpicoll._native.kernels.objects import channel_at, operation_at
from mpicoll._native.layout import (
    CACHE_LINE,
    CACHED,
    DESCRIPTION_OFFSET,
    DESCRIPTION_WORDS,
    DONE,
    GOES_FIRST,
    GOES_SECOND,
    MISMATCH,
    PENDING,
    PUBLISHED_OFFSET,
    RECEIVES,
    REQUESTS,
    SEND,
    SENDS,
    STAGES,
    STATUS_BYTES,
    TAGGED_CALLS,
    WITNESS_BYTES,
    WITNESSES_OFFSET,
    WORD,
)
from mpicoll._tuning import GREETING_BYTES

greeting_at, _header_at = record_at(layout.Greeting), record_at(layout.Header)
_greet_at, _GREET_BYTES = record_at(layout.Greet), layout.size_of(layout.Greet)
link_at, _LINK_BYTES = record_at(layout.MpiLink), layout.size_of(layout.MpiLink)
_witness_at, _tail_at = record_at(layout.Witness), record_at(layout.Tail)
_SIGNAL = layout.offset_of(layout.Tail, "signal")
_TURN, _SETTLED = (layout.offset_of(records.ChannelRecord, name) for name in ("turn", "settled"))
_call_post, _call_test = indirect_call(7, types.int32), indirect_call(3, types.int32)


@helper
def is_agreed(message: int) -> bool:
    greeting = greeting_at(message)
    return greeting.lowest == greeting.highest and not greeting.balance


def meet(address: int, fields: int) -> int:
    """With the offset of the Greeting, and the size of its data. Waits for this node's ranks."""
    operation, channel = operation_at(address), window.channel_of(address)
    greeting = greeting_at(words(operation.bases)[SEND] + words(fields)[0])
    greeting.lowest = greeting.highest = _header_at(window.slot_for(address, 0)).signature
    greeting.bits, greeting.balance, greeting.nbytes = 0, 0, words(fields)[1]
    settled = operation.sequence
    for rank in range(channel_at(channel).local_size):
        slot = window.slot_for(address, rank)
        if load_acquire(slot + PUBLISHED_OFFSET) <= operation.sequence:
            return PENDING
        header = _header_at(slot)
        greeting.lowest = min(greeting.lowest, header.signature)
        greeting.highest = max(greeting.highest, header.signature)
        greeting.bits |= header.signature
        greeting.balance ^= header.balance
        settled = min(settled, header.settled)
    store_release(channel + _SETTLED, settled)
    return DONE


@helper
def post(
    address: int, link: int, is_send: bool, buffer: int, nbytes: int, peer: int, index: int
) -> int:
    """Gives DONE or an error. `index` says which of the link's requests it takes."""
    operation, mpi = operation_at(address), link_at(link)
    request = words(operation.bases)[REQUESTS] + mpi.requests + index * WORD
    function = mpi.isend if is_send else mpi.irecv
    tag = mpi.first_tag + operation.sequence % TAGGED_CALLS
    error = _call_post(function, buffer, nbytes, mpi.byte, peer, tag, mpi.comm, request)
    return -abs(error) if error else DONE


@helper
def test(address: int, link: int, count: int) -> int:
    mpi, flag, status = link_at(link), stack_bytes(WORD), stack_bytes(STATUS_BYTES)
    for index in range(count):
        request = words(operation_at(address).bases)[REQUESTS] + mpi.requests + index * WORD
        error = _call_test(mpi.test, request, flag, status)
        if error or not c_ints(flag)[0]:
            return -abs(error) if error else PENDING
    return DONE


@helper
def _merge(message: int, inbox: int, kernel: int, role: int) -> None:
    own, other, sources = greeting_at(message), greeting_at(inbox), stack_bytes(2 * WORD)
    own.lowest, own.highest = min(own.lowest, other.lowest), max(own.highest, other.highest)
    own.bits |= other.bits
    is_final = not role & (GOES_FIRST | GOES_SECOND)
    own.balance = other.balance if is_final else own.balance ^ other.balance
    if kernel and own.lowest == own.highest:
        first, second = (message, inbox) if role & GOES_FIRST else (inbox, message)
        words(sources)[0], words(sources)[1] = first + CACHE_LINE, second + CACHE_LINE
        call_fold(
            kernel, message + CACHE_LINE, sources, 1 if is_final else 2, own.nbytes, 1, CACHED
        )


@helper
def _keep_extremes(witnesses: int, lowest: int, highest: int) -> None:
    """In the order of signatures, and then of ranks."""
    for side in range(2):
        kept, offered = witnesses + side * WITNESS_BYTES, highest if side else lowest
        old, new = _witness_at(kept), _witness_at(offered)
        is_lower = (new.signature, new.node, new.local_rank) < (
            old.signature,
            old.node,
            old.local_rank,
        )
        if is_lower != (side == 1):
            copy_bytes(kept, offered, WITNESS_BYTES)


@helper
def _find_witnesses(address: int, witnesses: int, node: int) -> None:
    own = stack_bytes(WITNESS_BYTES)
    witness, text = _witness_at(own), own + WITNESS_BYTES - DESCRIPTION_WORDS * WORD
    for rank in range(channel_at(window.channel_of(address)).local_size):
        slot = window.slot_for(address, rank)
        witness.signature, witness.node, witness.local_rank = _header_at(slot).signature, node, rank
        copy_bytes(text, slot + DESCRIPTION_OFFSET, DESCRIPTION_WORDS * WORD)
        for side in range(0 if rank else 2):
            copy_bytes(witnesses + side * WITNESS_BYTES, own, WITNESS_BYTES)
        _keep_extremes(witnesses, own, own)


def greet(address: int, fields: int) -> int:
    """Reduce the Greeting over all leaders. After a mismatch, do the same for its Witnesses."""
    operation, step, link = operation_at(address), _greet_at(fields), fields + _GREET_BYTES
    message, inbox = (
        words(operation.bases)[SEND] + step.message,
        words(operation.bases)[SEND] + step.inbox,
    )
    while True:
        lap, turn = divmod(operation.progress // 2, step.rounds)
        if lap == 2 or (lap and is_agreed(message)):
            operation.progress = 0
            return DONE
        peer, role = words(link + _LINK_BYTES)[2 * turn], words(link + _LINK_BYTES)[2 * turn + 1]
        sends, receives, status = int(role & SENDS != 0), int(role & RECEIVES != 0), DONE
        if not operation.progress % 2:
            if lap and not turn:
                _find_witnesses(address, message + CACHE_LINE, link_at(link).node)
            nbytes = CACHE_LINE + (2 * WITNESS_BYTES if lap else greeting_at(message).nbytes)
            if sends:
                status = post(address, link, True, message, nbytes, peer, 0)
            if receives and status == DONE:
                status = post(address, link, False, inbox, CACHE_LINE + GREETING_BYTES, peer, sends)
            operation.progress += 1
        status = test(address, link, sends + receives) if status == DONE else status
        if status != DONE:
            return status
        if receives and lap:
            _keep_extremes(
                message + CACHE_LINE, inbox + CACHE_LINE, inbox + CACHE_LINE + WITNESS_BYTES
            )
        elif receives:
            _merge(message, inbox, step.kernel, role)
        operation.progress += 1


def take_ticket(address: int, fields: int) -> int:
    channel = channel_at(window.channel_of(address))
    operation_at(address).ticket, channel.tickets = channel.tickets, channel.tickets + 1
    return DONE


def pass_turn(address: int, fields: int) -> int:
    store_release(window.channel_of(address) + _TURN, operation_at(address).ticket + 1)
    return DONE


def judge(address: int, fields: int) -> int:
    """With the offset of the Greeting, and whether the call has a ticket, whose turn it awaits."""
    operation, channel = operation_at(address), window.channel_of(address)
    message, has_ticket = words(operation.bases)[SEND] + words(fields)[0], words(fields)[1]
    if has_ticket and load_acquire(channel + _TURN) != operation.ticket:
        return PENDING
    if is_agreed(message):
        return DONE
    if has_ticket:
        store_release(channel + _TURN, operation.ticket + 1)
    witnesses = words(channel_at(channel).rings)[0] + WITNESSES_OFFSET
    copy_bytes(witnesses + WORD, message + CACHE_LINE, 2 * WITNESS_BYTES)
    words(witnesses)[0] = operation.sequence + 1
    if not greeting_at(message).bits & 1:
        _tail_at(window.tail_of(address, 0)).clean = operation.sequence + 1
    return MISMATCH


def signal(address: int, fields: int) -> int:
    """With the stage that the leader has reached."""
    reached = operation_at(address).sequence * STAGES + words(fields)[0]
    store_release(window.tail_of(address, 0) + _SIGNAL, reached)
    return DONE


def hear(address: int, fields: int) -> int:
    """Wait for the leader to reach a stage. If it ends without, the calls did not match."""
    has_ended, wanted = window.has_finished(address, 0), operation_at(address).sequence * STAGES
    if load_acquire(window.tail_of(address, 0) + _SIGNAL) >= wanted + words(fields)[0]:
        return DONE
    return MISMATCH if has_ended else PENDING
