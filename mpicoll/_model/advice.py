"""The usual causes of a mismatch, as far as the descriptions of the ranks' calls show them."""

from __future__ import annotations

import re
from collections.abc import Collection

from mpicoll._errors import CollectiveMismatch, OverflowMismatch
from mpicoll._model import overflow

_SHAPE, _DTYPE = re.compile(r"shape=(\([^)]*\))"), re.compile(r"dtype=(\w+)")


def mismatch_error(report: str, calls: Collection[str]) -> CollectiveMismatch:
    """The error with this report, followed by the likely fix."""
    if any(overflow.TOO_LARGE in call for call in calls):
        cause = "the Python integers of some ranks are too large for a result of dtype int64"
        return OverflowMismatch(f"{report}\n  {cause}; {overflow.FIX}")
    known = [call for call in calls if "dtype=" in call]
    fix = _likely_fix(known) if len({call.partition("(")[0] for call in known}) == 1 else ""
    return CollectiveMismatch(f"{report}\n  {fix}" if fix else report)


def _likely_fix(calls: list[str]) -> str:
    """They are calls of one function."""
    shapes, dtypes = _differing(_SHAPE, calls), _differing(_DTYPE, calls)
    is_gather = all("gather_dim=" in call for call in calls)
    if len({overflow.CHECKED in call for call in calls}) > 1 and not dtypes:
        return (
            "a product of Python's ints is checked for overflow, and one of NumPy's is not; "
            "pass int(x) on all ranks, or np.int64(x) on all"
        )
    if dtypes == {"bool", "int64"} and not is_gather:
        return (
            "a sum counts Python's bools as int64, and takes the OR of NumPy's; "
            "pass int(x) to count, or use 'lor'"
        )
    if dtypes == {"int64", "uint64"}:
        return "a Python int from 2**63 on is a uint64; pass np.uint64(x) or float(x) on all ranks"
    if "int64" in dtypes and any("shape=(), dtype=int64" in call for call in calls):
        return (
            "Python's 0 is an int64, as is the sum() of nothing; on a rank without data pass 0.0, "
            "float(x), or np.zeros with the shape and dtype of the other ranks"
        )
    if dtypes:
        return "convert the input to the same dtype on all ranks; an empty list counts as float64"
    if shapes and is_gather and not any("sizes=" in call for call in calls):
        return (
            "if the ranks' lengths along gather_dim differ, as in Gatherv, pass sizes='auto' or "
            "a list of them to all_gather_single or gather"
        )
    return ""


def _differing(field: re.Pattern[str], calls: list[str]) -> set[str]:
    """The values of a field at the first array in which the calls differ."""
    for values in zip(*map(field.findall, calls), strict=False):
        if len(set(values)) > 1:
            return set(values)
    return set()
