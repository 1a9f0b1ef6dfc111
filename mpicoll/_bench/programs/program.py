"""What a whole program provides. Its module imports Numba, so it is loaded only to be run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np

from mpicoll._bench.baseline import Baseline
from mpicoll._config import Config

_Function = TypeVar("_Function", bound=Callable[..., Any])

#: The timed region: that many steps. It gives the rank's final state.
Run = Callable[[int], Any]


@dataclass(frozen=True)
class Program:
    #: What a size counts.
    unit: str
    #: Where the baseline spends a third or more of its time in MPI.
    size: int
    #: These two set up a run, untimed, from a size and a seed.
    with_mpicoll: Callable[[int, int, Config | None], Run]
    with_baseline: Callable[[int, int, Baseline], Run]
    #: The final state as arrays in which both versions must agree.
    answer: Callable[[Any], tuple[np.ndarray, ...]]
    #: The choices that the baseline has. It is timed with every combination of them.
    options: tuple[str, ...]
    #: Relative to an array's largest element. Sums round differently in another order.
    tolerance: float = 0.0
    #: The second size, as a multiple of the first.
    scale: int = 10
    #: In one run. A solver must not have converged by then.
    most_steps: int = 200
    #: For a baseline whose calls cannot be watched from Python: its loop with those left out.
    without_calls: Callable[[int, int, Baseline], Run] | None = None


def kernel(function: _Function) -> _Function:
    """Compile a compute kernel. Sums and maxima may be reordered, so that they vectorise."""
    import numba

    return cast(_Function, numba.njit(fastmath=True, error_model="numpy")(function))
