"""Particles on a ring, which change owner: an exchange and a sum in each step.

A particle is a row of position, velocity and identity. Rank r owns positions from r to r + 1.
A thermostat scales the velocities towards a total energy, so each step needs the last one's sum.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mpicoll import all_reduce, exchange
from mpicoll._bench import communicators
from mpicoll._bench.baseline import PERSISTENT_COLLECTIVES, Baseline, overlapped, prepared
from mpicoll._bench.programs.program import Program, Run, kernel
from mpicoll._config import Config
from mpicoll._mpi import MPI

_FIELDS = 3
#: About a tenth of the particles leave their rank in a step.
_DT = 0.125


def cloud(count: int, seed: int) -> np.ndarray:
    rank = MPI.COMM_WORLD.rank
    rng = np.random.default_rng((rank, seed))
    identities = np.arange(rank * count, (rank + 1) * count)
    return np.column_stack((rank + rng.random(count), rng.standard_normal(count), identities))


@kernel
def _push(rows: Any, count: int, scale: float, ranks: int, dest: Any) -> float:
    """Moves the first `count` rows and finds their owners. Gives their sum of squared speeds."""
    energy, inverse = 0.0, 1 / ranks
    for at in range(count):
        velocity = scale * rows[at, 1]
        position = rows[at, 0] + _DT * velocity
        position -= ranks * np.floor(position * inverse)
        rows[at, 0], rows[at, 1] = position, velocity
        dest[at] = min(int(position), ranks - 1)
        energy += velocity * velocity
    return energy


@kernel
def _pack(rows: Any, count: int, dest: Any, rank: int, outbox: Any, sent: Any, work: Any) -> int:
    """Moves only the leavers, into `outbox` by owner, and fills their holes from the end.

    `sent` gets the number of values for each rank. Gives the number of rows that stay.
    """
    places, leavers, leaving = work[: len(sent)], work[len(sent) :], 0
    for at in range(count):  # without a branch, which would be mispredicted
        leavers[leaving] = at
        leaving += dest[at] != rank
    sent[:] = 0
    for index in range(leaving):
        sent[dest[leavers[index]]] += _FIELDS
    place = 0
    for owner in range(len(sent)):
        places[owner] = place
        place += sent[owner]
    for index in range(leaving - 1, -1, -1):
        at = leavers[index]
        place = places[dest[at]]
        places[dest[at]] += _FIELDS
        count -= 1
        for field in range(_FIELDS):
            outbox[place + field] = rows[at, field]
            rows[at, field] = rows[count, field]
    return count


def _with_mpicoll(count: int, seed: int, config: Config | None) -> Run:
    comm = communicators.duplicate()
    ranks, first = comm.size, cloud(count, seed)
    total = count * ranks
    dest = np.empty(total, np.int64)

    def run(steps: int) -> np.ndarray:
        rows, scale = first, 1.0
        for _ in range(steps):
            held = len(rows)
            energy = all_reduce(_push(rows, held, scale, ranks, dest), "sum", comm, config=config)
            rows = exchange(rows, dest[:held], comm, config=config)[0].wait()
            scale = math.sqrt(total / float(energy))
        return rows

    return run


def _with_mpi4py(count: int, seed: int, mpi: Baseline) -> Run:
    comm = communicators.duplicate()
    rank, ranks, total = comm.rank, comm.size, count * comm.size
    rows, outbox, one = np.empty((total, _FIELDS)), np.empty(total * _FIELDS), np.empty(1)
    rows[:count] = cloud(count, seed)
    dest, work, sent, got = (np.empty(n, np.int64) for n in (total, ranks + total, ranks, ranks))
    counting = mpi.collective(comm, "Alltoall", prepared(sent, ranks), prepared(got, ranks))
    energy_and_counts = overlapped(mpi.all_reduce(comm, one, MPI.SUM), counting)
    alltoallv, leavers, double = mpi.watched(comm.Alltoallv), MPI.buffer(outbox), MPI.DOUBLE

    def run(steps: int) -> np.ndarray:
        held, scale = count, 1.0
        for _ in range(steps):
            one[0] = _push(rows, held, scale, ranks, dest)
            held = _pack(rows, held, dest, rank, outbox, sent, work)
            for call in energy_and_counts:
                call()
            counts = got.tolist()
            alltoallv([leavers, sent.tolist(), double], [rows[held:], counts, double])
            held += sum(counts) // _FIELDS
            scale = math.sqrt(total / one.item())
        return rows[:held]

    return run


def _by_identity(rows: np.ndarray) -> tuple[np.ndarray, ...]:
    return tuple(rows[rows[:, 2].argsort()].T)


PROGRAM = Program(
    "particles each",
    600,
    _with_mpicoll,
    _with_mpi4py,
    _by_identity,
    (PERSISTENT_COLLECTIVES,),
    1e-9,
)
