"""The methods of an Operation that every call uses. They run with the GIL, and let go of it."""

from __future__ import annotations

from collections.abc import Callable

from numba import types

from mpicoll._model.arithmetic import OVERFLOWED
from mpicoll._native import layout, records
from mpicoll._native.cache import ASSERTS
from mpicoll._native.kernels import assertions, spares, tagging, window
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    addresses,
    helper,
    indirect_call,
    load_acquire,
    now,
    objects,
    pointer_to,
    record_at,
    words,
)
from mpicoll._native.layout import (
    ANNEXES_OFFSET,
    BRIEFLY,
    CACHED,
    DONE,
    INLINE_BYTES,
    INLINE_OFFSET,
    OPERATION_PLACES,
    PATIENTLY,
    PENDING,
    PREFETCHED,
    RING_SLOTS,
    SEND,
    SLOT,
    STARTING,
    STREAMED,
)
from mpicoll._native.word_types import NO_ADDRESS, NULL, Address, Object
from mpicoll._tuning import (
    ANNEX_BYTES,
    CALLS_PER_TRIAL,
    CHECKPOINT_INTERVAL,
    HISTORY_LENGTH,
    KIB,
    MAX_OUTSTANDING,
    PAYLOAD_BLOCKS_SEARCHED,
    PREFETCHING_HANDICAP,
    REAP_BACKLOG,
    STREAMING_HANDICAP,
    STREAMING_NANOSECONDS,
    TIMED_CAPTURE_BYTES,
    WARM_ANNEXES,
)

_needs_at = record_at(layout.Needs)
_doubles = pointer_to(types.float64)
_call_advance: Callable[[Address, Object, int], int] = indirect_call(2)
_call_wait: Callable[[Address, Object, Address, int], Object] = indirect_call(3)
_call_with_job: Callable[[Address, Object, Object], int] = indirect_call(2)
_call_finalizer: Callable[[Address, Object], int] = indirect_call(1)
_SETTLED = layout.offset_of(records.ChannelRecord, "settled")
_STORE_TIMES = layout.offset_of(records.PlanRecord, "cached_time")
_STEEPEST_RISE = 1.25  # so that one interrupted call does not flip the choice of stores


@helper
def _payload_block(nbytes: int) -> Object:
    """A new reference. A block whose readers are done serves again, unless it is far too large."""
    blocks = py.runtime().payload_blocks
    for back in range(1, min(py.size_of(blocks), PAYLOAD_BLOCKS_SEARCHED) + 1):
        handle = py.list_item(blocks, py.size_of(blocks) - back)
        block = py.payload_block_at(handle)
        fits = nbytes <= block.nbytes <= 2 * nbytes + 2 * ANNEX_BYTES
        if fits and block.channel and window.is_free(handle):
            return py.retained(handle)
    size = py.new_int(nbytes)
    taken = py.call_with(py.upcalls().take_payload_block, 1, size, NULL) if size else NULL
    py.release(size)
    return taken


@helper
def _place_payload(handle: Object, nbytes: int) -> bool:
    operation = py.operation_at(handle)
    plan, bases = py.plan_at(operation.plan), addresses(operation.bases)
    channel = py.channel_at(plan.channel)
    bases[SLOT] = window.slot_of(plan.channel, channel.local_rank, channel.started) + INLINE_OFFSET
    if nbytes <= INLINE_BYTES:
        bases[SEND] = bases[SLOT]
    elif nbytes <= ANNEX_BYTES:
        if channel.started - load_acquire(plan.channel + _SETTLED) < WARM_ANNEXES:
            annex = RING_SLOTS + channel.started % WARM_ANNEXES
        else:
            annex, channel.uses_annexes = channel.started % RING_SLOTS, 1
        ring = addresses(channel.rings)[channel.local_rank]
        bases[SEND] = ring + ANNEXES_OFFSET + annex * ANNEX_BYTES
    else:
        taken = _payload_block(nbytes)
        if not taken:
            return False
        block = py.payload_block_at(taken)
        earlier, block.channel = block.channel, py.retained(plan.channel)
        bases[SEND], block.sequence, block.readers = block.address, channel.started, plan.readers
        py.release(earlier)
        py.release(taken)
    return True


