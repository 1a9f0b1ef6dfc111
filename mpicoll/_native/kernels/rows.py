"""The rows of an `exchange`, on every route: sorting them by their rank, and copying them.

`sort` goes through `dest` once, and writes lists of row indices into the call's work space. Every
column is then copied by those lists, whatever its strides. The message for a peer holds its rows
of the first column, then those of the second, and so on.

The work space is a `row_layout.SortedRows`, followed by three lists of words:

    firsts   for each peer and for the end, how many rows leave for the peers before it
    order    the rows that stay, and then those that leave, by peer
    leavers  the rows that leave, in their old order
"""

from __future__ import annotations

from mpicoll._native import layout, row_layout
from mpicoll._native.kernels import blocking
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    c_ints,
    copy_bytes,
    helper,
    inlined,
    record_at,
    words,
)
from mpicoll._native.layout import COUNT_BITS, WORD
from mpicoll._native.word_types import Address, Arrays, Object, Pointer
from mpicoll._tuning import ROW_RUN_BYTES, ROWS_PER_PASS

sorted_at, _SORTED_BYTES = record_at(row_layout.SortedRows), layout.size_of(row_layout.SortedRows)
_ROW_MASK = (1 << COUNT_BITS) - 1


@helper
def firsts_of(work: Address) -> Address:
    return work + _SORTED_BYTES


@helper
def _order_of(work: Address) -> Address:
    return firsts_of(work) + (sorted_at(work).peers + 1) * WORD


@helper
def _leavers_of(work: Address) -> Address:
    return _order_of(work) + sorted_at(work).rows * WORD


@helper
def row_bytes(column: Object) -> int:
    nbytes = py.item_bytes(column)
    for axis in range(1, py.array_ndim(column)):
        nbytes *= py.array_shape(column)[axis]
    return nbytes


# Sorting


@inlined
def _rank_at(address: Address, item_bytes: int) -> int:
    """An unsigned rank that is far too large reads as negative, and is refused as that."""
    return words(address)[0] if item_bytes == WORD else c_ints(address)[0]


@inlined
def _partition(dest: Object, item_bytes: int, rank: int, work: Address) -> int:
    """Gives how many rows leave. Each is written to both lists, since a branch would mispredict."""
    start, stride, leaving = py.array_data(dest), py.array_strides(dest)[0], 0
    stayers, leavers = words(_order_of(work)), words(_leavers_of(work))
    for row in range(sorted_at(work).rows):
        stayers[row - leaving] = leavers[leaving] = row
        leaving += _rank_at(start + row * stride, item_bytes) != rank
    return leaving


@helper
def _place_among(peers: Pointer[int], count: int, rank: int) -> int:
    place, rest = 0, count
    while rest > 1:
        place += (rest >> 1) * (peers[place + (rest >> 1)] <= rank)
        rest -= rest >> 1
    return place if peers[place] == rank else -1


@helper
def sort(dest: Object, rank: int, size: int, peers: Address, count: int, work: Address) -> int:
    """A stable counting sort. Gives the first row whose rank is no peer, or -1.

    `dest` has integers of 4 or 8 bytes. `peers` holds `count` ranks in order, this one among them.
    It is not read if those are the whole group.
    """
    head, item_bytes = sorted_at(work), py.item_bytes(dest)
    head.rows, head.peers = py.array_shape(dest)[0], count
    if item_bytes == WORD:
        leaving = _partition(dest, WORD, rank, work)
    else:
        leaving = _partition(dest, 4, rank, work)
    head.leaving = leaving
    start, stride = py.array_data(dest), py.array_strides(dest)[0]
    firsts, leavers = words(firsts_of(work)), words(_leavers_of(work))
    for place in range(count + 1):
        firsts[place] = 0
    for index in range(leaving):
        own = _rank_at(start + leavers[index] * stride, item_bytes)
        place = own if count == size else _place_among(words(peers), count, own)
        if not 0 <= place < count:
            return leavers[index]
        leavers[index] |= place << COUNT_BITS
        firsts[place + 1] += 1
    # Each peer's cursor lies one entry on, and so ends as the first row of the next peer.
    before = 0
    for place in range(count):
        before, firsts[place + 1] = before + firsts[place + 1], before
    by_peer = words(_order_of(work) + (head.rows - leaving) * WORD)
    for index in range(leaving):
        place, row = leavers[index] >> COUNT_BITS, leavers[index] & _ROW_MASK
        by_peer[firsts[place + 1]] = row
        firsts[place + 1] += 1
    return -1


# Copying


@inlined
def _copy_rows(
    width: int,
    nbytes: int,
    target: Address,
    target_stride: int,
    source: Address,
    source_stride: int,
    indices: Address,
    count: int,
) -> None:
    """The row loop. A row longer than `width` takes a second copy, which overlaps the first."""
    for index in range(count):
        to, row = target + index * target_stride, source + words(indices)[index] * source_stride
        copy_bytes(to, row, width)
        if nbytes != width:
            copy_bytes(to + nbytes - width, row + nbytes - width, width)


