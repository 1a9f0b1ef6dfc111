"""A stable counting sort of rows by their destination rank, and the counts that go with it."""

from __future__ import annotations

from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import copy_bytes, inlined, stack_bytes, words
from mpicoll._native.layout import COUNT_BITS, WORD, Arrays

_TALLIES = 4  # so that neighbouring rows for one rank do not wait for each other


def count_rows(arrays: Arrays, mark: int) -> int:
    """With arrays (dest, counts, marked counts). Returns the first row with a bad rank, or -1."""
    dest, counts = words(py.data_of(arrays, 0)), words(py.data_of(arrays, 1))
    rows, size = py.length_of(arrays, 0), py.length_of(arrays, 1)
    tallies, beyond = words(stack_bytes(_TALLIES * size * WORD)), 0
    for row in range(rows):
        beyond |= dest[row] | (size - 1 - dest[row])
    for row in range(rows if beyond < 0 else 0):
        if not 0 <= dest[row] < size:
            return row
    for index in range(_TALLIES * size):
        tallies[index] = 0
    for group in range(rows // _TALLIES):
        for tally in range(_TALLIES):
            tallies[dest[group * _TALLIES + tally] * _TALLIES + tally] += 1
    for row in range(rows - rows % _TALLIES, rows):
        tallies[dest[row] * _TALLIES] += 1
    for rank in range(size):
        counts[rank] = 0
        for tally in range(_TALLIES):
            counts[rank] += tallies[rank * _TALLIES + tally]
        words(py.data_of(arrays, 2))[rank] = counts[rank] | mark
    return -1


def unmark(counts: int, size: int, mark: int) -> int:
    """Take the mark off the counts of a round. Those that had another become negative."""
    for rank in range(size):
        count = words(counts)[rank] ^ mark
        words(counts)[rank] = -1 if count >> COUNT_BITS else count
    return 0


@inlined
def _move_rows(source: int, dest: int, rows: int, row_bytes: int, cursors: int) -> None:
    for row in range(rows):
        rank = words(dest)[row]
        place = words(cursors)[rank]
        words(cursors)[rank] = place + row_bytes
        copy_bytes(place, source + row * row_bytes, row_bytes)


def route(
    source: int, dest: int, rows: int, row_bytes: int, size: int, places: int, bases: int
) -> int:
    """`places` holds a base and an offset for the rows of each rank."""
    cursors = stack_bytes(size * WORD)
    for rank in range(size):
        words(cursors)[rank] = words(bases)[words(places)[2 * rank]] + words(places)[2 * rank + 1]
    # A copy of a constant size needs no call.
    if row_bytes == 4:
        _move_rows(source, dest, rows, 4, cursors)
    elif row_bytes == 8:
        _move_rows(source, dest, rows, 8, cursors)
    elif row_bytes == 12:
        _move_rows(source, dest, rows, 12, cursors)
    elif row_bytes == 16:
        _move_rows(source, dest, rows, 16, cursors)
    elif row_bytes == 24:
        _move_rows(source, dest, rows, 24, cursors)
    elif row_bytes == 32:
        _move_rows(source, dest, rows, 32, cursors)
    elif row_bytes == 48:
        _move_rows(source, dest, rows, 48, cursors)
    else:
        _move_rows(source, dest, rows, row_bytes, cursors)
    return 0