@helper
def _choose_stores(plan_handle: Object, nanoseconds: int, nbytes: int) -> None:
    """Note how long a capture took, and choose for the next. See TIMED_CAPTURE_BYTES."""
    plan = py.plan_at(plan_handle)
    times = words(plan_handle + _STORE_TIMES)
    if plan.stores == STREAMED:
        nanoseconds += STREAMING_NANOSECONDS
    known, time = times[plan.stores], nanoseconds * KIB // nbytes
    times[plan.stores] = min(time, int(known * _STEEPEST_RISE) + 1) if known else time + 1
    plan.stores, best = CACHED, float(times[CACHED])
    for kind, handicap in ((PREFETCHED, PREFETCHING_HANDICAP), (STREAMED, STREAMING_HANDICAP)):
        if 0 < times[kind] * handicap < best:
            plan.stores, best = kind, times[kind] * handicap
    plan.calls += 1
    if plan.calls == plan.next_trial:
        plan.next_trial += min(3 * plan.calls, CALLS_PER_TRIAL)
        plan.trials += 1
        plan.stores = (plan.stores + 1 + plan.trials % 2) % 3  # the other two take turns
        times[plan.stores] = 0


@helper
def _is_oldest_done(handle: Object) -> bool:
    """The progress thread may have finished it, and its result may have been dropped."""
    channel = py.channel_at(handle)
    oldest = py.list_item(channel.operations, channel.first_pending % OPERATION_PLACES)
    return channel.unfinished > 0 and py.operation_at(oldest).status != PENDING


@helper
def _passes_checkpoint(handle: Object) -> bool:
    """`Channel._pass_checkpoint` for the usual case, in which there is nothing to wait for."""
    channel = py.channel_at(handle)
    required = channel.checkpoint - MAX_OUTSTANDING
    if not channel.next_stop or channel.checkpoint < RING_SLOTS or channel.first_pending < required:
        return False
    if now() >= py.runtime().next_trim:
        return False
    if channel.rings and not window.reaches_checkpoint(handle, required):
        return False
    channel.next_stop = channel.checkpoint = channel.checkpoint + CHECKPOINT_INTERVAL
    return True


def start(handle: Object, arguments: Address, count: int) -> Object:
    """Number the operation and take the call's steps. No signal handler can come in between."""
    operation = py.operation_at(handle)
    plan = py.plan_at(operation.plan)
    channel, runtime = py.channel_at(plan.channel), py.runtime()
    if not tagging.read(handle):
        return NULL
    is_stopped = channel.started >= channel.next_stop and not _passes_checkpoint(plan.channel)
    is_due = is_stopped or channel.unfinished > REAP_BACKLOG
    if is_due or (plan.uses_thread and _is_oldest_done(plan.channel)):
        outcome = py.call_with(py.upcalls().make_room, 1, handle, NULL)
        if not outcome:
            return NULL
        py.release(outcome)
    if ASSERTS:
        assertions.may_start(handle)
    nbytes = _needs_at(py.content_of(operation.table)).payload_bytes
    nbytes = operation.payload_bytes if plan.inspect else nbytes
    if channel.rings and not _place_payload(handle, nbytes):
        return NULL
    sequence = operation.sequence = channel.started
    channel.started, operation.lock = sequence + 1, 1
    # The last bit of a signature says whether the call has posted to MPI, so a salt is even.
    operation.salt = channel.salt + 2 * operation.tag_digest
    channel.unfinished += 1
    operation.progress = operation.sender = operation.finished_at = 0
    place = sequence % OPERATION_PLACES
    py.release(py.swap_list_item(channel.operations, place, py.retained(handle)))

    is_timed = plan.next_trial != 0 and nbytes >= TIMED_CAPTURE_BYTES
    operation.payload_stores = plan.stores if is_timed else CACHED
    thread = py.release_gil() if plan.is_lengthy else NO_ADDRESS
    began = now() if is_timed else 0
    status = _call_advance(runtime.advance, handle, STARTING)
    if is_timed:
        _choose_stores(operation.plan, now() - began, nbytes)
    if thread:
        py.take_gil(thread)

    # If its peers were early it may have ended already, and then its wait reports an overflow.
    if status < 0 and status != OVERFLOWED:
        return py.call_with(py.upcalls().fail_to_start, 1, handle, NULL)
    # While this thread was without the GIL, another may have finished and retired the operation.
    if plan.uses_thread and status == PENDING and not operation.is_over:
        _call_with_job(runtime.submit, runtime.board, handle)
    if not plan.keeps_inputs:
        inputs, operation.inputs = operation.inputs, NULL
        spares.release_tuple(inputs)
    _forget(channel.operations, (sequence - HISTORY_LENGTH) % OPERATION_PLACES)
    return py.retained(handle)


@helper
def _forget(operations: Object, place: int) -> None:
    """Drop an operation from the history. If nothing else knows it, the next call reuses it."""
    handle = py.list_item(operations, place)
    if handle == py.none() or not py.operation_at(handle).is_over:
        return
    old = py.operation_at(handle)
    is_spare = py.is_unshared(handle) and not (old.is_watched or py.runtime().spare)
    held = (old.code, old.operands, old.plan, old.tag) if is_spare else (NULL, NULL, NULL, NULL)
    if is_spare:
        old.code = old.operands = old.plan = old.tag = NULL
        old.status, old.is_over = PENDING, 0
        py.runtime().spare = py.retained(handle)
    py.release(py.swap_list_item(operations, place, py.retained(py.none())))
    for reference in held:
        py.release(reference)


