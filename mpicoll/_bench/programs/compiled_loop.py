"""Bistable cells coupled to their mean, with the whole time loop inside `numba.njit`.

Each step has a sum of one element. mpi4py cannot be called there, so the baseline calls
the C library directly, as numba-mpi does.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from mpicoll import all_reduce, bind
from mpicoll._bench import communicators
from mpicoll._bench.baseline import PERSISTENT_COLLECTIVES, Baseline
from mpicoll._bench.programs.program import Program, Run, kernel
from mpicoll._bench.small.from_c import STATUS, word
from mpicoll._config import Config
from mpicoll._mpi import MPI, function_address

DT, COUPLING = 1e-3, 0.5
_LEFT_OUT, _BLOCKING, _PERSISTENT = range(3)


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
def _loop(u: Any, total: Any, count: int, steps: int, add_up: Any) -> None:
    total[0] = u.sum()
    for _ in range(steps):
        add_up()
        total[0] = _advance(u, total[0] / count)


def _from_library(name: str, arguments: int) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_uint64] * arguments)(function_address(name))


@functools.cache
def _baseline_loop() -> Callable[..., None]:
    allreduce = _from_library("MPI_Allreduce", 6)
    start, wait = _from_library("MPI_Start", 1), _from_library("MPI_Wait", 2)

    @kernel
    def loop(u: Any, total: Any, count: int, steps: int, form: int, words: Any) -> None:
        """`words` holds the arguments of MPI_Allreduce, or those of MPI_Wait."""
        total[0] = u.sum()
        for _ in range(steps):
            if form == _BLOCKING:
                allreduce(words[0], words[1], words[2], words[3], words[4], words[5])
            elif form == _PERSISTENT:
                start(words[0])
                wait(words[0], words[1])
            total[0] = _advance(u, total[0] / count)

    return loop


def _with_mpicoll(cells: int, seed: int, config: Config | None) -> Run:
    comm = communicators.duplicate()
    u, total, count = states(cells, seed), np.empty(1), cells * comm.size
    add_up = bind(all_reduce, total, "sum", comm, out=total, config=config)

    def run(steps: int) -> np.ndarray:
        _loop(u, total, count, steps, add_up)
        return u

    return run


def _with_mpi(cells: int, seed: int, mpi: Baseline, form: int = _BLOCKING) -> Run:
    comm, loop = communicators.duplicate(), _baseline_loop()
    u, total, count = states(cells, seed), np.empty(1), cells * comm.size
    arguments: tuple[object, ...] = MPI.IN_PLACE, total, 1, MPI.DOUBLE, MPI.SUM, comm
    if mpi.persists("Allreduce"):
        request = mpi.owned(comm.Allreduce_init(MPI.IN_PLACE, total))
        form, arguments = _PERSISTENT, (MPI._addressof(request), STATUS)
    words = np.array(list(map(word, arguments)), np.uint64)

    def run(steps: int) -> np.ndarray:
        loop(u, total, count, steps, form, words)
        return u

    return run


PROGRAM = Program(
    "cells each",
    4000,
    _with_mpicoll,
    _with_mpi,
    lambda u: (u,),
    (PERSISTENT_COLLECTIVES,),
    1e-9,
    most_steps=2000,
    without_calls=functools.partial(_with_mpi, form=_LEFT_OUT),
)
