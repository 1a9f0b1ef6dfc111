"""Finding the inputs of a list that another array's `out` might overwrite."""

from __future__ import annotations

import bisect
from collections.abc import Sequence

import numpy as np

#: Up to so many outputs are compared cell by cell, which spares interleaved fields their copies.
_FEW_OUTS = 16


def _bounds(array: np.ndarray) -> tuple[int, int]:
    """The range of addresses that it spans."""
    if not array.size:
        return 0, 0
    start: int = array.__array_interface__["data"][0]
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    before, after = sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
    return start + before, start + after + array.itemsize


class Outs:
    """Those of one call. A question takes a time that grows with the logarithm of their number."""

    def __init__(self, outs: Sequence[np.ndarray]) -> None:
        self._outs = outs
        self._bounds = [] if len(outs) <= _FEW_OUTS else list(map(_bounds, outs))
        self._lows = sorted(low for low, _ in self._bounds)
        self._highs = sorted(high for _, high in self._bounds)

    def may_overwrite(self, array: np.ndarray, own: Sequence[int]) -> bool:
        """Whether any does but those at the indices `own`."""
        if not self._bounds:
            others = (out for at, out in enumerate(self._outs) if at not in own)
            return any(np.shares_memory(array, out) for out in others)
        low, high = _bounds(array)
        meeting = bisect.bisect_left(self._lows, high) - bisect.bisect_right(self._highs, low)
        return meeting > sum(self._bounds[at][0] < high and low < self._bounds[at][1] for at in own)
