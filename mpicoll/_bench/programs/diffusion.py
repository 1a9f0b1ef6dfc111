"""Diffusion with a 27-point stencil in a periodic box: a 3-D halo with corners in each step.

The ranks split the first axis, so the other two wrap onto the rank itself.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mpicoll import bind, halo_exchange
from mpicoll._bench import communicators
from mpicoll._bench.baseline import PERSISTENT_MESSAGES, Baseline, Swap
from mpicoll._bench.programs.program import Program, Run, kernel
from mpicoll._config import Config
from mpicoll._mpi import MPI

#: How far a step moves a cell towards the mean of the 27 around it.
RATE = 0.5
_INTERIOR = np.s_[1:-1, 1:-1, 1:-1]


def block(cells: int, seed: int) -> np.ndarray:
    side = round(math.cbrt(cells))
    return np.random.default_rng((MPI.COMM_WORLD.rank, seed)).random((side, side, side))


def _fields(cells: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Two padded blocks, and a row for the kernel's sums."""
    u = np.pad(block(cells, seed), 1)
    return u, u.copy(), np.empty(len(u))


def _box() -> MPI.Cartcomm:
    return communicators.cartesian((MPI.COMM_WORLD.size, 1, 1), periodic=True)


@kernel
def _diffuse(u: Any, new: Any, sums: Any) -> None:
    """Nine rows are added first, so that a cell needs only three of their sums."""
    side = len(u) - 2
    for z in range(side):
        for y in range(side):
            for x in range(side + 2):
                total = 0.0
                for i in range(3):
                    total += u[z + i, y, x] + u[z + i, y + 1, x] + u[z + i, y + 2, x]
                sums[x] = total
            for x in range(side):
                mean = (sums[x] + sums[x + 1] + sums[x + 2]) / 27
                new[z + 1, y + 1, x + 1] = (1 - RATE) * u[z + 1, y + 1, x + 1] + RATE * mean


@kernel
def _wrap(u: Any) -> None:
    """Within each plane of the interior, so that the planes that are sent carry the corners."""
    side = len(u) - 2
    for z in range(side):
        for y in range(side):
            u[z + 1, y + 1, 0] = u[z + 1, y + 1, side]
            u[z + 1, y + 1, side + 1] = u[z + 1, y + 1, 1]
        for x in range(side + 2):
            u[z + 1, 0, x] = u[z + 1, side, x]
            u[z + 1, side + 1, x] = u[z + 1, 1, x]


def _with_mpicoll(cells: int, seed: int, config: Config | None) -> Run:
    *fields, sums = _fields(cells, seed)
    halos = [bind(halo_exchange, u[_INTERIOR], 1, _box(), out=u, config=config) for u in fields]

    def run(steps: int) -> np.ndarray:
        (u, new), (halo, new_halo) = fields, halos
        for _ in range(steps):
            halo()
            _diffuse(u, new, sums)
            u, new = new, u
            halo, new_halo = new_halo, halo
        return u[_INTERIOR]

    return run


def _with_mpi4py(cells: int, seed: int, mpi: Baseline) -> Run:
    *fields, sums = _fields(cells, seed)
    before, after = _box().Shift(0, 1)
    halos = [
        mpi.swaps(_box(), [Swap(u[1], before, u[-1], after), Swap(u[-2], after, u[0], before, 1)])
        for u in fields
    ]

    def run(steps: int) -> np.ndarray:
        (u, new), (halo, new_halo) = fields, halos
        for _ in range(steps):
            _wrap(u)
            for call in halo:
                call()
            _diffuse(u, new, sums)
            u, new = new, u
            halo, new_halo = new_halo, halo
        return u[_INTERIOR]

    return run


PROGRAM = Program(
    "cells each",
    16**3,
    _with_mpicoll,
    _with_mpi4py,
    lambda u: (u,),
    (PERSISTENT_MESSAGES,),
    scale=4**3,
)
