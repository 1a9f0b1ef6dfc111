"""Digests by which ranks compare their calls.

They are linear in the numbers that they cover. So a rank whose plan has Lengths for those numbers
gets the same digest as one whose plan has them fixed.
"""

from __future__ import annotations

import hashlib
import re
from array import array
from collections.abc import Sequence

from mpicoll._model.lengths import pieces_of, wrapped

_NUMBER = re.compile(r"(-?[0-9]+)")


def weighted_sum(seed: str, numbers: Sequence[int]) -> int:
    """Its weights are odd, so a change in a single number always shows."""
    weights = array("q", hashlib.shake_128(seed.encode()).digest(8 * len(numbers)))
    total: int = wrapped(sum(n * (weight | 1) for n, weight in zip(numbers, weights, strict=True)))
    return total


def digest_of_text(text: str) -> int:
    pieces = []
    for piece in pieces_of(text):
        pieces += _NUMBER.split(piece) if isinstance(piece, str) else [piece]
    numbers = [int(number) if isinstance(number, str) else number for number in pieces[1::2]]
    return weighted_sum("\0".join(pieces[::2]), [1, *numbers])
