"""The shared window's protocol.

Each rank writes only to its own ring and arena, apart from the chunk claims of a shared
reduction. A call captures its input and publishes a header with a release store. From then on
any peer can finish alone, and says so in its own ledger, which lets the payload be reused.
"""

from __future__ import annotations

from mpicoll._native import layout
from mpicoll._native.kernels.copying import run_copies
from mpicoll._native.kernels.folding import fold_count, nth_fold, run_fold, run_folds
from mpicoll._native.kernels.intrinsics import (
    compare_and_swap,
    copy_bytes,
    data_of,
    helper,
    load_acquire,
    pause,
    prefetch_to_write,
    record_at,
    sched_yield,
    stack_bytes,
    store_release,
    words,
)
from mpicoll._native.layout import (
    ANNEXES_OFFSET,
    CACHE_LINE,
    CACHED,
    CHECKPOINT_OFFSET,
    DESCRIPTION_BYTES,
    DESCRIPTION_OFFSET,
    DONE,
    IN_ANNEX,
    IN_SLOT,
    INLINE_OFFSET,
    LEDGER_OFFSET,
    MISMATCH,
    MOVE,
    PENDING,
    REDUCE,
    RING_SLOTS,
    SLOT_BYTES,
    WORD,
    Arrays,
)
from mpicoll._tuning import ANNEX_BYTES, POLLS_PER_YIELD, YIELDS_PER_WAIT

_program_at = record_at(layout.WindowProgram)
_header_at = record_at(layout.Header)
_ledger_at = record_at(layout.Ledger)
_parcel_at, _PARCEL_BYTES = record_at(layout.Parcel), layout.size_of(layout.Parcel)
_receive_at, _RECEIVE_BYTES = record_at(layout.Receive), layout.size_of(layout.Receive)
_PUBLISHED = layout.offset_of(layout.Header, "published")
_FINISHED = LEDGER_OFFSET + layout.offset_of(layout.Ledger, "finished")
_LOCK = LEDGER_OFFSET + layout.offset_of(layout.Ledger, "lock")

# The claim of a chunk is one of these, or _REDUCED + the rank that holds its result.
_UNCLAIMED, _CLAIMED, _REDUCED = 0, 1, 2


@helper
def _slot(program: int, rank: int, sequence: int) -> int:
    return words(_program_at(program).rings)[rank] + sequence % RING_SLOTS * SLOT_BYTES


@helper
def _payload(program: int, rank: int, sequence: int) -> int:
    header = _header_at(_slot(program, rank, sequence))
    return words(_program_at(program).arenas)[rank] + header.payload