@helper
def _copy_chunks(
    nbytes: int, to: Address, step: int, source: Address, stride: int, indices: Address, count: int
) -> None:
    """A copy of a constant width needs no call, so each range of sizes gets the loop compiled."""
    if nbytes == 8:
        _copy_rows(8, 8, to, step, source, stride, indices, count)
    elif nbytes == 4:
        _copy_rows(4, 4, to, step, source, stride, indices, count)
    elif nbytes == 1:
        _copy_rows(1, 1, to, step, source, stride, indices, count)
    elif nbytes > 128 or nbytes == 0:
        _copy_rows(nbytes, nbytes, to, step, source, stride, indices, count)
    elif nbytes >= 64:
        _copy_rows(64, nbytes, to, step, source, stride, indices, count)
    elif nbytes >= 32:
        _copy_rows(32, nbytes, to, step, source, stride, indices, count)
    elif nbytes >= 16:
        _copy_rows(16, nbytes, to, step, source, stride, indices, count)
    elif nbytes > 8:
        _copy_rows(8, nbytes, to, step, source, stride, indices, count)
    elif nbytes > 4:
        _copy_rows(4, nbytes, to, step, source, stride, indices, count)
    else:
        _copy_rows(2, nbytes, to, step, source, stride, indices, count)


@helper
def _take(target: Address, column: Object, indices: Address, count: int) -> None:
    """`column[indices]`, in C order. A row that is not contiguous is copied in chunks that are."""
    shape, strides = py.array_shape(column), py.array_strides(column)
    chunk_bytes, chunks, last = py.item_bytes(column), 1, py.array_ndim(column) - 1
    while last and (shape[last] == 1 or strides[last] == chunk_bytes):
        chunk_bytes, last = chunk_bytes * shape[last], last - 1
    for axis in range(1, last + 1):
        chunks *= shape[axis]
    step, first = chunks * chunk_bytes, 0
    while first < count:
        rows = count if chunks == 1 else min(count - first, ROWS_PER_PASS)
        for chunk in range(chunks):
            source, rest = py.array_data(column), chunk
            for axis in range(last, 0, -1):
                source, rest = source + rest % shape[axis] * strides[axis], rest // shape[axis]
            to = target + first * step + chunk * chunk_bytes
            _copy_chunks(chunk_bytes, to, step, source, strides[0], indices + first * WORD, rows)
        first += rows


@helper
def count_for(work: Address, place: int) -> int:
    """How many rows leave for the peer at that place."""
    return words(firsts_of(work))[place + 1] - words(firsts_of(work))[place]


@helper
def pack(columns: Object, column_count: int, work: Address, place: int, target: Address) -> Address:
    """Write a peer's message, and give its end. The columns are the first items of a tuple."""
    head, count = sorted_at(work), count_for(work, place)
    indices = _order_of(work) + (head.rows - head.leaving + words(firsts_of(work))[place]) * WORD
    for index in range(column_count if count else 0):
        column = py.items_of(columns)[index]
        _take(target, column, indices, count)
        target += count * row_bytes(column)
    return target


@helper
def keep(column: Object, work: Address, result: Object, first_row: int) -> None:
    """Copy the rows that stay. Where few leave, whole runs of them are copied at once."""
    head, nbytes = sorted_at(work), row_bytes(column)
    target, staying = py.array_data(result) + first_row * nbytes, head.rows - head.leaving
    if staying * nbytes < (head.leaving + 1) * ROW_RUN_BYTES or not py.is_c_ordered(column):
        _take(target, column, _order_of(work), staying)
        return
    source, leavers, start = py.array_data(column), words(_leavers_of(work)), 0
    for index in range(head.leaving + 1):
        end = leavers[index] & _ROW_MASK if index < head.leaving else head.rows
        copy_bytes(
            target + (start - index) * nbytes, source + start * nbytes, (end - start) * nbytes
        )
        start = end + 1


@helper
def unpack(message: Address, count: int, result: Object, first_row: int) -> Address:
    """Copy a column's rows from a message. Gives where those of the next column begin."""
    nbytes = row_bytes(result)
    blocking.copy(py.array_data(result) + first_row * nbytes, message, count * nbytes)
    return message + count * nbytes


# Where an exchange takes a round of counts, Python calls these between its two operations.


def sort_rows(arrays: Arrays, rank: int, size: int, mark: int) -> int:
    """With (dest, peers, work, counts, marked counts), of which it fills the last three."""
    work, count = py.data_of(arrays, 2), py.length_of(arrays, 3)
    bad_row = sort(py.items_of(arrays)[0], rank, size, py.data_of(arrays, 1), count, work)
    counts, marked = words(py.data_of(arrays, 3)), words(py.data_of(arrays, 4))
    for place in range(count):
        counts[place] = count_for(work, place)
        marked[place] = counts[place] | mark
    return bad_row


def pack_rows(arrays: Arrays) -> int:
    """With (*columns, work, messages)."""
    count = py.size_of(arrays) - 2
    work, target = py.data_of(arrays, count), py.data_of(arrays, count + 1)
    for place in range(sorted_at(work).peers):
        target = pack(arrays, count, work, place, target)
    return 0


def keep_rows(arrays: Arrays, first_row: int) -> int:
    """With (*columns, *results, work)."""
    count, items = py.size_of(arrays) // 2, py.items_of(arrays)
    for index in range(count):
        keep(items[index], py.data_of(arrays, 2 * count), items[count + index], first_row)
    return 0


def unpack_rows(arrays: Arrays, own_place: int) -> int:
    """With (*results, messages, the count from each peer). This rank's own has no message."""
    count, first_row = py.size_of(arrays) - 2, 0
    message, counts = py.data_of(arrays, count), words(py.data_of(arrays, count + 1))
    for place in range(py.length_of(arrays, count + 1)):
        for index in range(count if place != own_place else 0):
            message = unpack(message, counts[place], py.items_of(arrays)[index], first_row)
        first_row += counts[place]
    return 0
