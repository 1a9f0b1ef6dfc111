"""Keeping sums and products of Python's integers from wrapping, although they travel as int64.

A sum travels exactly as NumPy's does, so that some ranks may pass an `int` and others an
`np.int64`. Each rank checks that its own integers are too small to overflow, whatever those of its
peers are. One that cannot promise this still makes the call, but describes it as TOO_LARGE. Its
peers then either do the same or find a mismatch, so all of them raise and none is left waiting.

No such limit would leave room for a useful product. That is formed by an op which notices an
overflow, and its result is checked at the end.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from mpicoll._errors import CollectiveOverflow
from mpicoll._model.arithmetic import OVERFLOWED as OVERFLOWED
from mpicoll._model.pattern import Epilogue, Pattern, Reduction

# The guards of a call. Each is also the text by which it shows in the call's description.
TOO_LARGE = "a Python int that is too large"
CHECKED = "Python's ints"

FIX = (
    "pass float(x), or combine the list from all_gather_object, which keeps Python's integers; "
    "np.int64(x) wraps around"
)


def bits_of(number: int) -> int:
    """The bits that it needs beside its sign."""
    return (~number if number < 0 else number).bit_length()


def guard_for(op: str, bits: int, terms: int) -> str:
    """For `terms` integers of so many bits each. It is empty if they cannot overflow."""
    if op == "product":
        return CHECKED if bits < 64 else TOO_LARGE
    return "" if max(terms, 1) << bits <= 2**63 else TOO_LARGE


def guarded(pattern: Pattern, guard: str) -> Pattern:
    last_step = Epilogue("overflow.fail", (0,))
    if guard == CHECKED:
        last_step = Epilogue(
            "overflow.check_products", (0,), (math.prod(pattern.outputs[0].shape),)
        )
    changes: dict[str, Any] = {"epilogues": (last_step,)}
    if getattr(pattern, "op", "") == "product":
        changes["op"] = "checked_product"
    # With ghost cells each rank forms its own products, so its peers need not check theirs too.
    if guard == TOO_LARGE or isinstance(pattern, Reduction):
        changes["agreed"] = f"{guard}, {pattern.agreed}"
    return dataclasses.replace(pattern, **changes)


def error(subject: str) -> CollectiveOverflow:
    return CollectiveOverflow(
        f"{subject}: the Python integers are too large for a result of dtype int64; {FIX}"
    )
