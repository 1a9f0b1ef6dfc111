"""A sum that does not depend on the number of ranks or on how the data is split."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mpicoll._arrays.adapters import as_array, like_input, on_host
from mpicoll._arrays.lazy import Afterwards, AsyncCollectiveTensor
from mpicoll._calls.launch import launch_all
from mpicoll._calls.reduce_op import number_kind
from mpicoll._calls.request import Request
from mpicoll._collectives.reductions import describe_all_reduce
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Reduction, Spec
from mpicoll._native import layout
from mpicoll._native.loader import load

_UNITS_IN_ONE = 1 << 1074
_LONGEST_RUN = 1 << 27  # well within the kernel's limit, and Ctrl-C is answered in between
_CONVERTED_RUN = 1 << 15  # stays in L2


def exact_sum(self: Any, group: GroupLike, tag: str = "", *, config: Config | None = None) -> Any:
    """The correctly rounded sum of all elements on all ranks, as a 0-d float64 result.

    It equals `math.fsum`, except that it never raises: a total beyond float64 is infinite, and
    opposite infinities give NaN. The ranks' shapes and real dtypes may differ.

    >>> float(exact_sum([1e16, 1.0] if rank == 0 else [-1e16, 1.0], WORLD))
    2.0
    """
    array, _ = as_array("exact_sum", self)
    values = on_host("exact_sum", array)
    if number_kind(values.dtype) in ("", "c"):
        raise TypeError(
            f"exact_sum: the input has dtype {values.dtype}, but must be real and no wider than "
            "float64; sum the real and imaginary parts of complex numbers separately"
        )
    request = Request(describe_exact_sum, _accumulate(values), ())
    digits, total = launch_all("exact_sum", [request], group, tag, config)[0], np.empty(())
    rounding = Afterwards(digits, lambda accumulator: total.fill(_round(accumulator.tolist())))
    return like_input(AsyncCollectiveTensor(total, rounding), array)


def describe_exact_sum(spec: Spec, group: ProcessGroup) -> Reduction:
    return dataclasses.replace(describe_all_reduce(spec, group, "sum"), name="exact_sum", agreed="")


def _accumulate(values: np.ndarray) -> np.ndarray:
    accumulator = np.zeros(layout.ACCUMULATOR_WORDS, np.int64)
    add = load("exact_sum.accumulate").call
    for run in _float64_runs(values):
        add((accumulator, run), run.size)
    return accumulator


def _float64_runs(values: np.ndarray) -> Iterator[np.ndarray]:
    """All the values as contiguous float64 arrays, without a copy of the whole."""
    if values.dtype == np.float64 and values.flags.forc:
        flat = values.ravel("K")
        return (flat[at : at + _LONGEST_RUN] for at in range(0, flat.size, _LONGEST_RUN))
    flags: Any = ("buffered", "external_loop", "zerosize_ok")
    runs: Any = np.nditer(
        values, flags, None, np.float64, casting="unsafe", buffersize=_CONVERTED_RUN
    )
    return map(np.ascontiguousarray, runs)


def _round(accumulator: list[int]) -> float:
    up, down = accumulator[layout.POSITIVE_INFINITIES], accumulator[layout.NEGATIVE_INFINITIES]
    if accumulator[layout.NANS] or (up and down):
        return math.nan
    if up or down:
        return math.inf if up else -math.inf
    units = 0
    for digit in reversed(accumulator[: layout.DIGITS]):
        units = (units << layout.DIGIT_BITS) + digit
    try:
        return units / _UNITS_IN_ONE  # Python rounds a quotient of integers correctly
    except OverflowError:
        return math.inf if units > 0 else -math.inf
