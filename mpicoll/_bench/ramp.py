"""Inputs whose values on any rank are known without asking it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mpicoll._mpi import MPI

# Primes, so that a misplaced piece shows. bfloat16 still holds their sum exactly.
_PERIOD, _OFFSETS = 127, 101


class Ramp:
    """`array` holds small whole numbers that differ by position, rank and version."""

    def __init__(self, shape: tuple[int, ...], dtype: Any) -> None:
        self.rank, self.ranks = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        self.array = np.empty(shape, dtype)
        self._period = np.arange(min(_PERIOD, math.prod(shape)))

    @classmethod
    def of_bytes(cls, nbytes: int, dtype: Any, pieces: int = 1) -> Ramp:
        """One-dimensional, and rounded up to `pieces` equal pieces of whole elements."""
        return cls((pieces * math.ceil(nbytes / (pieces * np.dtype(dtype).itemsize)),), dtype)

    def rewrite(self, version: int) -> None:
        self._fill(self.array, self._period + _offset(self.rank, version))

    def on_rank(self, rank: int, version: int, part: slice = slice(None)) -> np.ndarray:
        """That rank's array, or a part of it along axis 0."""
        rows, inner = range(len(self.array))[part], self.array.shape[1:]
        period = np.roll(self._period, -rows.start * math.prod(inner))
        out = np.empty((len(rows), *inner), self.array.dtype)
        return self._fill(out, period + _offset(rank, version))

    def rows(self, rank: int, version: int, indices: np.ndarray) -> np.ndarray:
        """Chosen rows of that rank's two-dimensional array."""
        width = self.array.shape[1]
        positions = indices[:, None] * width + np.arange(width)
        values: np.ndarray = positions % _PERIOD + _offset(rank, version)
        return values.astype(self.array.dtype)

    def total(self, version: int) -> np.ndarray:
        """The sum over all ranks."""
        offsets = sum(_offset(rank, version) for rank in range(self.ranks))
        return self._fill(np.empty_like(self.array), self.ranks * self._period + offsets)

    @staticmethod
    def _fill(out: np.ndarray, period: np.ndarray) -> np.ndarray:
        # Short copies use ordinary stores, which leave the input in the cache as a computation
        # would. They also need no second array, which would push it out again.
        flat, values = out.reshape(-1), period.astype(out.dtype)
        whole = flat.size - flat.size % values.size
        flat[:whole].reshape(-1, values.size)[...] = values
        flat[whole:] = values[: flat.size - whole]
        return out


def _offset(rank: int, version: int) -> int:
    return (7 * rank + version) % _OFFSETS
