"""A stable counting sort of rows by their destination rank."""

from __future__ import annotations

from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import copy_bytes, helper, stack_bytes, words
from mpicoll._native.layout import WORD, Arrays

_LONGEST_WORD_LOOP = 16 * WORD  # for longer rows a call to memcpy pays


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


def sort_rows(arrays: Arrays, mark: int) -> int:
    """With arrays (dest, counts, *sources, *targets). Each count is written with `mark` added.

    Returns the first row whose rank is out of range, or -1.
    """
    dest, counts = words(py.data_of(arrays, 0)), words(py.data_of(arrays, 1))
    rows, size = (
        py.array_shape(py.items_of(arrays)[0])[0],
        py.array_shape(py.items_of(arrays)[1])[0],
    )
    cursors, fields = words(stack_bytes(size * WORD)), py.size_of(arrays) // 2 - 1
    for rank in range(size):
        counts[rank] = 0
    for row in range(rows):
        if not 0 <= dest[row] < size:
            return row
        counts[dest[row]] += 1
    for field in range(2, 2 + fields):
        source, target = py.data_of(arrays, field), py.items_of(arrays)[field + fields]
        row_bytes, place = py.array_strides(target)[0], py.array_data(target)
        for axis in range(py.array_ndim(target)):  # the strides of an empty array mean nothing
            row_bytes *= py.array_shape(target)[axis] != 0
        for rank in range(size):
            cursors[rank] = place
            place += counts[rank] * row_bytes
        for row in range(rows):
            place = cursors[dest[row]]
            cursors[dest[row]] = place + row_bytes
            _copy_row(place, source + row * row_bytes, row_bytes)
    for rank in range(size):
        counts[rank] += mark
    return -1
