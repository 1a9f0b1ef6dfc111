"""`exchange` on the window, as one operation: the rows that leave travel with their counts.

The inputs are the columns and then `dest`, and SCRATCH is the work space of the module `rows`.

A slot has a bit for each of its owner's peers. The payload keeps room for those, since a small one
lies there too. Then come the number of peers, the first row for each and the end, and the messages.
"""

from __future__ import annotations

from mpicoll._native import layout
from mpicoll._native.kernels import blocking, buffers, results, rows, window
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    addresses,
    copy_bytes,
    helper,
    record_at,
    stack_bytes,
    words,
)
from mpicoll._native.layout import DONE, INLINE_OFFSET, MISMATCH, SCRATCH, SEND, SLOT, TABLE, WORD
from mpicoll._native.word_types import NO_ADDRESS, NULL, Address, Object

_NEEDS_BYTES = layout.size_of(layout.Needs)
_migrate_at, _MIGRATE_BYTES = record_at(layout.Migrate), layout.size_of(layout.Migrate)


@helper
def _base(handle: Object, base: int) -> Address:
    return addresses(py.operation_at(handle).bases)[base]


@helper
def _step_of(handle: Object) -> layout.Migrate:
    return _migrate_at(_base(handle, TABLE) + _NEEDS_BYTES)


@helper
def _peers_of(handle: Object) -> Address:
    return _base(handle, TABLE) + _NEEDS_BYTES + _MIGRATE_BYTES


@helper
def _bit_words(size: int) -> int:
    return (size + 63) >> 6


def inspect(handle: Object, unused: Object) -> int:
    """Sort the rows, and so find the size of the payload."""
    step, work = _step_of(handle), _base(handle, SCRATCH)
    dest = py.items_of(py.operation_at(handle).inputs)[step.columns]
    bad_row = rows.sort(dest, step.rank, step.size, _peers_of(handle), step.peers, work)
    if bad_row >= 0:
        number = py.new_int(bad_row)
        if number:
            py.release(py.call_with(py.upcalls().refuse_destination, 2, handle, number))
        py.release(number)
        return 0
    head_bytes = (_bit_words(step.size) + step.peers + 2) * WORD
    nbytes = head_bytes + rows.sorted_at(work).leaving * step.row_bytes
    py.operation_at(handle).payload_bytes = nbytes
    return 1


def pack(handle: Object, fields: Address) -> int:
    step, peers, work = _step_of(handle), words(_peers_of(handle)), _base(handle, SCRATCH)
    bits = words(_base(handle, SLOT))
    for index in range(_bit_words(step.size)):
        bits[index] = 0
    for place in range(step.peers):
        bits[peers[place] >> 6] |= 1 << (peers[place] & 63)
    directory = _base(handle, SEND) + _bit_words(step.size) * WORD
    words(directory)[0] = step.peers
    copy_bytes(directory + WORD, rows.firsts_of(work), (step.peers + 1) * WORD)
    messages = directory + (step.peers + 2) * WORD
    rows.pack(py.operation_at(handle).inputs, step.columns, work, messages)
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
def _new_result(dtype: Object, ndim: int, model: Address, length: int, row_bytes: int) -> Object:
    """A lazy array with the shape at `model`, but of another length."""
    shape = stack_bytes(ndim * WORD)
    for axis in range(ndim):
        words(shape)[axis] = words(model)[axis] if axis else length
    array = buffers.new_array(dtype, ndim, shape, length * row_bytes)
    lazy = results.new_lazy(py.runtime().lazy_type, array, py.none()) if array else NULL
    py.release(array)
    return lazy


@helper
def _make_results(handle: Object, length: int) -> bool:
    """Make `found` a lazy result for each column, and one for the counts."""
    step, columns = _step_of(handle), py.items_of(py.operation_at(handle).inputs)
    found = py.new_tuple(step.columns + 1)
    lazy = found
    for index in range(step.columns):
        if lazy:
            column = columns[index]
            dtype, ndim, shape = py.array_dtype(column), py.array_ndim(column), py.shape_of(column)
            lazy = _new_result(dtype, ndim, shape, length, rows.row_bytes(column))
            py.items_of(found)[index] = lazy
    if lazy:
        lazy = _new_result(py.runtime().int64_dtype, 1, NO_ADDRESS, step.size, WORD)
        py.items_of(found)[step.columns] = lazy
    return blocking.deliver(handle, found, lazy != NULL)


@helper
def _result(handle: Object, index: int) -> Object:
    return py.array_slot(py.items_of(py.operation_at(handle).found)[index])[0]


@helper
def _fill_results(handle: Object, messages: Address, counts: Address) -> None:
    step, peers = _step_of(handle), words(_peers_of(handle))
    columns = py.items_of(py.operation_at(handle).inputs)
    by_rank, first_row = words(py.array_data(_result(handle, step.columns))), 0
    for rank in range(step.size):
        by_rank[rank] = 0
    for place in range(step.peers):
        message, count = addresses(messages)[place], words(counts)[place]
        for index in range(step.columns if count else 0):
            if peers[place] == step.rank:
                rows.keep(columns[index], _base(handle, SCRATCH), _result(handle, index), first_row)
            else:
                message = rows.unpack(message, count, _result(handle, index), first_row)
        by_rank[peers[place]] = count
        first_row += count


def collect(handle: Object, fields: Address) -> int:
    step, peers = _step_of(handle), words(_peers_of(handle))
    messages, counts = stack_bytes(step.peers * WORD), stack_bytes(step.peers * WORD)
    own = rows.sorted_at(_base(handle, SCRATCH))
    staying, arriving = own.rows - own.leaving, 0
    for index in range(step.peers):
        words(counts)[index] = staying
        if peers[index] != step.rank:
            place = _place_in(window.slot_for(handle, peers[index]), step.rank)
            if place < 0:
                py.operation_at(handle).sender = 1 + peers[index]
                return MISMATCH
            directory = window.payload_of(handle, peers[index]) + _bit_words(step.size) * WORD
            firsts, start = words(directory + WORD), directory + (words(directory)[0] + 2) * WORD
            addresses(messages)[index] = start + firsts[place] * step.row_bytes
            words(counts)[index] = firsts[place + 1] - firsts[place]
            arriving += words(counts)[index]
    state = py.ensure_gil()
    blocking.announce_read(arriving * step.row_bytes)
    is_made = _make_results(handle, staying + arriving)
    py.restore_gil(state)
    if is_made:
        _fill_results(handle, messages, counts)
    return DONE
