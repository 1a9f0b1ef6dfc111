"""What a whole program provides. Its module imports Numba, so it is loaded only to be run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from mpicoll._bench.part import BASELINE
from mpicoll._config import Config

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: The timed region: that many steps. It gives the rank's final state.
Run = Callable[[int], Any]


@dataclass(frozen=True)
class Program:
    #: What a size counts, on each rank.
    unit: str
    #: Where the baseline spends a third or more of its time in MPI.
    size: int
    steps: int
    #: These two set up a run, untimed, from a size and a seed.
    with_mpicoll: Callable[[int, int, Config | None], Run]
    #: It communicates through the communicator, so that those calls can be timed.
    with_baseline: Callable[[int, int, Any], Run]
    #: The final state as arrays in which both versions must agree.
    answer: Callable[[Any], tuple[np.ndarray, ...]]
    #: Relative to an array's largest element. Sums round differently in another order.
    tolerance: float = 0.0
    baseline: str = BASELINE
    #: An optional module, without which the program is skipped.
    needs: str | None = None
    #: For a baseline whose calls bypass the communicator: its loop with those left out.
    without_calls: Callable[[int, int, Any], Run] | None = None


def kernel(function: _Function) -> _Function:
    """Compile a compute kernel. Sums and maxima may be reordered, so that they vectorise."""
    import numba

    return cast(_Function, numba.njit(fastmath=True, error_model="numpy")(function))
