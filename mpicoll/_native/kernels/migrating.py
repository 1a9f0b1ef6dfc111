"""`exchange` as one operation: the rows that leave travel with their counts.

The inputs are the columns and then `dest`, and SCRATCH is the work space of the module `rows`.

A slot has a bit for each of its owner's peers on the node. The payload keeps room for those, since
a small one lies there too. Then come the number of such peers, the first row for each and the end,
and their messages. `row_messages` takes the rows for other nodes there.
"""

from __future__ import annotations

from mpicoll._native import layout, records, row_layout
from mpicoll._native.kernels import blocking, buffers, results, rows, window
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    addresses,
    helper,
    record_at,
    stack_bytes,
    words,
)
from mpicoll._native.layout import DONE, INLINE_OFFSET, MISMATCH, SCRATCH, SEND, SLOT, TABLE, WORD
from mpicoll._native.row_layout import FAR, ROW_UNIT_BYTES
from mpicoll._native.sharing import InKernel
from mpicoll._native.word_types import NO_ADDRESS, NULL, Address, Object

_NEEDS_BYTES = layout.size_of(layout.Needs)
_migrate_at, _MIGRATE_BYTES = record_at(row_layout.Migrate), layout.size_of(row_layout.Migrate)
_route_at, _ROUTE_BYTES = record_at(row_layout.RowRoute), layout.size_of(row_layout.RowRoute)
head_at, _HEAD_BYTES = record_at(row_layout.RowHead), layout.size_of(row_layout.RowHead)


@helper
def base_of(handle: Object, base: int) -> Address:
    return addresses(py.operation_at(handle).bases)[base]


@helper
def step_of(handle: Object) -> row_layout.Migrate:
    return _migrate_at(base_of(handle, TABLE) + _NEEDS_BYTES)


@helper
def peers_of(handle: Object) -> Address:
    return base_of(handle, TABLE) + _NEEDS_BYTES + _MIGRATE_BYTES


@helper
def route_of(handle: Object, place: int) -> row_layout.RowRoute:
    return _route_at(peers_of(handle) + step_of(handle).peers * WORD + place * _ROUTE_BYTES)


@helper
def _bit_words(handle: Object) -> int:
    return (_channel(handle).local_size + 63) >> 6


@helper
def _channel(handle: Object) -> records.ChannelRecord[InKernel]:
    return py.channel_at(window.channel_of(handle))


@helper
def keep_buffer(handle: Object, index: int, nbytes: int) -> Address:
    """Make one of the two arrays of `row_messages`. It needs the GIL, and gives 0 if it raises."""
    operation, length = py.operation_at(handle), stack_bytes(WORD)
    words(length)[0] = nbytes
    array = buffers.new_array(py.runtime().uint8_dtype, 1, length, nbytes)
    kept = py.new_tuple(index + 1) if array else NULL
    if not kept:
        py.release(array)
        return NO_ADDRESS
    py.items_of(kept)[0] = py.retained(py.items_of(operation.outputs)[0]) if index else array
    py.items_of(kept)[index] = array
    earlier, operation.outputs = operation.outputs, kept
    py.release(earlier)
    return py.array_data(array)


def inspect(handle: Object, unused: Object) -> int:
    """Sort the rows, and so find the size of the payload and of the messages."""
    step, work = step_of(handle), base_of(handle, SCRATCH)
    dest = py.items_of(py.operation_at(handle).inputs)[step.columns]
    bad_row = rows.sort(dest, step.rank, step.size, peers_of(handle), step.peers, work)
    if bad_row >= 0:
        number = py.new_int(bad_row)
        if number:
            py.release(py.call_with(py.upcalls().refuse_destination, 2, handle, number))
        py.release(number)
        return 0
    near_bytes, far_bytes = (_bit_words(handle) + 2) * WORD, 0
    for place in range(step.peers):
        nbytes = rows.count_for(work, place) * step.row_bytes
        if route_of(handle, place).local_rank == FAR:
            far_bytes += _HEAD_BYTES + nbytes
        else:
            near_bytes += WORD + nbytes
    py.operation_at(handle).payload_bytes = near_bytes
    # A send is rounded up to a whole unit, so the last reaches beyond its rows.
    return not far_bytes or keep_buffer(handle, 0, far_bytes + ROW_UNIT_BYTES) != 0


