"""A stable counting sort of rows by their destination rank, and the counts that go with it."""

from __future__ import annotations

from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    addresses,
    c_ints,
    copy_bytes,
    helper,
    inlined,
    stack_bytes,
    words,
)
from mpicoll._native.layout import COUNT_BITS, SCRATCH, WORD
from mpicoll._native.word_types import (
    Address,
    Arrays,
    Object,
)

_FEW_RANKS = 8  # a vectorised pass for each of so many beats one pass that counts for all
_BLOCK_ROWS = 1024


@helper
def _count(arrays: Object, mark: int) -> int:
    dest, counts = words(py.data_of(arrays, 0)), words(py.data_of(arrays, 1))
    rows, size = py.length_of(arrays, 0), py.length_of(arrays, 1)
    beyond = 0
    for row in range(rows):
        beyond |= dest[row] | (size - 1 - dest[row])
    for row in range(rows if beyond < 0 else 0):
        if not 0 <= dest[row] < size:
            return row
    for rank in range(size):
        total = 0
        for row in range(rows if size <= _FEW_RANKS else 0):
            total += dest[row] == rank
        counts[rank] = total
    for row in range(rows if size > _FEW_RANKS else 0):
        counts[dest[row]] += 1
    for rank in range(size):
        words(py.data_of(arrays, 2))[rank] = counts[rank] | mark
    return -1


def count_rows(arrays: Arrays, mark: int) -> int:
    """With arrays (dest, counts, marked counts). Returns the first row with a bad rank, or -1."""
    return _count(arrays, mark)


def count_among(arrays: Arrays, mark: int) -> int:
    """Likewise with (places, counts, marked counts, dest, sorted ranks), by place among those."""
    dest, ranks = words(py.data_of(arrays, 3)), words(py.data_of(arrays, 4))
    places, count = words(py.data_of(arrays, 0)), py.length_of(arrays, 4)
    for row in range(py.length_of(arrays, 0)):
        place, rest = 0, count
        while rest > 1:
            place += rest // 2 * (ranks[place + rest // 2] <= dest[row])
            rest -= rest // 2
        if ranks[place] != dest[row]:
            return row
        places[row] = place
    return _count(arrays, mark)


def unmark(counts: Address, size: int, mark: int) -> int:
    """Take the mark off the counts of a round. Those that had another become negative."""
    for rank in range(size):
        count = words(counts)[rank] ^ mark
        words(counts)[rank] = -1 if count >> COUNT_BITS else count
    return 0


@inlined
def _move_rows(
    source: Address, dest: Address, rows: int, row_bytes: int, rank: int, cursors: Address
) -> None:
    """Most rows of a simulation stay. Their loop has no branch, and its cursor is a register.

    It writes every row at that cursor, where the next one that stays overwrites one that leaves.
    """
    leavers, own, last_staying = (
        words(cursors - _BLOCK_ROWS * WORD),
        addresses(cursors)[rank],
        rows - 1,
    )
    while last_staying >= 0 and words(dest)[last_staying] != rank:
        last_staying -= 1
    for first in range(0, rows, _BLOCK_ROWS):
        end, leaving = min(first + _BLOCK_ROWS, rows), 0
        for row in range(first, min(end, last_staying + 1)):
            copy_bytes(own, source + row * row_bytes, row_bytes)
            leavers[leaving], leaves = row, int(words(dest)[row] != rank)
            leaving += leaves
            own += (leaves - 1) & row_bytes
        for row in range(max(first, last_staying + 1), end):
            leavers[leaving] = row
            leaving += 1
        for index in range(leaving):
            peer = words(dest)[leavers[index]]
            copy_bytes(addresses(cursors)[peer], source + leavers[index] * row_bytes, row_bytes)
            addresses(cursors)[peer] += row_bytes


def route(
    source: Address,
    dest: Address,
    rows: int,
    row_bytes: int,
    rank: int,
    size: int,
    places: Address,
    bases: Address,
) -> int:
    """`places` holds a base and an offset for the rows of each rank."""
    cursors = stack_bytes((_BLOCK_ROWS + size) * WORD) + _BLOCK_ROWS * WORD
    for peer in range(size):
        addresses(cursors)[peer] = (
            addresses(bases)[words(places)[2 * peer]] + words(places)[2 * peer + 1]
        )
    # A copy of a constant size needs no call.
    if row_bytes == 4:
        _move_rows(source, dest, rows, 4, rank, cursors)
    elif row_bytes == 8:
        _move_rows(source, dest, rows, 8, rank, cursors)
    elif row_bytes == 12:
        _move_rows(source, dest, rows, 12, rank, cursors)
    elif row_bytes == 16:
        _move_rows(source, dest, rows, 16, rank, cursors)
    elif row_bytes == 24:
        _move_rows(source, dest, rows, 24, rank, cursors)
    elif row_bytes == 32:
        _move_rows(source, dest, rows, 32, rank, cursors)
    elif row_bytes == 48:
        _move_rows(source, dest, rows, 48, rank, cursors)
    else:
        for row in range(rows):
            peer = words(dest)[row]
            copy_bytes(addresses(cursors)[peer], source + row * row_bytes, row_bytes)
            addresses(cursors)[peer] += row_bytes
    return 0


def tabulate(
    sent: Address, received: Address, size: int, row_bytes: int, places: Address, ints: Address
) -> int:
    """From a count for each rank: the `places` of `route` from SCRATCH, and MPI's four arrays."""
    table, sent_before, received_before = c_ints(ints), 0, 0
    for rank in range(size):
        words(places)[2 * rank], words(places)[2 * rank + 1] = SCRATCH, sent_before * row_bytes
        table[rank], table[size + rank] = words(sent)[rank], sent_before
        table[2 * size + rank], table[3 * size + rank] = words(received)[rank], received_before
        sent_before += words(sent)[rank]
        received_before += words(received)[rank]
    return 0
