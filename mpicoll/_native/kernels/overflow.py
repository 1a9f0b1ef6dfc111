"""The last step of a call on Python's integers. `_model.overflow` gives the whole scheme."""

from __future__ import annotations

from mpicoll._model.arithmetic import OVERFLOWED
from mpicoll._native.kernels.elements import NOT_A_PRODUCT
from mpicoll._native.kernels.intrinsics import words
from mpicoll._native.word_types import Address


def fail(result: Address) -> int:
    return OVERFLOWED


def check_products(result: Address, count: int) -> int:
    for index in range(count):
        if words(result)[index] == NOT_A_PRODUCT:
            return OVERFLOWED
    return 0
