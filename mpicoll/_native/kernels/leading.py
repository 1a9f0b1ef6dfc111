"""The steps by which the first rank of each node speaks for it, and those by which the rest follow.

Leaders begin every collective with a greeting, whose messages do not depend on the call. So it
ends even if the ranks' calls differ, and tells every leader whether they do.
"""

from __future__ import annotations

from collections.abc import Callable

from numba import types

from mpicoll._native import layout, records
from mpicoll._native.kernels import window
from mpicoll._native.kernels.folding import call_fold
from mpicoll._native.kernels.intrinsics import (
    addresses,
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
    DIFFERING_CALL_BYTES,
    DIFFERING_CALLS_OFFSET,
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
    WORD,
)
from mpicoll._native.word_types import Address, Object
from mpicoll._tuning import GREETING_BYTES

greeting_at, _header_at = record_at(layout.Greeting), record_at(layout.Header)
_greet_at, _GREET_BYTES = record_at(layout.Greet), layout.size_of(layout.Greet)
link_at, _LINK_BYTES = record_at(layout.MpiLink), layout.size_of(layout.MpiLink)
_round_at, _ROUND_BYTES = record_at(layout.Round), layout.size_of(layout.Round)
_meet_at, _judge_at = record_at(layout.Meet), record_at(layout.Judge)
_signal_at = record_at(layout.Signal)
_differing_call_at, _tail_at = record_at(layout.DifferingCall), record_at(layout.Tail)
_SIGNAL = layout.offset_of(layout.Tail, "signal")
_TURN, _SETTLED = (layout.offset_of(records.ChannelRecord, name) for name in ("turn", "settled"))
_call_post: Callable[[Address, Address, int, int, int, int, int, Address], int] = indirect_call(
    7, types.int32
)
_call_test: Callable[[Address, Address, Address, Address], int] = indirect_call(3, types.int32)


@helper
def is_agreed(message: Address) -> bool:
    greeting = greeting_at(message)
    return greeting.lowest == greeting.highest and not greeting.balance


def meet(handle: Object, fields: Address) -> int:
    """Wait for this node's ranks, and fill in the Greeting from their headers."""
    operation, channel = operation_at(handle), window.channel_of(handle)
    step = _meet_at(fields)
    greeting = greeting_at(addresses(operation.bases)[SEND] + step.message)
    greeting.lowest = greeting.highest = _header_at(window.slot_for(handle, 0)).signature
    greeting.bits, greeting.balance, greeting.nbytes = 0, 0, step.data_bytes
    settled = operation.sequence
    for rank in range(channel_at(channel).local_size):
        slot = window.slot_for(handle, rank)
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
    handle: Object,
    link: Address,
    is_send: bool,
    buffer: Address,
    nbytes: int,
    peer: int,
    index: int,
) -> int:
    """Gives DONE or an error. `index` says which of the link's requests it takes."""
    operation, mpi = operation_at(handle), link_at(link)
    request = addresses(operation.bases)[REQUESTS] + mpi.requests + index * WORD
    function = mpi.isend if is_send else mpi.irecv
    tag = mpi.first_tag + operation.sequence % TAGGED_CALLS
    count, datatype = nbytes, mpi.byte
    if is_send and nbytes == mpi.padded_bytes:
        count, datatype = 1, mpi.padded
    error = _call_post(function, buffer, count, datatype, peer, tag, mpi.comm, request)
    return -abs(error) if error else DONE


@helper
def test(handle: Object, link: Address, count: int) -> int:
    mpi, flag, status = link_at(link), stack_bytes(WORD), stack_bytes(STATUS_BYTES)
    for index in range(count):
        request = addresses(operation_at(handle).bases)[REQUESTS] + mpi.requests + index * WORD
        error = _call_test(mpi.test, request, flag, status)
        if error or not c_ints(flag)[0]:
            return -abs(error) if error else PENDING
    return DONE


@helper
def _merge(message: Address, inbox: Address, kernel: Address, role: int) -> None:
    own, other, sources = greeting_at(message), greeting_at(inbox), stack_bytes(2 * WORD)
    own.lowest, own.highest = min(own.lowest, other.lowest), max(own.highest, other.highest)
    own.bits |= other.bits
    is_final = not role & (GOES_FIRST | GOES_SECOND)
    own.balance = other.balance if is_final else own.balance ^ other.balance
    if kernel and own.lowest == own.highest:
        first, second = (message, inbox) if role & GOES_FIRST else (inbox, message)
        addresses(sources)[0], addresses(sources)[1] = first + CACHE_LINE, second + CACHE_LINE
        call_fold(
            kernel, message + CACHE_LINE, sources, 1 if is_final else 2, own.nbytes, 1, CACHED
        )


@helper
def _keep_extremes(differing_calls: Address, lowest: Address, highest: Address) -> None:
    """In the order of signatures, and then of ranks."""
    for side in range(2):
        kept, offered = differing_calls + side * DIFFERING_CALL_BYTES, highest if side else lowest
        old, new = _differing_call_at(kept), _differing_call_at(offered)
        is_lower = (new.signature, new.node, new.local_rank) < (
            old.signature,
            old.node,
            old.local_rank,
        )
        if is_lower != (side == 1):
            copy_bytes(kept, offered, DIFFERING_CALL_BYTES)


