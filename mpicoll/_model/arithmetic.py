"""The arithmetic in which each op reduces each dtype."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

#: What all_reduce_loc reduces. The smallest (key, index) wins and carries its value's bits along.
LOCATED = np.dtype([("key", np.int64), ("index", np.int64), ("bits", np.uint64)])

BITWISE_OPS = ("band", "bor", "bxor")
_BOOL_OPS = {"sum": "bor", "max": "bor", "product": "band", "min": "band"}


def is_half(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize == 2 and dtype.name in ("float16", "bfloat16")


def accumulation_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32) if is_half(dtype) else dtype


class Arithmetic(NamedTuple):
    """A reduction in its plainest form, so that similar ones share a compiled kernel."""

    op: str
    element: str  # a dtype's name, or "located"

    @property
    def itemsize(self) -> int:
        return LOCATED.itemsize if self.element == "located" else np.dtype(self.element).itemsize


def simplify(op: str, dtype: np.dtype[Any]) -> Arithmetic:
    op = "sum" if op in ("avg", "premul_sum") else op
    if dtype == LOCATED:
        return Arithmetic(op, "located")
    if dtype.kind == "b":
        return Arithmetic(_BOOL_OPS.get(op, op), "bool")
    if op in BITWISE_OPS:
        return Arithmetic(op, "uint8")
    if dtype.kind == "i" and op in ("sum", "product"):
        return Arithmetic(op, f"u{dtype.name}")  # these wrap alike
    if dtype.kind == "c" and op == "sum":
        return Arithmetic(op, f"float{4 * dtype.itemsize}")
    return Arithmetic(op, dtype.name)
