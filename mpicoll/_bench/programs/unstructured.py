"""Repeated products with the matrix of an irregular graph: a gather of ghost rows in each step."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mpicoll import IndexMap, bind, ghost_gather
from mpicoll._bench import communicators
from mpicoll._bench.baseline import PERSISTENT_MESSAGES, Baseline, Swap
from mpicoll._bench.programs.program import Program, Run, kernel
from mpicoll._config import Config
from mpicoll._mpi import MPI

LINKS = 7


def graph(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Global columns and weights for each of this rank's rows, and its part of a vector.

    Links reach about as far as in a well-numbered 2-D mesh. A row's weights add up to one.
    """
    comm, reach = MPI.COMM_WORLD, 2 * math.isqrt(rows)
    rng, own = np.random.default_rng((comm.rank, seed)), np.arange(rows) + comm.rank * rows
    columns = (own[:, None] + rng.integers(-reach, reach + 1, (rows, LINKS))) % (rows * comm.size)
    weights = rng.random((rows, LINKS))
    return columns, weights / weights.sum(1, keepdims=True), rng.standard_normal(rows)


def _local_form(rows: int, seed: int) -> tuple[tuple[np.ndarray, ...], np.ndarray, np.ndarray]:
    """The CSR matrix, the sorted ghosts, and two vectors in which those follow the owned rows."""
    columns, weights, x = graph(rows, seed)
    local = columns - MPI.COMM_WORLD.rank * rows
    is_ghost = (local < 0) | (local >= rows)
    ghosts, places = np.unique(columns[is_ghost], return_inverse=True)
    local[is_ghost] = rows + places
    vectors = np.zeros((2, rows + len(ghosts)))
    vectors[0, :rows] = x
    starts = np.arange(0, local.size + 1, LINKS, dtype=np.uint32)
    return (starts, local.astype(np.uint32).ravel(), weights.ravel()), ghosts, vectors


@kernel
def _multiply(starts: Any, columns: Any, values: Any, x: Any, new: Any) -> None:
    for row in range(len(starts) - 1):
        total = 0.0
        for at in range(starts[row], starts[row + 1]):
            total += values[at] * x[columns[at]]
        new[row] = total


@kernel
def _pack(x: Any, wanted: Any, outbox: Any) -> None:
    for at in range(len(wanted)):
        outbox[at] = x[wanted[at]]


def _with_mpicoll(rows: int, seed: int, config: Config | None) -> Run:
    (starts, columns, values), ghosts, vectors = _local_form(rows, seed)
    index_map = IndexMap(rows, ghosts, communicators.split())
    gathers = [
        bind(ghost_gather, x[:rows], index_map, out=x[rows:], config=config) for x in vectors
    ]

    def run(steps: int) -> Any:
        (x, new), (gather, new_gather) = vectors, gathers
        for _ in range(steps):
            gather()
            _multiply(starts, columns, values, x, new)
            x, new = new, x
            gather, new_gather = new_gather, gather
        return x[:rows]

    return run


def _messages(rows: int, ghosts: np.ndarray, vectors: np.ndarray) -> tuple[Any, Any, list[Any]]:
    """The rows to pack, their buffer, and for each vector its swaps."""
    comm = communicators.split()
    rank, size = comm.rank, comm.size
    bounds = ghosts.searchsorted(rows * np.arange(1, size))
    asked = comm.alltoall(np.split(ghosts % rows, bounds))
    wanted = np.concatenate(asked).astype(np.uint32)
    outbox = np.empty(len(wanted))
    sent = np.split(outbox, np.cumsum([len(piece) for piece in asked[:-1]], dtype=int))
    shifts = [((rank + step) % size, (rank - step) % size) for step in range(1, size)]

    def peer(other: int, piece: np.ndarray) -> int:
        return other if len(piece) else MPI.PROC_NULL

    def into(got: list[np.ndarray]) -> list[Swap]:
        return [
            Swap(sent[to], peer(to, sent[to]), got[by], peer(by, got[by]))
            for to, by in shifts
            if len(sent[to]) or len(got[by])
        ]

    return wanted, outbox, [into(np.split(x[rows:], bounds)) for x in vectors]


def _with_mpi4py(rows: int, seed: int, mpi: Baseline) -> Run:
    (starts, columns, values), ghosts, vectors = _local_form(rows, seed)
    wanted, outbox, swaps = _messages(rows, ghosts, vectors)
    gathers = [mpi.swaps(communicators.split(), of_vector) for of_vector in swaps]

    def run(steps: int) -> Any:
        (x, new), (gather, new_gather) = vectors, gathers
        for _ in range(steps):
            _pack(x, wanted, outbox)
            for call in gather:
                call()
            _multiply(starts, columns, values, x, new)
            x, new = new, x
            gather, new_gather = new_gather, gather
        return x[:rows]

    return run


PROGRAM = Program(
    "rows each", 200, _with_mpicoll, _with_mpi4py, lambda x: (x,), (PERSISTENT_MESSAGES,), 1e-12
)