@helper
def _find_differing_calls(handle: Object, differing_calls: Address, node: int) -> None:
    own = stack_bytes(DIFFERING_CALL_BYTES)
    call, text = _differing_call_at(own), own + DIFFERING_CALL_BYTES - DESCRIPTION_WORDS * WORD
    for rank in range(channel_at(window.channel_of(handle)).local_size):
        slot = window.slot_for(handle, rank)
        call.signature, call.node, call.local_rank = _header_at(slot).signature, node, rank
        copy_bytes(text, slot + DESCRIPTION_OFFSET, DESCRIPTION_WORDS * WORD)
        for side in range(0 if rank else 2):
            copy_bytes(differing_calls + side * DIFFERING_CALL_BYTES, own, DIFFERING_CALL_BYTES)
        _keep_extremes(differing_calls, own, own)


def greet(handle: Object, fields: Address) -> int:
    """Reduce the Greeting over all leaders. After a mismatch, also find two differing calls."""
    operation, step, link = operation_at(handle), _greet_at(fields), fields + _GREET_BYTES
    message, inbox = (
        addresses(operation.bases)[SEND] + step.message,
        addresses(operation.bases)[SEND] + step.inbox,
    )
    while True:
        lap, turn = divmod(operation.progress // 2, step.rounds)
        if lap == 2 or (lap and is_agreed(message)):
            operation.progress = 0
            return DONE
        this_round = _round_at(link + _LINK_BYTES + turn * _ROUND_BYTES)
        peer, role = this_round.peer, this_round.role
        sends, receives, status = int(role & SENDS != 0), int(role & RECEIVES != 0), DONE
        if not operation.progress % 2:
            if lap and not turn:
                _find_differing_calls(handle, message + CACHE_LINE, link_at(link).node)
            nbytes = CACHE_LINE + (2 * DIFFERING_CALL_BYTES if lap else greeting_at(message).nbytes)
            if sends:
                status = post(handle, link, True, message, nbytes, peer, 0)
            if receives and status == DONE:
                status = post(handle, link, False, inbox, CACHE_LINE + GREETING_BYTES, peer, sends)
            operation.progress += 1
        status = test(handle, link, sends + receives) if status == DONE else status
        if status != DONE:
            return status
        if receives and lap:
            _keep_extremes(
                message + CACHE_LINE, inbox + CACHE_LINE, inbox + CACHE_LINE + DIFFERING_CALL_BYTES
            )
        elif receives:
            _merge(message, inbox, step.kernel, role)
        operation.progress += 1


def take_ticket(handle: Object, fields: Address) -> int:
    channel = channel_at(window.channel_of(handle))
    operation_at(handle).ticket, channel.tickets = channel.tickets, channel.tickets + 1
    return DONE


@helper
def _has_turn(handle: Object) -> bool:
    return load_acquire(window.channel_of(handle) + _TURN) == operation_at(handle).ticket


def await_turn(handle: Object, fields: Address) -> int:
    return DONE if _has_turn(handle) else PENDING


def pass_turn(handle: Object, fields: Address) -> int:
    """It does nothing if the turn has been passed already."""
    if _has_turn(handle):
        store_release(window.channel_of(handle) + _TURN, operation_at(handle).ticket + 1)
    return DONE


def judge(handle: Object, fields: Address) -> int:
    """Find from the Greeting whether the calls match. One with a ticket first awaits its turn."""
    operation, channel = operation_at(handle), window.channel_of(handle)
    step = _judge_at(fields)
    message, has_ticket = addresses(operation.bases)[SEND] + step.message, step.has_ticket
    if has_ticket and not _has_turn(handle):
        return PENDING
    if is_agreed(message):
        return DONE
    if has_ticket:
        store_release(channel + _TURN, operation.ticket + 1)
    differing_calls = addresses(channel_at(channel).rings)[0] + DIFFERING_CALLS_OFFSET
    copy_bytes(differing_calls + WORD, message + CACHE_LINE, 2 * DIFFERING_CALL_BYTES)
    words(differing_calls)[0] = operation.sequence + 1
    if not greeting_at(message).bits & 1:
        _tail_at(window.tail_of(handle, 0)).clean = operation.sequence + 1
    return MISMATCH


def signal(handle: Object, fields: Address) -> int:
    """Tell the node's ranks that their leader has reached a stage."""
    reached = operation_at(handle).sequence * STAGES + _signal_at(fields).stage
    store_release(window.tail_of(handle, 0) + _SIGNAL, reached)
    return DONE


def hear(handle: Object, fields: Address) -> int:
    """Wait for the leader to reach a stage. If it ends without, the calls did not match."""
    has_ended, wanted = window.has_finished(handle, 0), operation_at(handle).sequence * STAGES
    if load_acquire(window.tail_of(handle, 0) + _SIGNAL) >= wanted + _signal_at(fields).stage:
        return DONE
    return MISMATCH if has_ended else PENDING
