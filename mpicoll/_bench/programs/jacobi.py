"""Jacobi sweeps for a 2-D Poisson problem: a halo in place and a sum in each step."""

from __future__ import annotations

from typing import Any

import numpy as np

from mpicoll import all_reduce, bind, halo_exchange
from mpicoll._bench.baseline import (
    PERSISTENT_COLLECTIVES,
    PERSISTENT_MESSAGES,
    Baseline,
    overlapped,
)
from mpicoll._bench.programs import grid
from mpicoll._bench.programs.program import Program, Run, kernel
from mpicoll._config import Config
from mpicoll._mpi import MPI

#: Tested in every step, as in a solver, but too small to end a run early.
_TOLERANCE = 1e-300


def source(cells: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng((MPI.COMM_WORLD.rank, seed))
    return rng.standard_normal(grid.block_shape(cells))


def _fields(right_side: np.ndarray) -> np.ndarray:
    rows, columns = right_side.shape
    return np.zeros((2, rows + 2, columns + 2))


@kernel
def _sweep(u: Any, new: Any, right_side: Any, squares: Any) -> None:
    """`squares[0]` gets this rank's sum of squared changes."""
    total = 0.0
    for y in range(right_side.shape[0]):
        for x in range(right_side.shape[1]):
            around = u[y, x + 1] + u[y + 2, x + 1] + u[y + 1, x] + u[y + 1, x + 2]
            value = 0.25 * (around + right_side[y, x])
            total += (value - u[y + 1, x + 1]) ** 2
            new[y + 1, x + 1] = value
    squares[0] = total


def _with_mpicoll(cells: int, seed: int, config: Config | None) -> Run:
    mesh, right_side = grid.mesh(periodic=False), source(cells, seed)
    fields, residual = tuple(_fields(right_side)), np.empty(1)
    total = bind(all_reduce, residual, "sum", mesh, out=residual, config=config)
    options: dict[str, Any] = {"mode": "keep", "corners": False, "config": config}
    halos = [bind(halo_exchange, u[1:-1, 1:-1], 1, mesh, out=u, **options) for u in fields]

    def run(steps: int) -> tuple[np.ndarray, np.ndarray]:
        (u, new), (halo, new_halo) = fields, halos
        for _ in range(steps):
            _sweep(u, new, right_side, residual)
            u, new = new, u
            halo, new_halo = new_halo, halo
            total.start()
            halo()
            if total.wait().item() < _TOLERANCE:
                break
        return u[1:-1, 1:-1], residual

    return run


def _with_mpi4py(cells: int, seed: int, mpi: Baseline) -> Run:
    right_side = source(cells, seed)
    fields, residual = tuple(_fields(right_side)), np.empty(1)
    total = mpi.all_reduce(grid.mesh(periodic=False), residual, MPI.SUM)
    both = [overlapped(total, grid.bounded_halo(mpi, u)) for u in fields]

    def run(steps: int) -> tuple[np.ndarray, np.ndarray]:
        (u, new), (calls, new_calls) = fields, both
        for _ in range(steps):
            _sweep(u, new, right_side, residual)
            u, new = new, u
            calls, new_calls = new_calls, calls
            for call in calls:
                call()
            if residual.item() < _TOLERANCE:
                break
        return u[1:-1, 1:-1], residual

    return run


PROGRAM = Program(
    "cells each",
    2500,
    _with_mpicoll,
    _with_mpi4py,
    tuple,
    (PERSISTENT_MESSAGES, PERSISTENT_COLLECTIVES),
    1e-12,
)