def pack(handle: Object, fields: Address) -> int:
    step, operation, work = step_of(handle), py.operation_at(handle), base_of(handle, SCRATCH)
    bits, near = words(base_of(handle, SLOT)), 0
    for index in range(_bit_words(handle)):
        bits[index] = 0
    for place in range(step.peers):
        local_rank = route_of(handle, place).local_rank
        if local_rank != FAR:
            bits[local_rank >> 6] |= 1 << (local_rank & 63)
            near += 1
    directory = base_of(handle, SEND) + _bit_words(handle) * WORD
    words(directory)[0], words(directory)[1], entry = near, 0, 1
    message = directory + (near + 2) * WORD
    outbox = py.data_of(operation.outputs, 0) if near < step.peers else NO_ADDRESS
    for place in range(step.peers):
        route, count = route_of(handle, place), rows.count_for(work, place)
        if route.local_rank == FAR:
            head = head_at(work + route.head)
            head.rows, head.data = count, outbox + _HEAD_BYTES
            outbox = rows.pack(operation.inputs, step.columns, work, place, head.data)
        else:
            message = rows.pack(operation.inputs, step.columns, work, place, message)
            words(directory)[entry + 1] = words(directory)[entry] + count
            entry += 1
    return DONE


@helper
def _place_in(slot: Address, rank: int) -> int:
    """That of a local rank among the peers of the slot's owner, or -1."""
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
    step, columns = step_of(handle), py.items_of(py.operation_at(handle).inputs)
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
    step, peers = step_of(handle), words(peers_of(handle))
    columns = py.items_of(py.operation_at(handle).inputs)
    by_rank, first_row = words(py.array_data(_result(handle, step.columns))), 0
    for rank in range(step.size):
        by_rank[rank] = 0
    for place in range(step.peers):
        message, count = addresses(messages)[place], words(counts)[place]
        for index in range(step.columns if count else 0):
            if peers[place] == step.rank:
                rows.keep(
                    columns[index], base_of(handle, SCRATCH), _result(handle, index), first_row
                )
            else:
                message = rows.unpack(message, count, _result(handle, index), first_row)
        by_rank[peers[place]] = count
        first_row += count


def collect(handle: Object, fields: Address) -> int:
    step, peers = step_of(handle), words(peers_of(handle))
    messages, counts = stack_bytes(step.peers * WORD), stack_bytes(step.peers * WORD)
    own = rows.sorted_at(base_of(handle, SCRATCH))
    staying, length, borrowed = own.rows - own.leaving, 0, 0
    for index in range(step.peers):
        words(counts)[index] = staying
        route = route_of(handle, index)
        if route.local_rank == FAR:
            head = head_at(base_of(handle, SCRATCH) + route.inbox)
            addresses(messages)[index], words(counts)[index] = head.data, head.rows
        elif peers[index] != step.rank:
            place = _place_in(
                window.slot_for(handle, route.local_rank), _channel(handle).local_rank
            )
            if place < 0:
                py.operation_at(handle).sender = 1 + peers[index]
                return MISMATCH
            directory = window.payload_of(handle, route.local_rank) + _bit_words(handle) * WORD
            firsts, start = words(directory + WORD), directory + (words(directory)[0] + 2) * WORD
            addresses(messages)[index] = start + firsts[place] * step.row_bytes
            words(counts)[index] = firsts[place + 1] - firsts[place]
            borrowed += words(counts)[index]
        length += words(counts)[index]
    state = py.ensure_gil()
    blocking.announce_read(borrowed * step.row_bytes)
    is_made = _make_results(handle, length)
    py.restore_gil(state)
    if is_made:
        _fill_results(handle, messages, counts)
    return DONE
