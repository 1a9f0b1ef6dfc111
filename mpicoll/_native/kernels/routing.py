"""A stable counting sort of rows by their destination rank."""

from __future__ import annotations

from mpicoll._native.kernels.intrinsics import copy_bytes, data_of, helper, words
from mpicoll._native.layout import WORD, Arrays

_LONGEST_WORD_LOOP = 16 * WORD  # for longer rows a call to memcpy pays


def count_rows(arrays: Arrays, rows: int, size: int) -> int:
    """With arrays (dest, counts): returns the first row whose rank is out of range, or -1."""
    dest, counts = words(data_of(arrays, 0)), words(data_of(arrays, 1))
    for row in range(rows):
        if not 0 <= dest[row] < size:
            return row
        counts[dest[row]] += 1
    return -1


@helper
def _copy_row(target: int, source: int, nbytes: int) -> None:
    if nbytes == 4:
        copy_bytes(target, source, 4)
    elif nbytes % WORD or nbytes > _LONGEST_WORD_LOOP:
        copy_bytes(target, source, nbytes)
    else:
        for index in range(_LONGEST_WORD_LOOP // WORD):  # a constant bound unrolls
            if index * WORD == nbytes:
                break
            copy_bytes(target + index * WORD, source + index * WORD, WORD)


def sort_rows(arrays: Arrays, rows: int, row_bytes: int) -> int:
    """With arrays (dest, first row of each rank, source, target). Advances the first rows."""
    dest, cursors = words(data_of(arrays, 0)), words(data_of(arrays, 1))
    source, target = data_of(arrays, 2), data_of(arrays, 3)
    for row in range(rows):
        place = cursors[dest[row]]
        cursors[dest[row]] = place + 1
        _copy_row(target + place * row_bytes, source + row * row_bytes, row_bytes)
    return 0
