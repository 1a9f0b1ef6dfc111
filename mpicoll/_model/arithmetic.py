"""The arithmetic in which each op reduces each dtype."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

#: What all_reduce_loc reduces. The smallest (key, index) wins and carries its value's bits along.
LOCATED = np.dtype([("key", np.int64), ("index", np.int64), ("bits", np.uint64)])

BITWISE_OPS = ("band", "bor", "bxor")
#: Each is a bitwise op on truth values.
LOGICAL_OPS = {"land": "band", "lor": "bor", "lxor": "bxor"}
_BOOL_OPS = {"sum": "bor", "max": "bor", "product": "band", "min": "band", **LOGICAL_OPS}

#: The sum of Python's integers of so many bits fits into int64 on any number of ranks up to 2**23.
SMALL_INTEGER_BITS = 40
#: The status of an operation on Python's integers that were too large. No error of MPI's gives it.
OVERFLOWED = -(2**31 - 1)


class Custom(str):
    """The name of a caller's op. Ranks compare its text, but here it equals only itself."""

    function: Callable[[Any, Any], Any]
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other


def is_half(dtype: np.dtype[Any]) -> bool:
    return dtype.itemsize == 2 and dtype.name in ("float16", "bfloat16")


def accumulation_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float32) if is_half(dtype) else dtype


class Arithmetic(NamedTuple):
    """A reduction in its plainest form, so that similar ones share a compiled kernel."""

    op: str
    #: A dtype's name, or "located", or "time", or "truth_of_" and an integer dtype's name.
    element: str

    @property
    def itemsize(self) -> int:
        special = {"located": LOCATED.itemsize, "time": 8}.get(self.element)
        return special or np.dtype(self.element.removeprefix("truth_of_")).itemsize

    @property
    def is_on_truths(self) -> bool:
        """If so, even a single source is changed, to 0 or 1."""
        return self.element == "bool" or self.element.startswith("truth_of_")


def simplify(op: str, dtype: np.dtype[Any]) -> Arithmetic:
    op = "sum" if op in ("avg", "premul_sum") else op
    if dtype == LOCATED:
        return Arithmetic(op, "located")
    if dtype.kind == "b":
        return Arithmetic(_BOOL_OPS.get(op, op), "bool")
    if dtype.kind in "Mm":
        return Arithmetic(op, "time")
    if op in LOGICAL_OPS:
        return Arithmetic(LOGICAL_OPS[op], f"truth_of_uint{8 * dtype.itemsize}")
    if op in BITWISE_OPS:
        return Arithmetic(op, "uint8")
    if dtype.kind == "i" and op in ("sum", "product"):
        return Arithmetic(op, f"u{dtype.name}")  # these wrap alike
    if dtype.kind == "c" and op == "sum":
        return Arithmetic(op, f"float{4 * dtype.itemsize}")
    return Arithmetic(op, dtype.name)
