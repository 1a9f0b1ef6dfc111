"""Sorting a few words where they lie, and searching them. Neither allocates."""

from __future__ import annotations

from mpicoll._native.kernels.intrinsics import helper, words
from mpicoll._native.word_types import Address


@helper
def _sift_down(start: Address, parent: int, count: int) -> None:
    heap = words(start)
    while 2 * parent + 1 < count:
        child = 2 * parent + 1
        if child + 1 < count and heap[child + 1] > heap[child]:
            child += 1
        if heap[parent] >= heap[child]:
            return
        heap[parent], heap[child] = heap[child], heap[parent]
        parent = child


@helper
def sort(start: Address, count: int) -> None:
    """A heapsort, into ascending order."""
    heap = words(start)
    for parent in range(count // 2 - 1, -1, -1):
        _sift_down(start, parent, count)
    for last in range(count - 1, 0, -1):
        heap[0], heap[last] = heap[last], heap[0]
        _sift_down(start, 0, last)


@helper
def count_below(start: Address, count: int, limit: int) -> int:
    """How many of the sorted words are less than `limit`."""
    low, high = 0, count
    while low < high:
        middle = (low + high) // 2
        if words(start)[middle] < limit:
            low = middle + 1
        else:
            high = middle
    return low
