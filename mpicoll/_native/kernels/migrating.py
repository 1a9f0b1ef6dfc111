"""`exchange` on the window, as one operation: the rows that leave travel with their counts.

A slot has a bit for each of its owner's peers. The payload keeps room for those, since a small one
lies there too. Then come the number of peers, the first row for each and the end, and the rows.
SCRATCH holds that list of first rows, and then each leaver's row with the place of its peer.
"""

from __future__ import annotations

from typing import Any

from mpicoll._native import layout
from mpicoll._native.kernels import buffers, results, window
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    addresses,
    copy_bytes,
    helper,
    inlined,
    record_at,
    stack_bytes,
    words,
)
from mpicoll._native.layout import (
    COUNT_BITS,
    DONE,
    FIRST_ARRAY,
    INLINE_OFFSET,
    MISMATCH,
    SCRATCH,
    SEND,
    SLOT,
    TABLE,
    WORD,
)
from mpicoll._native.word_types import NO_ADDRESS, NULL, Address, Object, Pointer

_needs_at, _NEEDS_BYTES = record_at(layout.Needs), layout.size_of(layout.Needs)
_migrate_at, _MIGRATE_BYTES = record_at(layout.Migrate), layout.size_of(layout.Migrate)
_ROW_MASK = (1 << COUNT_BITS) - 1


@helper
def _step_of(handle: Object) -> layout.Migrate:
    return _migrate_at(addresses(py.operation_at(handle).bases)[TABLE] + _NEEDS_BYTES)


@helper
def _bases_and_peers(handle: Object) -> tuple[Pointer[Address], Pointer[int]]:
    bases = addresses(py.operation_at(handle).bases)
    return bases, words(bases[TABLE] + _NEEDS_BYTES + _MIGRATE_BYTES)


@helper
def _bit_words(size: int) -> int:
    return (size + 63) >> 6


@helper
def _place_among(peers: Pointer[int], count: int, rank: int) -> int:
    place, rest = 0, count
    while rest > 1:
        place += (rest >> 1) * (peers[place + (rest >> 1)] <= rank)
        rest -= rest >> 1
    return place if peers[place] == rank else -1


def inspect(handle: Object) -> int:
    """Find the leavers, and so the size of the payload. It runs with the GIL."""
    bases, peers = _bases_and_peers(handle)
    step = _step_of(handle)
    dest, firsts, own, leaving = words(bases[FIRST_ARRAY + 1]), words(bases[SCRATCH]), step.rank, 0
    leavers, count = words(bases[SCRATCH] + (step.peers + 1) * WORD), step.peers
    for row in range(step.rows):  # without a branch, which would be mispredicted
        leavers[leaving] = row
        leaving += dest[row] != own
    for place in range(count + 1):
        firsts[place] = 0
    is_dense = count == step.size
    for index in range(leaving):
        rank = dest[leavers[index]]
        place = rank if is_dense else _place_among(peers, count, rank)
        if not 0 <= place < count:
            bad_row = py.new_int(leavers[index])
            if bad_row:
                py.release(py.call_with(py.upcalls().refuse_destination, 2, handle, bad_row))
            py.release(bad_row)
            return 0
        leavers[index] |= place << COUNT_BITS
        firsts[place + 1] += 1
    for place in range(count):
        firsts[place + 1] += firsts[place]
    head_bytes = (_bit_words(step.size) + count + 2) * WORD
    _needs_at(bases[TABLE]).payload_bytes = head_bytes + leaving * step.row_bytes
    return 1


def _for_any_size(loop: Any) -> Any:
    """A copy of a constant size needs no call, so the usual sizes get a loop of their own."""

    @helper
    def run(
        row_bytes: int, source: Address, target: Address, count: int, table: Address, extra: Any
    ) -> None:
        if row_bytes == 4:
            loop(4, source, target, count, table, extra)
        elif row_bytes == 8:
            loop(8, source, target, count, table, extra)
        elif row_bytes == 12:
            loop(12, source, target, count, table, extra)
        elif row_bytes == 16:
            loop(16, source, target, count, table, extra)
        elif row_bytes == 24:
            loop(24, source, target, count, table, extra)
        elif row_bytes == 32:
            loop(32, source, target, count, table, extra)
        elif row_bytes == 48:
            loop(48, source, target, count, table, extra)
        else:
            loop(row_bytes, source, target, count, table, extra)

    return run


@_for_any_size
@inlined
def _pack(
    nbytes: int, source: Address, target: Address, count: int, leavers: Address, cursors: Address
) -> None:
    for index in range(count):
        place, row = words(leavers)[index] >> COUNT_BITS, words(leavers)[index] & _ROW_MASK
        copy_bytes(target + words(cursors)[place] * nbytes, source + row * nbytes, nbytes)
        words(cursors)[place] += 1


