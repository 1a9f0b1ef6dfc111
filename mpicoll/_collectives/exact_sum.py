"""A sum that does not depend on the number of ranks or on how the data is split."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from mpicoll._arrays.adapters import as_array, like_input
from mpicoll._calls import entry
from mpicoll._calls.collective import Collective, Inputs
from mpicoll._calls.describing import as_written
from mpicoll._calls.reduce_op import number_kind
from mpicoll._collectives.all_reduce import ALL_REDUCE
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Epilogue, Pattern, Spec
from mpicoll._native import layout
from mpicoll._native.loader import load

_CALL = "exact_sum"
_FLOAT64 = np.dtype(np.float64)
_LONGEST_RUN = 1 << 27  # well within the kernel's limit, and Ctrl-C is answered in between
_CONVERTED_RUN = 1 << 15  # stays in L2


def exact_sum(self: Any, group: GroupLike, tag: str = "", *, config: Config | None = None) -> Any:
    """The correctly rounded sum of all elements on all ranks, as a 0-d float64 result.

    It equals `math.fsum`, except that it never raises: a total beyond float64 is infinite, and
    opposite infinities give NaN. The ranks' shapes and real dtypes may differ.

    >>> float(exact_sum([1e16, 1.0] if rank == 0 else [-1e16, 1.0], WORLD))
    2.0
    """
    array, library = as_array(_CALL, self)
    values = library.to_host(_CALL, array) if library else array
    accumulator, add = (
        np.zeros(layout.ACCUMULATOR_WORDS, np.int64),
        load("exact_sum.accumulate").call,
    )
    for run in _float64_runs(values):
        add((accumulator, run), run.size)
    _, total = entry.launch(_DIGITS, Inputs((accumulator,)), None, group, tag, config)
    return like_input(total, array)


def _float64_runs(values: np.ndarray) -> Iterable[np.ndarray]:
    """All the values as contiguous float64 arrays, without a copy of the whole."""
    if values.dtype == _FLOAT64 and values.flags.forc:
        if values.size <= _LONGEST_RUN:
            return (values,)
        flat = values.ravel("K")
        return (flat[at : at + _LONGEST_RUN] for at in range(0, flat.size, _LONGEST_RUN))
    if number_kind(values.dtype) in ("", "c"):
        raise TypeError(
            f"{_CALL}: the input has dtype {values.dtype}, but must be real and no wider than "
            "float64; sum the real and imaginary parts of complex numbers separately"
        )
    flags: Any = ("buffered", "external_loop", "zerosize_ok")
    runs: Any = np.nditer(
        values, flags, None, np.float64, casting="unsafe", buffersize=_CONVERTED_RUN
    )
    return map(np.ascontiguousarray, runs)


def _describe(spec: Spec, group: ProcessGroup) -> Pattern:
    return dataclasses.replace(
        ALL_REDUCE.describe(spec, group, "sum"),
        name=_CALL,
        agreed="",
        outputs=(spec, Spec((), _FLOAT64)),
        epilogues=(Epilogue("exact_sum.round_to", (0, 1)),),
    )


_DIGITS = Collective(_CALL, as_written, _describe, lambda *_: (), adjoint=None)
