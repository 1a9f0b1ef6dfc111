"""Conjugate gradients on a sparse matrix split by rows: a gather and two sums in each step."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mpicoll import all_gather_single, all_reduce
from mpicoll._bench import communicators
from mpicoll._bench.baseline import PERSISTENT_COLLECTIVES, Baseline, prepared
from mpicoll._bench.programs.program import Program, Run, kernel
from mpicoll._config import Config
from mpicoll._mpi import MPI


def system(rows: int, seed: int) -> tuple[np.ndarray, ...]:
    """This rank's rows of a shifted five-point Laplacian in CSR form, and of the right side."""
    rank, n = MPI.COMM_WORLD.rank, rows * MPI.COMM_WORLD.size
    rng, width = np.random.default_rng((rank, seed)), math.isqrt(n)
    own = np.arange(rank * rows, (rank + 1) * rows)
    columns = (own[:, None] + (-width, -1, 0, 1, width)) % n
    values = np.full(columns.shape, -1.0)
    values[:, 2] = rng.uniform(4.05, 4.1, rows)
    starts = np.arange(0, columns.size + 1, 5, dtype=np.uint32)
    return starts, columns.astype(np.uint32).ravel(), values.ravel(), rng.standard_normal(rows)


@kernel
def _multiply(starts: Any, columns: Any, values: Any, whole: Any, p: Any, q: Any) -> float:
    """q = A p. Gives this rank's share of p . q."""
    dot = 0.0
    for row in range(len(q)):
        total = 0.0
        for at in range(starts[row], starts[row + 1]):
            total += values[at] * whole[columns[at]]
        q[row] = total
        dot += p[row] * total
    return dot


@kernel
def _descend(x: Any, r: Any, p: Any, q: Any, alpha: float) -> float:
    """Gives this rank's share of r . r."""
    dot = 0.0
    for row in range(len(x)):
        x[row] += alpha * p[row]
        r[row] -= alpha * q[row]
        dot += r[row] * r[row]
    return dot


@kernel
def _turn(p: Any, r: Any, beta: float) -> None:
    for row in range(len(p)):
        p[row] = r[row] + beta * p[row]


def _with_mpicoll(rows: int, seed: int, config: Config | None) -> Run:
    comm = communicators.duplicate()
    starts, columns, values, r = system(rows, seed)
    x, p, q = np.zeros(rows), r.copy(), np.empty(rows)

    def run(steps: int) -> np.ndarray:
        rr = float(all_reduce(r @ r, "sum", comm, config=config))
        for _ in range(steps):
            whole = all_gather_single(p, 0, comm, config=config).wait()
            partial = _multiply(starts, columns, values, whole, p, q)
            pq = float(all_reduce(partial, "sum", comm, config=config))
            partial = _descend(x, r, p, q, rr / pq)
            old, rr = rr, float(all_reduce(partial, "sum", comm, config=config))
            _turn(p, r, rr / old)
        return x

    return run


def _with_mpi4py(rows: int, seed: int, mpi: Baseline) -> Run:
    comm = communicators.duplicate()
    starts, columns, values, r = system(rows, seed)
    x, q, whole, one = np.zeros(rows), np.empty(rows), np.empty(rows * comm.size), np.empty(1)
    p = whole[comm.rank * rows :][:rows]
    p[:] = r
    gather = mpi.collective(comm, "Allgather", MPI.IN_PLACE, prepared(whole, comm.size))
    total = mpi.all_reduce(comm, one, MPI.SUM)

    def run(steps: int) -> np.ndarray:
        one[0] = r @ r
        for call in total:
            call()
        rr = one.item()
        for _ in range(steps):
            for call in gather:
                call()
            one[0] = _multiply(starts, columns, values, whole, p, q)
            for call in total:
                call()
            one[0] = _descend(x, r, p, q, rr / one.item())
            for call in total:
                call()
            old, rr = rr, one.item()
            _turn(p, r, rr / old)
        return x

    return run


PROGRAM = Program(
    "rows each", 300, _with_mpicoll, _with_mpi4py, lambda x: (x,), (PERSISTENT_COLLECTIVES,), 1e-9
)