@helper
def _retire(handle: Object) -> Object:
    operation = py.operation_at(handle)
    if not operation.is_over:
        if ASSERTS:
            assertions.may_retire(handle)
        operation.is_over = 1
        if operation.job:
            _call_with_job(py.runtime().withdraw, py.runtime().board, handle)
        channel = py.channel_at(py.plan_at(operation.plan).channel)
        channel.unfinished -= 1
        while channel.first_pending < channel.started:
            first = py.list_item(channel.operations, channel.first_pending % OPERATION_PLACES)
            if first != py.none() and not py.operation_at(first).is_over:
                break
            channel.first_pending += 1
        memory, table, scratch = operation.memory, operation.table, operation.scratch
        inputs, outputs = operation.inputs, operation.outputs
        operation.memory = operation.table = operation.scratch = NULL
        operation.inputs = operation.outputs = NULL
        spares.release_memory(memory)
        py.release(table)
        spares.release_tuple(inputs)
        spares.release_tuple(outputs)
        py.release(scratch)
    return py.retained(py.none())


def retire(handle: Object, arguments: Address, count: int) -> Object:
    """Let go of the buffers of an operation whose steps have ended."""
    return _retire(handle)


@helper
def _ends_soon(handle: Object) -> bool:
    """Whether it is done within a few microseconds, with nothing for Python to do."""
    operation, advance = py.operation_at(handle), py.runtime().advance
    if operation.is_watched:
        return False
    is_lengthy = py.plan_at(operation.plan).is_lengthy
    status = PENDING if is_lengthy else _call_advance(advance, handle, BRIEFLY)
    if status == PENDING:
        thread = py.release_gil()
        status = _call_advance(advance, handle, PATIENTLY)
        py.take_gil(thread)
    return status == DONE


@helper
def finish(handle: Object, timeout: Object) -> Object:
    if _ends_soon(handle):
        return _retire(handle)
    return py.call_with(py.upcalls().wait_slowly, 2, handle, timeout)


def wait(handle: Object, arguments: Address, count: int) -> Object:
    return finish(handle, objects(arguments)[0] if count else py.none())


def drop(lazy: Object, arguments: Address, count: int) -> Object:
    """The finaliser of a result in the caller's array."""
    runtime, pending = py.runtime(), py.pending_slot(lazy)[0]
    if not pending or pending == py.none():
        return py.retained(py.none())
    if py.type_of(pending) == runtime.operation_type and _ends_soon(pending):
        return _retire(pending)
    return py.call_with(py.upcalls().wait_for_dropped, 1, pending, NULL)


def finalize(lazy: Object) -> int:
    """It spares a result that has been awaited the look-up and the call of `drop`."""
    if py.pending_slot(lazy)[0] != py.none():
        _call_finalizer(py.runtime().call_finalizer, lazy)
    return 0


@helper
def _wait_for_result(lazy: Object) -> Object:
    """A new reference to its array, or to None if Python must wait for it, or NULL."""
    runtime, slot = py.runtime(), py.pending_slot(lazy)
    array, pending = py.array_slot(lazy)[0], slot[0]
    if array and pending == py.none():
        return py.retained(array)
    if not (array and pending and py.type_of(pending) == runtime.operation_type):
        return py.retained(py.none())
    outcome = _call_wait(runtime.wait, py.retained(pending), NO_ADDRESS, 0)
    py.release(pending)
    if not outcome:
        return NULL
    pending, slot[0] = slot[0], outcome  # which is None
    py.release(pending)
    return py.retained(py.array_slot(lazy)[0])


def wait_for_result(lazy: Object, arguments: Address, count: int, names: Object) -> Object:
    """The `wait` of a lazy result."""
    array = py.retained(py.none()) if count or names else _wait_for_result(lazy)
    if array != py.none():
        return array
    py.release(array)
    method = py.new_method(py.upcalls().wait_for_result_slowly, lazy)
    array = py.call(method, arguments, count, names) if method else NULL
    py.release(method)
    return array


def to_float(lazy: Object) -> Object:
    """`float` of a lazy result, which is how a time loop reads a number."""
    runtime, array = py.runtime(), _wait_for_result(lazy)
    if not array:
        return NULL
    is_number = py.type_of(array) == runtime.array_type and not py.array_ndim(array)
    if is_number and py.array_dtype(array) == py.array_dtype(runtime.number):
        number = py.new_float(_doubles(py.array_data(array))[0])
    else:
        number = py.call_with(py.upcalls().float_slowly, 1, lazy, NULL)
    py.release(array)
    return number