def post(
    program: int, payload: int, stores: int, sequence: int, inputs: Arrays, outputs: Arrays
) -> int:
    """Capture the inputs at `payload` (an address, IN_SLOT or IN_ANNEX), and publish."""
    plan = _program_at(program)
    slot = _slot(program, plan.rank, sequence)
    buffer = payload
    if payload == IN_SLOT:
        buffer = slot + INLINE_OFFSET
    elif payload == IN_ANNEX:
        buffer = words(plan.rings)[plan.rank] + ANNEXES_OFFSET + sequence % RING_SLOTS * ANNEX_BYTES
    ledger = _ledger_at(slot + LEDGER_OFFSET)
    ledger.status, ledger.outputs, ledger.next_chunk = PENDING, outputs, -1
    copy_bytes(slot + DESCRIPTION_OFFSET, plan.description, DESCRIPTION_BYTES)
    copy_bytes(buffer, plan.prologue, plan.prologue_bytes)
    run_copies(plan.capture, inputs, outputs, buffer, stores)
    header = _header_at(slot)
    header.signature, header.balance = plan.signature, plan.balance
    header.payload = buffer - words(plan.arenas)[plan.rank]
    store_release(slot + _PUBLISHED, sequence + 1)
    # The next slot has been out of the cache for a whole turn of the ring.
    following = _slot(program, plan.rank, sequence + 1)
    for line in range(DESCRIPTION_OFFSET // CACHE_LINE, SLOT_BYTES // CACHE_LINE):
        prefetch_to_write(following + line * CACHE_LINE)
    return sequence


@helper
def _have_arrived(program: int, sequence: int) -> bool:
    peers = words(_program_at(program).peers)
    for index in range(1, peers[0] + 1):
        if load_acquire(_slot(program, peers[index], sequence) + _PUBLISHED) <= sequence:
            return False
    return True


@helper
def _agree(program: int, sequence: int) -> bool:
    plan = _program_at(program)
    peers, balance = words(plan.peers), 0
    for index in range(1, peers[0] + 1):
        header = _header_at(_slot(program, peers[index], sequence))
        if header.signature != plan.signature:
            return False
        balance ^= header.balance
    return balance == 0 or peers[0] < plan.size


@helper
def _move(program: int, sequence: int, outputs: int) -> int:
    table = _program_at(program).finish
    for index in range(words(table)[0]):
        receive = _receive_at(table + WORD + index * _RECEIVE_BYTES)
        payload = _payload(program, receive.source, sequence)
        parcel = _parcel_at(payload + receive.entry * _PARCEL_BYTES)
        if parcel.nbytes != receive.nbytes:
            return MISMATCH
        run_copies(receive.copies, 0, outputs, payload + parcel.offset, CACHED)
    return DONE


@helper
def _reduce_shared(program: int, ledger_address: int, payloads: int) -> int:
    """Reduce the chunks that nobody else has taken, then copy the others from their holders."""
    plan, ledger = _program_at(program), _ledger_at(ledger_address)
    scratch = stack_bytes(plan.size * WORD)
    claims, chunks = words(payloads)[0], fold_count(plan.finish)
    if ledger.next_chunk < 0:
        for step in range(chunks):
            chunk = (plan.rank * chunks // plan.size + step) % chunks
            claim = claims + chunk * CACHE_LINE
            if load_acquire(claim) == _UNCLAIMED and compare_and_swap(claim, _UNCLAIMED, _CLAIMED):
                result = run_fold(plan.finish, chunk, payloads, plan.size, ledger.outputs, scratch)
                fold = nth_fold(plan.finish, chunk)
                copy_bytes(words(payloads)[plan.rank] + fold.offset, result, fold.output_bytes)
                store_release(claim, _REDUCED + plan.rank)
        ledger.next_chunk = 0
    while ledger.next_chunk < chunks:
        holder = load_acquire(claims + ledger.next_chunk * CACHE_LINE) - _REDUCED
        if holder < 0:
            return PENDING
        if holder != plan.rank:
            fold = nth_fold(plan.finish, ledger.next_chunk)
            target = data_of(ledger.outputs, fold.output) + fold.output_offset
            copy_bytes(target, words(payloads)[holder] + fold.offset, fold.output_bytes)
        ledger.next_chunk += 1
    return DONE


@helper
def _reduce(program: int, sequence: int, ledger_address: int) -> int:
    plan = _program_at(program)
    payloads = stack_bytes(plan.size * WORD)
    for rank in range(plan.size):
        words(payloads)[rank] = _payload(program, rank, sequence)
    if plan.method != REDUCE:
        return _reduce_shared(program, ledger_address, payloads)
    run_folds(plan.finish, payloads, plan.source_count, _ledger_at(ledger_address).outputs)
    return DONE


@helper
def _try_to_finish(program: int, sequence: int) -> int:
    plan = _program_at(program)
    slot = _slot(program, plan.rank, sequence)
    if load_acquire(slot + _PUBLISHED) != sequence + 1:
        return DONE  # a stale poll: the slot is reused only after its operation has finished
    if not _have_arrived(program, sequence) or not compare_and_swap(slot + _LOCK, 0, 1):
        return PENDING
    ledger = _ledger_at(slot + LEDGER_OFFSET)
    status = ledger.status
    if status == PENDING:
        if not _agree(program, sequence):
            status = MISMATCH
        elif plan.method == MOVE:
            status = _move(program, sequence, ledger.outputs)
        else:
            status = _reduce(program, sequence, slot + LEDGER_OFFSET)
        if status != PENDING:
            ledger.status = status
            store_release(slot + _FINISHED, sequence + 1)
    store_release(slot + _LOCK, 0)
    return status


def poll(program: int, sequence: int, patient: int) -> int:
    """Finish the operation if its peers have arrived. A patient caller spins for a moment."""
    for attempt in range(1, POLLS_PER_YIELD * YIELDS_PER_WAIT + 1):
        status = _try_to_finish(program, sequence)
        if status != PENDING or not patient:
            return status
        if attempt % POLLS_PER_YIELD:
            pause()
        else:
            sched_yield()
    return PENDING


def is_released(program: int, sequence: int) -> int:
    """Whether every rank that reads this rank's payload has finished with it."""
    peers = words(_program_at(program).peers)
    for index in range(1, peers[0] + 1):
        if load_acquire(_slot(program, peers[index], sequence) + _FINISHED) <= sequence:
            return 0
    return 1


def reach_checkpoint(rings: int, size: int, rank: int, checkpoint: int, required: int) -> int:
    """Publish this rank's checkpoint, and count the ranks that have not reached `required`."""
    store_release(words(rings)[rank] + CHECKPOINT_OFFSET, checkpoint)
    behind = 0
    for peer in range(size):
        behind += load_acquire(words(rings)[peer] + CHECKPOINT_OFFSET) < required
    return behind