@_for_any_size
@inlined
def _keep(
    nbytes: int, source: Address, target: Address, count: int, dest: Address, whose: Any
) -> None:
    """Every row is written at the cursor, where the next that stays overwrites one that left."""
    (rank, rows), end = whose, target + count * nbytes
    for row in range(rows):
        if target == end:
            break
        copy_bytes(target, source + row * nbytes, nbytes)
        target += (int(words(dest)[row] != rank) - 1) & nbytes


def pack(handle: Object, fields: Address) -> int:
    bases, peers = _bases_and_peers(handle)
    step = _step_of(handle)
    bits, count, firsts = words(bases[SLOT]), step.peers, bases[SCRATCH]
    for index in range(_bit_words(step.size)):
        bits[index] = 0
    for place in range(count):
        bits[peers[place] >> 6] |= 1 << (peers[place] & 63)
    directory, list_bytes = bases[SEND] + _bit_words(step.size) * WORD, (count + 1) * WORD
    words(directory)[0], cursors = count, stack_bytes(list_bytes)
    copy_bytes(directory + WORD, firsts, list_bytes)
    copy_bytes(cursors, firsts, list_bytes)
    rows, leaving = directory + WORD + list_bytes, words(firsts)[count]
    _pack(step.row_bytes, bases[FIRST_ARRAY], rows, leaving, firsts + list_bytes, cursors)
    return DONE


@helper
def _place_in(slot: Address, rank: int) -> int:
    """That of a rank among the peers of the slot's owner, or -1."""
    bits, place = words(slot + INLINE_OFFSET), 0
    for index in range((rank >> 6) + 1):
        earlier = bits[index] if index < rank >> 6 else bits[index] & ~(-1 << (rank & 63))
        while earlier:
            earlier, place = earlier & (earlier - 1), place + 1
    return place if bits[rank >> 6] >> (rank & 63) & 1 else -1


@helper
def _make_results(handle: Object, rows: int) -> tuple[Address, Address]:
    """Make `found` the lazy rows and counts. Gives where their data lies, or zeros."""
    runtime, operation, step = py.runtime(), py.operation_at(handle), _step_of(handle)
    model = py.items_of(operation.inputs)[0]
    ndim, found = py.array_ndim(model), py.new_tuple(2)
    shape, data = stack_bytes(ndim * WORD), addresses(stack_bytes(2 * WORD))
    for axis in range(ndim):
        words(shape)[axis] = py.array_shape(model)[axis] if axis else rows
    for index in range(2 if found else 0):
        if index:
            words(shape)[0] = step.size
            array = buffers.new_array(runtime.int64_dtype, 1, shape, 0)
        else:
            array = buffers.new_array(py.array_dtype(model), ndim, shape, rows * step.row_bytes)
        lazy = results.new_lazy(runtime.lazy_type, array, py.none()) if array else NULL
        data[index], py.items_of(found)[index] = py.array_data(array) if array else NO_ADDRESS, lazy
        py.release(array)
        if not lazy:
            break
    is_made = found != NULL and py.items_of(found)[1] != NULL
    earlier, operation.found = operation.found, found if is_made else py.retained(py.error_type())
    if not is_made:
        py.clear_error()
        py.release(found)
    py.release(earlier)
    return (data[0], data[1]) if is_made else (NO_ADDRESS, NO_ADDRESS)


def collect(handle: Object, fields: Address) -> int:
    """It takes the GIL to make the results, so the progress thread must not run it."""
    bases, peers = _bases_and_peers(handle)
    step = _step_of(handle)
    starts, counts = (
        addresses(stack_bytes(step.peers * WORD)),
        words(stack_bytes(step.peers * WORD)),
    )
    staying, total = step.rows - words(bases[SCRATCH])[step.peers], 0
    for index in range(step.peers):
        counts[index] = staying
        if peers[index] != step.rank:
            place = _place_in(window.slot_for(handle, peers[index]), step.rank)
            if place < 0:
                py.operation_at(handle).sender = 1 + peers[index]
                return MISMATCH
            directory = window.payload_of(handle, peers[index]) + _bit_words(step.size) * WORD
            firsts, rows = words(directory + WORD), directory + (words(directory)[0] + 2) * WORD
            starts[index] = rows + firsts[place] * step.row_bytes
            counts[index] = firsts[place + 1] - firsts[place]
        total += counts[index]
    state = py.ensure_gil()
    target, by_rank = _make_results(handle, total)
    py.restore_gil(state)
    for rank in range(step.size if by_rank else 0):
        words(by_rank)[rank] = 0
    for index in range(step.peers if by_rank else 0):
        words(by_rank)[peers[index]], nbytes = counts[index], counts[index] * step.row_bytes
        if peers[index] == step.rank:
            source, dest = bases[FIRST_ARRAY], bases[FIRST_ARRAY + 1]
            _keep(step.row_bytes, source, target, staying, dest, (step.rank, step.rows))
        else:
            copy_bytes(target, starts[index], nbytes)
        target += nbytes
    return DONE
