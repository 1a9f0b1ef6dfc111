"""Turning values and indices into the entries that all_reduce_loc reduces, and back."""

from __future__ import annotations

from collections.abc import Callable

from numba import float64, int64, types

from mpicoll._native.kernels.elements import element
from mpicoll._native.kernels.intrinsics import copy_bytes, helper, pointer_to, reinterpret, words
from mpicoll._native.kernels.objects import data_of
from mpicoll._native.layout import WORD, Arrays

_ENTRY_BYTES, _HIGHEST, _LOWEST = 3 * WORD, 2**63 - 1, -(2**63)
_bits_of = reinterpret(float64, int64)


def pack(op: str, dtype: str) -> Callable[..., int]:
    """The smallest key marks the winner, so one reduction serves every op and dtype."""
    kind, lowest = element(dtype), op == "min"
    read, widen, item_bytes = pointer_to(kind.stored), kind.widen, kind.nbytes
    bias, flip = _LOWEST if dtype == "uint64" else 0, 0 if lowest else -1

    def float_key(value: float) -> int:
        magnitude = _bits_of(float64(value)) & _HIGHEST  # ordered like the absolute values
        return _LOWEST if value != value else -magnitude if (value < 0) == lowest else magnitude

    is_float = isinstance(kind.working, types.Float)
    key_of = helper(float_key if is_float else lambda value: int64(value) ^ bias ^ flip)

    def kernel(arrays: Arrays, count: int, index_step: int) -> int:
        """With arrays (values, indices, entries)."""
        values, indices = data_of(arrays, 0), words(data_of(arrays, 1))
        for at in range(count):
            entry = data_of(arrays, 2) + at * _ENTRY_BYTES
            words(entry)[0] = key_of(widen(read(values)[at]))
            words(entry)[1], words(entry)[2] = indices[at * index_step], 0
            copy_bytes(entry + 2 * WORD, values + at * item_bytes, item_bytes)
        return 0

    return kernel


def unpack(entries: int, values: int, indices: int, count: int, item_bytes: int) -> int:
    for at in range(count):
        entry = entries + at * _ENTRY_BYTES
        words(indices)[at] = words(entry)[1]
        copy_bytes(values + at * item_bytes, entry + 2 * WORD, item_bytes)
    return 0
