"""Turning values and indices into the entries that all_reduce_loc reduces, and back."""

from __future__ import annotations

from collections.abc import Callable

from numba import float64, int64, types

from mpicoll._native.kernels.elements import NOT_A_TIME, element
from mpicoll._native.kernels.intrinsics import (
    copy_bytes,
    helper,
    pointer_to,
    reinterpret,
    words,
)
from mpicoll._native.layout import WORD
from mpicoll._native.word_types import Address

_ENTRY_BYTES, _HIGHEST, _LOWEST = 3 * WORD, 2**63 - 1, -(2**63)
_bits_of = reinterpret(float64, int64)


@helper
def _stride(layout: Address, back: int) -> int:
    """Along an axis that is counted from the last. A missing or single one is broadcast."""
    ndim = words(layout)[0]
    return words(layout)[2 * ndim - back] if back < ndim and words(layout)[ndim - back] != 1 else 0


def pack(op: str, value_type: str, index_type: str) -> Callable[..., int]:
    """A Prologue. The smallest key marks the winner, so one reduction serves every op and dtype."""
    kind, lowest = element(value_type), op == "min"
    read, widen, item_bytes = pointer_to(kind.stored), kind.widen, kind.nbytes
    read_index = pointer_to(element(index_type).stored)
    bias, flip = _LOWEST if value_type == "uint64" else 0, 0 if lowest else -1
    is_time = value_type == "time"

    def float_key(value: float) -> int:
        magnitude = _bits_of(float64(value)) & _HIGHEST  # ordered like the absolute values
        return _LOWEST if value != value else -magnitude if (value < 0) == lowest else magnitude

    def integer_key(value: int) -> int:
        if is_time and int64(value) != NOT_A_TIME:
            return int64(value) if lowest else -int64(value)
        return _LOWEST if is_time else int64(value) ^ bias ^ flip

    key_of = helper(float_key if isinstance(kind.working, types.Float) else integer_key)

    def kernel(
        entry: Address, values: Address, layout: Address, indices: Address, index_layout: Address
    ) -> int:
        ndim, shape, rows = words(layout)[0], words(layout + WORD), 1
        for axis in range(ndim - 1):
            rows *= shape[axis]
        step, index_step = _stride(layout, 0), _stride(index_layout, 0)
        for row in range(rows):
            rest, value, index = row, values, indices
            for back in range(1, ndim):
                rest, at = divmod(rest, shape[ndim - 1 - back])
                value += at * _stride(layout, back)
                index += at * _stride(index_layout, back)
            for at in range(shape[ndim - 1] if ndim else 1):
                words(entry)[0] = key_of(widen(read(value + at * step)[0]))
                words(entry)[1], words(entry)[2] = read_index(index + at * index_step)[0], 0
                copy_bytes(entry + 2 * WORD, value + at * step, item_bytes)
                entry += _ENTRY_BYTES
        return 0

    return kernel


def unpack(entries: Address, values: Address, indices: Address, count: int, item_bytes: int) -> int:
    for at in range(count):
        entry = entries + at * _ENTRY_BYTES
        words(indices)[at] = words(entry)[1]
        copy_bytes(values + at * item_bytes, entry + 2 * WORD, item_bytes)
    return 0
