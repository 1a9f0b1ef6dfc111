"""Burgers' equation on a ring, upwind: a shift of one cell and a maximum in each step."""

from __future__ import annotations

from typing import Any

import numpy as np

from mpicoll import all_reduce, shift
from mpicoll._bench import communicators
from mpicoll._bench.baseline import (
    PERSISTENT_COLLECTIVES,
    PERSISTENT_MESSAGES,
    Baseline,
    Swap,
    overlapped,
)
from mpicoll._bench.programs.program import Program, Run, kernel
from mpicoll._config import Config
from mpicoll._mpi import MPI

_COURANT = 0.9


def wave(cells: int, seed: int) -> np.ndarray:
    """This rank's cells. All are positive, so the wind blows towards the next rank."""
    comm = MPI.COMM_WORLD
    places = (np.arange(cells) + comm.rank * cells) / (cells * comm.size)
    return 1 + 0.5 * np.sin(2 * np.pi * places + seed)


@kernel
def _advance(u: Any, ghost: Any, new: Any, dt_over_dx: float) -> float:
    """Gives the largest new speed on this rank."""
    factor = 0.5 * dt_over_dx
    fastest: float = u[0] - factor * (u[0] * u[0] - ghost[0] * ghost[0])
    new[0] = fastest
    for cell in range(len(u) - 1):
        speed = u[cell + 1] - factor * (u[cell + 1] * u[cell + 1] - u[cell] * u[cell])
        new[cell + 1] = speed
        fastest = speed if speed > fastest else fastest
    return fastest


def _with_mpicoll(cells: int, seed: int, config: Config | None) -> Run:
    ring = communicators.ring()
    fields = wave(cells, seed), np.empty(cells)

    def run(steps: int) -> np.ndarray:
        u, new = fields
        last, new_last, fastest = u[-1:], new[-1:], float(u.max())
        for _ in range(steps):
            ghost = shift(last, 1, ring, config=config)
            speed = all_reduce(fastest, "max", ring, config=config)
            fastest = _advance(u, ghost.wait(), new, _COURANT / float(speed))
            u, new = new, u
            last, new_last = new_last, last
        return u

    return run


def _with_mpi4py(cells: int, seed: int, mpi: Baseline) -> Run:
    ring = communicators.ring()
    before, after = ring.Shift(0, 1)
    fields, ghost, one = (wave(cells, seed), np.empty(cells)), np.empty(1), np.empty(1)
    maximum = mpi.all_reduce(ring, one, MPI.MAX)
    shifts = [mpi.swaps(ring, [Swap(u[-1:], after, ghost, before)]) for u in fields]
    both = [overlapped(maximum, calls) for calls in shifts]

    def run(steps: int) -> np.ndarray:
        (u, new), (calls, new_calls) = fields, both
        one[0] = u.max()
        for _ in range(steps):
            for call in calls:
                call()
            one[0] = _advance(u, ghost, new, _COURANT / one.item())
            u, new = new, u
            calls, new_calls = new_calls, calls
        return u

    return run


PROGRAM = Program(
    "cells each",
    1500,
    _with_mpicoll,
    _with_mpi4py,
    lambda u: (u,),
    (PERSISTENT_MESSAGES, PERSISTENT_COLLECTIVES),
)
