"""A D2Q9 lattice Boltzmann fluid on a torus: a halo of nine populations in each step."""

from __future__ import annotations

from typing import Any

import numpy as np

from mpicoll import bind, halo_exchange
from mpicoll._bench.baseline import PERSISTENT_MESSAGES, Baseline
from mpicoll._bench.programs import grid
from mpicoll._bench.programs.program import Program, Run, kernel
from mpicoll._config import Config
from mpicoll._mpi import MPI

#: Population 3 i + j moves i - 1 rows down and j - 1 columns to the right.
WEIGHTS = np.outer((1, 4, 1), (1, 4, 1)).ravel() / 36
OMEGA = 1.2


def fluid(cells: int, seed: int) -> np.ndarray:
    """This rank's populations, near rest and with room for ghost cells."""
    rows, columns = grid.block_shape(cells)
    rng = np.random.default_rng((MPI.COMM_WORLD.rank, seed))
    return WEIGHTS[:, None, None] * rng.uniform(0.9, 1.1, (9, rows + 2, columns + 2))


@kernel
def _stream_and_collide(f: Any, new: Any, moments: Any) -> None:
    """A row at a time, in loops simple enough to vectorise."""
    columns = f.shape[2] - 2
    rho, uy, ux = moments[0], moments[1], moments[2]
    for y in range(f.shape[1] - 2):
        for x in range(columns):
            a, b, c = f[0, y + 2, x + 2], f[1, y + 2, x + 1], f[2, y + 2, x]
            d, e, g = f[3, y + 1, x + 2], f[4, y + 1, x + 1], f[5, y + 1, x]
            h, k, m = f[6, y, x + 2], f[7, y, x + 1], f[8, y, x]
            density = a + b + c + d + e + g + h + k + m
            rho[x] = density
            uy[x] = (h + k + m - a - b - c) / density
            ux[x] = (c + g + m - a - d - h) / density
        for i in range(3):
            for j in range(3):
                q = 3 * i + j
                old, relaxed = f[q, y + 2 - i, 2 - j :], new[q, y + 1, 1:]
                for x in range(columns):
                    along = 3 * ((i - 1) * uy[x] + (j - 1) * ux[x])
                    shape = 1 + along + 0.5 * along * along - 1.5 * (uy[x] ** 2 + ux[x] ** 2)
                    relaxed[x] = old[x] + OMEGA * (WEIGHTS[q] * rho[x] * shape - old[x])


def _arrays(cells: int, seed: int) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    f = fluid(cells, seed)
    return (f, np.zeros_like(f)), np.empty((3, f.shape[2]))


def _with_mpicoll(cells: int, seed: int, config: Config | None) -> Run:
    torus = grid.mesh(periodic=True)
    fields, moments = _arrays(cells, seed)
    halos = [
        bind(halo_exchange, f[:, 1:-1, 1:-1], 1, torus, axes=(1, 2), out=f, config=config)
        for f in fields
    ]

    def run(steps: int) -> np.ndarray:
        (f, new), (halo, new_halo) = fields, halos
        for _ in range(steps):
            halo()
            _stream_and_collide(f, new, moments)
            f, new = new, f
            halo, new_halo = new_halo, halo
        return f[:, 1:-1, 1:-1]

    return run


def _with_mpi4py(cells: int, seed: int, mpi: Baseline) -> Run:
    fields, moments = _arrays(cells, seed)
    halos = [grid.periodic_halo(mpi, f) for f in fields]

    def run(steps: int) -> np.ndarray:
        (f, new), (halo, new_halo) = fields, halos
        for _ in range(steps):
            for call in halo:
                call()
            _stream_and_collide(f, new, moments)
            f, new = new, f
            halo, new_halo = new_halo, halo
        return f[:, 1:-1, 1:-1]

    return run


PROGRAM = Program(
    "cells each", 144, _with_mpicoll, _with_mpi4py, lambda f: (f,), (PERSISTENT_MESSAGES,), 1e-12
)
