"""Charged particles on a torus: a fold, a halo of three fields and a migration in each step.

A particle is a row of y, x, their velocities and an identity, with a cell as the unit of length.
The screened potential relaxes by one Jacobi sweep a step, so no step needs a global solve.
"""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from mpicoll import bind, exchange, halo_exchange, halo_reduce
from mpicoll._bench.baseline import PERSISTENT_MESSAGES, Baseline
from mpicoll._bench.programs import grid
from mpicoll._bench.programs.program import Program, Run, kernel
from mpicoll._config import Config
from mpicoll._mpi import MPI

_COLUMNS, _PER_CELL = 5, 2
CHARGE, SCREENING = 1e-3, 0.1
#: In cells a step. No particle gets further than a neighbour's block.
_TOP_SPEED = 0.4


def cloud(count: int, seed: int) -> np.ndarray:
    rank, block = MPI.COMM_WORLD.rank, grid.block_shape(count // _PER_CELL)
    rng = np.random.default_rng((rank, seed))
    places = (rng.random((count, 2)) + grid.coordinates()) * block
    velocities = rng.uniform(-_TOP_SPEED, _TOP_SPEED, (count, 2))
    return np.column_stack((places, velocities, np.arange(rank * count, (rank + 1) * count)))


@kernel
def _locate(place: float, origin: int) -> tuple[Any, Any, float]:
    """The two cells of a padded block whose centres enclose a place, and the second's weight."""
    shifted = place - origin + 0.5
    cell = int(shifted)
    return np.uint64(cell), np.uint64(cell + 1), shifted - cell


@kernel
def _deposit(rows: Any, held: int, charge: Any, layout: Any) -> None:
    charge[:] = 0
    for at in range(held):
        y0, y1, wy = _locate(rows[at, 0], layout[0, 0])
        x0, x1, wx = _locate(rows[at, 1], layout[0, 1])
        charge[y0, x0] += (1 - wy) * (1 - wx)
        charge[y0, x1] += (1 - wy) * wx
        charge[y1, x0] += wy * (1 - wx)
        charge[y1, x1] += wy * wx


@kernel
def _relax(charge: Any, fields: Any) -> None:
    """The fields are the potential and minus its gradient. `charge` is overwritten."""
    phi, rows, columns = fields[0], charge.shape[0] - 2, charge.shape[1] - 2
    for y in range(rows):
        for x in range(columns):
            up, down = phi[y, x + 1], phi[y + 2, x + 1]
            left, right = phi[y + 1, x], phi[y + 1, x + 2]
            fields[1, y + 1, x + 1] = 0.5 * (up - down)
            fields[2, y + 1, x + 1] = 0.5 * (left - right)
            total = up + down + left + right + CHARGE * charge[y + 1, x + 1]
            charge[y + 1, x + 1] = total / (4 + SCREENING)
    for y in range(rows):
        for x in range(columns):
            phi[y + 1, x + 1] = charge[y + 1, x + 1]


@kernel
def _push(rows: Any, held: int, fields: Any, layout: Any, boxes: Any, book: Any) -> int:
    """Moves the rows, and takes out those that leave. Gives the number that stay.

    A leaver for rank r joins `boxes[book[0, r]]`. `book[1]` gets the number in each box, and
    `book[2]` the new owner of each leaver.
    """
    top, left, height, width = layout[0, 0], layout[0, 1], layout[1, 0], layout[1, 1]
    book[1, : len(boxes)] = 0
    leaving = 0
    for at in range(held - 1, -1, -1):
        y0, y1, wy = _locate(rows[at, 0], top)
        x0, x1, wx = _locate(rows[at, 1], left)
        for axis in range(2):
            upper = (1 - wx) * fields[1 + axis, y0, x0] + wx * fields[1 + axis, y0, x1]
            lower = (1 - wx) * fields[1 + axis, y1, x0] + wx * fields[1 + axis, y1, x1]
            rows[at, 2 + axis] += (1 - wy) * upper + wy * lower
            rows[at, axis] += rows[at, 2 + axis]
        if top <= rows[at, 0] < top + height and left <= rows[at, 1] < left + width:
            continue
        owner = 0
        for axis in range(2):
            cells, blocks = layout[1, axis], layout[2, axis]
            rows[at, axis] -= cells * blocks * np.floor(rows[at, axis] / (cells * blocks))
            owner = owner * blocks + min(int(rows[at, axis] / cells), blocks - 1)
        box = book[0, owner]
        if box >= 0:
            held -= 1
            for column in range(_COLUMNS):
                boxes[box, book[1, box], column] = rows[at, column]
                rows[at, column] = rows[held, column]
            book[1, box] += 1
            book[2, leaving] = owner
            leaving += 1
    return held


def _arrays(count: int, seed: int, box_of: dict[int, int]) -> tuple[np.ndarray, ...]:
    """The layout's rows are the block's first cell, its shape, and the shape of the mesh."""
    total, block = count * MPI.COMM_WORLD.size, grid.block_shape(count // _PER_CELL)
    rows, padded = np.empty((total, _COLUMNS)), np.add(block, 2)
    rows[:count] = cloud(count, seed)
    layout = np.array([np.multiply(grid.coordinates(), block), block, grid.mesh_shape()])
    boxes = np.empty((max(box_of.values(), default=0) + 1, total, _COLUMNS))
    book = np.full((3, total), -1)
    book[0, list(box_of)] = list(box_of.values())
    return rows, np.empty(padded), np.zeros((3, *padded)), layout, boxes, book


def _sources() -> dict[int, int]:
    """Each neighbour once, with the rank that lies in the opposite direction."""
    directions = itertools.product((-1, 0, 1), repeat=2)
    source_of = {grid.rank_at(y, x): grid.rank_at(-y, -x) for y, x in directions}
    del source_of[MPI.COMM_WORLD.rank]
    return source_of


def _with_mpicoll(count: int, seed: int, config: Config | None) -> Run:
    torus = grid.mesh(periodic=True)
    near = sorted(_sources())
    rows, charge, fields, layout, boxes, book = _arrays(count, seed, dict.fromkeys(near, 0))
    fold = bind(halo_reduce, charge, 1, torus, out=charge[1:-1, 1:-1], config=config)
    interior = fields[:, 1:-1, 1:-1]
    halo = bind(halo_exchange, interior, 1, torus, axes=(1, 2), out=fields, config=config)
    leavers, dest = boxes[0], book[2]

    def run(steps: int) -> np.ndarray:
        held = count
        for _ in range(steps):
            _deposit(rows, held, charge, layout)
            fold()
            _relax(charge, fields)
            halo()
            stay = _push(rows, held, fields, layout, boxes, book)
            gone = held - stay
            lazy, _counts = exchange(
                leavers[:gone], dest[:gone], torus, neighbours=near, config=config
            )
            arrived = lazy.wait()
            held = stay + len(arrived)
            rows[stay:held] = arrived
        return rows[:held]

    return run


def _with_mpi4py(count: int, seed: int, mpi: Baseline) -> Run:
    source_of, sendrecv = _sources(), mpi.watched(grid.mesh(periodic=True).Sendrecv)
    box_of = {dest: box for box, dest in enumerate(source_of)}
    rows, charge, fields, layout, boxes, book = _arrays(count, seed, box_of)
    fold, halo = grid.periodic_fold(mpi, charge), grid.periodic_halo(mpi, fields)
    double, status, any_tag = MPI.DOUBLE, MPI.Status(), MPI.ANY_TAG
    routes: list[tuple[int, list[Any], int, int]] = [
        (box, [MPI.buffer(boxes[box]), 0, double], dest, source_of[dest])
        for dest, box in box_of.items()
    ]

    def run(steps: int) -> np.ndarray:
        held = count
        for _ in range(steps):
            _deposit(rows, held, charge, layout)
            for call in fold:
                call()
            _relax(charge, fields)
            for call in halo:
                call()
            held = _push(rows, held, fields, layout, boxes, book)
            for box, leavers, dest, source in routes:  # the status spares a round of counts
                leavers[1] = _COLUMNS * book.item(1, box)
                sendrecv(leavers, dest, 0, [rows[held:], double], source, any_tag, status)
                held += status.Get_count(double) // _COLUMNS
        return rows[:held]

    return run


def _by_identity(rows: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(rows[rows[:, -1].argsort()].T)


PROGRAM = Program(
    "particles each", 200, _with_mpicoll, _with_mpi4py, _by_identity, (PERSISTENT_MESSAGES,), 1e-9
)
