"""The arithmetic of `mpicoll._native.kernels.elements`, in the subset of Python that a GPU runs.

Every value is cast to its type, so that Numba's simulator, which runs this as plain Python,
computes the same. Half precision is stored as bits, which needs no CUDA headers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Unary = Callable[[Any], Any]
Binary = Callable[[Any, Any], Any]


class Element(NamedTuple):
    stored: str
    working: str
    widen: Unary
    narrow: Unary  # gives every real NaN the same bits, so that ranks end with equal results


def _same(value: Any) -> Any:
    return value


def _truth(value: Any) -> Any:
    return np.uint8(1 if value else 0)


def _widen_float16(half: Any) -> Any:
    shifted = np.uint32((np.int64(half) & 0x7FFF) << 13)
    if shifted >= 0x0F800000:  # infinity or NaN
        size = np.uint32(shifted | 0x7F800000).view(np.float32)
    else:  # the product moves the exponent's bias, and is exact for subnormals too
        size = shifted.view(np.float32) * np.float32(2.0**112)
    return -size if half & 0x8000 else size


def _narrow_float16(value: Any) -> Any:
    if value != value:
        return np.uint16(0x7E00)
    bits = np.int64(np.float32(value).view(np.uint32))
    size = bits & 0x7FFFFFFF
    if size < 0x38800000:  # below 2**-14, where the steps are 2**-24
        half = np.int64(round(abs(value) * np.float32(2.0**24)))
    else:  # to nearest, ties to even, and at most infinity
        half = min((size - 0x38000000 + 0xFFF + ((size >> 13) & 1)) >> 13, np.int64(0x7C00))
    return np.uint16(half | ((bits >> 16) & 0x8000))


def _widen_bfloat16(half: Any) -> Any:
    return np.uint32(np.int64(half) << 16).view(np.float32)


def _narrow_bfloat16(value: Any) -> Any:
    if value != value:
        return np.uint16(0x7FC0)
    bits = np.int64(np.float32(value).view(np.uint32))
    return np.uint16((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)


def element(name: str) -> Element:
    if name == "float16":
        return Element("uint16", "float32", _widen_float16, _narrow_float16)
    if name == "bfloat16":
        return Element("uint16", "float32", _widen_bfloat16, _narrow_bfloat16)
    if name == "bool":
        return Element("uint8", "uint8", _truth, _same)
    if name.startswith("float"):
        cast = np.dtype(name).type
        return Element(name, name, _same, lambda value: value if value == value else cast(math.nan))
    return Element(name, name, _same, _same)


def _float_min(a: Any, b: Any) -> Any:
    """NaN wins, and -0.0 is below 0.0."""
    return a if a != a or a < b or (a == b and math.copysign(1.0, a) < 0) else b


def _float_max(a: Any, b: Any) -> Any:
    return a if a != a or a > b or (a == b and math.copysign(1.0, a) > 0) else b


def combiner(op: str, working: str) -> Binary:
    cast, is_float = np.dtype(working).type, working.startswith("float")
    functions: dict[str, Binary] = {
        "sum": lambda a, b: cast(a + b),
        "product": lambda a, b: cast(a * b),
        "min": _float_min if is_float else lambda a, b: a if a < b else b,
        "max": _float_max if is_float else lambda a, b: a if a > b else b,
        "band": lambda a, b: cast(a & b),
        "bor": lambda a, b: cast(a | b),
        "bxor": lambda a, b: cast(a ^ b),
    }
    return functions[op]


def divider(working: str) -> Binary:
    cast = np.dtype(working).type
    if working.startswith("float"):
        return lambda value, divisor: value / cast(divisor)
    return lambda value, divisor: value
