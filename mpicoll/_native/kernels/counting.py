"""The last step of a round of counts. `_calls.count_round` describes that."""

from __future__ import annotations

from mpicoll._native.kernels.intrinsics import words
from mpicoll._native.layout import COUNT_BITS
from mpicoll._native.word_types import Address


def unmark(counts: Address, size: int, mark: int) -> int:
    """Take the mark off the counts. Those that had another become negative."""
    for rank in range(size):
        count = words(counts)[rank] ^ mark
        words(counts)[rank] = -1 if count >> COUNT_BITS else count
    return 0
