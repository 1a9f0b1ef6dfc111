"""Bistable cells coupled to their mean, with the whole time loop inside `numba.njit`.

Each step has a sum of one element. The baseline is numba-mpi, since mpi4py cannot be called there.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from mpicoll import WORLD, all_reduce, bind
from mpicoll._bench.programs.program import Program, Run, kernel
from mpicoll._config import Config
from mpicoll._mpi import MPI

DT, COUPLING = 1e-3, 0.5


def states(cells: int, seed: int) -> np.ndarray:
    return np.random.default_rng((MPI.COMM_WORLD.rank, seed)).uniform(-1, 1.5, cells)


@kernel
def _advance(u: Any, mean: float) -> float:
    """Gives this rank's new sum."""
    total = 0.0
    for at in range(len(u)):
        value = u[at]
        value += DT * (value - value * value * value + COUPLING * (mean - value))
        u[at] = value
        total += value
    return total


@kernel
def _loop(u: Any, local: Any, total: Any, count: int, steps: int, add_up: Any) -> None:
    local[0] = u.sum()
    for _ in range(steps):
        add_up()
        local[0] = _advance(u, total[0] / count)


@functools.cache
def _baseline_loop() -> Callable[..., None]:
    allreduce = importlib.import_module("numba_mpi").allreduce

    @kernel
    def loop(u: Any, local: Any, total: Any, count: int, steps: int, communicates: bool) -> None:
        total[0] = local[0] = u.sum()
        for _ in range(steps):
            if communicates:
                allreduce(local, total)
            local[0] = _advance(u, total[0] / count)

    return loop


def _with_mpicoll(cells: int, seed: int, config: Config | None) -> Run:
    u, local, total, count = states(cells, seed), np.empty(1), np.empty(1), cells * WORLD.size()
    add_up = bind(all_reduce, local, "sum", WORLD, out=total, config=config)

    def run(steps: int) -> np.ndarray:
        _loop(u, local, total, count, steps, add_up)
        return u

    return run


def _with_numba_mpi(cells: int, seed: int, comm: Any, communicates: bool = True) -> Run:
    u, local, total, count = states(cells, seed), np.empty(1), np.empty(1), cells * comm.size
    loop = _baseline_loop()

    def run(steps: int) -> np.ndarray:
        loop(u, local, total, count, steps, communicates)
        return u

    return run


PROGRAM = Program(
    "cells",
    4000,
    2000,
    _with_mpicoll,
    _with_numba_mpi,
    lambda u: (u,),
    1e-9,
    baseline="numba-mpi",
    needs="numba_mpi",
    without_calls=functools.partial(_with_numba_mpi, communicates=False),
)
