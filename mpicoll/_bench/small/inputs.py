"""The names that the statements of `calls` may use."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

import mpicoll
from mpicoll._bench import communicators
from mpicoll._bench.baseline import prepared
from mpicoll._config import Config, default_config
from mpicoll._mpi import MPI

#: Taken in turn, so that none comes back before a cache of 1,024 plans has dropped it.
DISTINCT_LENGTHS = 2000

_FROM_NUMPY = ("add", "bincount", "concatenate", "empty", "multiply", "pad", "stack", "zeros")
_DTYPES = ("float32", "float64", "int64")
_FROM_MPI = ("DOUBLE", "DOUBLE_INT", "IN_PLACE", "MAX", "MINLOC", "buffer")


def namespace(config: Config | None, version: int) -> dict[str, Any]:
    """All ranks must call it. Each version has other values in arrays of the same shapes."""
    usual = config or default_config()
    rng = np.random.default_rng((MPI.COMM_WORLD.rank, version))
    return {
        **{name: getattr(mpicoll, name) for name in mpicoll.__all__},
        **{name: getattr(np, name) for name in _FROM_NUMPY},
        **{name: np.dtype(name) for name in _DTYPES},
        **{name: getattr(MPI, name) for name in _FROM_MPI},
        **_groups(),
        **_values(rng),
        **_feeds(rng),
        **_neighbourhood(),
        "prepared": prepared,
        "fsum": math.fsum,
        "pair": np.dtype([("value", np.double), ("index", np.intc)], align=True),
        "config": config,
        "over_mpi": dataclasses.replace(usual, transport="mpi"),
    }


@functools.cache
def _groups() -> dict[str, Any]:
    comm = communicators.duplicate()
    rank, size = comm.rank, comm.size
    torus = mpicoll.init_device_mesh("cpu", (-1, -1), mesh_dim_names=("y", "x"), comm=comm)
    return {
        "comm": comm,
        "rank": rank,
        "size": size,
        "ranks": list(range(size)),
        "ring": communicators.ring(),
        "rotation": [(source + 1) % size for source in range(size)],
        "before": (rank - 1) % size,
        "after": (rank + 1) % size,
        "torus": torus,
        "column": comm.Split(rank % torus.shape[1], rank),
    }


@functools.cache
def _neighbourhood() -> dict[str, Any]:
    rank, size, before, after = (_groups()[name] for name in ("rank", "size", "before", "after"))
    neighbours, shared_rows = sorted({before, after} - {rank}), np.array([6, 1, 4, 3])
    comm = communicators.duplicate()
    near_ranks = sorted([rank, *neighbours])
    routes = {after: before, before: after} if size > 1 else {}
    return {
        "shared_rows": shared_rows,
        "index_map": mpicoll.IndexMap(8, 8 * after + shared_rows, comm),
        "box_map": mpicoll.BoxMap(
            np.s_[8 * rank : 8 * rank + 8], np.s_[8 * after + 2 : 8 * after + 6], comm
        ),
        "neighbours": neighbours,
        "near_ranks": near_ranks,
        "near_dest": np.resize(near_ranks, 8),
        "routes": list(routes.items()),
        "status": MPI.Status(),
    }


def _whole(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Whole numbers as float64, whose sums are the same in any order."""
    return rng.integers(1, 100, shape).astype(np.float64)


def _values(rng: np.random.Generator) -> dict[str, Any]:
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    three = [_whole(rng, 8) for _ in range(3)]
    three_pieces = [_whole(rng, 8 * size) for _ in range(3)]
    number, second, third = (_whole(rng, 3) + 0.5).tolist()
    sizes = [4 + other % 8 for other in range(size)]
    settings = {"step": int(number), "dt": second, "scheme": "upwind", "converged": False}
    particles = _whole(rng, 200, 6)
    return {
        "settings": settings,
        "settings_for_each": [settings | {"rank": other} for other in range(size)],
        "particles": particles,
        "columns": list(particles.T.copy()),
        "owners": rng.integers(size, size=len(particles)),
        "x": three[0],
        "four": _whole(rng, 4),
        "ten": _whole(rng, 10),
        "three": three,
        "joined": 8 * size,
        "pieces": three_pieces[0],
        "three_pieces": three_pieces,
        "dims": [0, 0, 0],
        "slab": _whole(rng, 2, 4 * size),
        "strided": _whole(rng, 16)[::2],
        "wide": rng.standard_normal(8) * 10.0 ** rng.integers(-3, 4, 8),
        "dest": (np.arange(8) + rank) % size,
        "narrow": np.min_scalar_type(size - 1),  # NumPy sorts one or two bytes by radix
        "uneven": _whole(rng, sizes[rank]),
        "sizes": sizes,
        "total": sum(sizes),
        "number": number,
        "second": second,
        "third": third,
        "integer": int(number),
    }


def _feeds(rng: np.random.Generator) -> dict[str, Any]:
    rank, size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    values = _whole(rng, DISTINCT_LENGTHS).astype(np.float32)
    dests = np.random.default_rng(rank).integers(size, size=DISTINCT_LENGTHS)
    shared, own = (
        (np.random.default_rng(seed).permutation(DISTINCT_LENGTHS) + 1).tolist()
        for seed in (size, rank)
    )
    return {
        "nothing": [None],
        "most": DISTINCT_LENGTHS * size,
        "same_on_all_ranks": [values[:n] for n in shared],
        "own_to_each_rank": [values[:n] for n in own],
        "rows_and_dests": [(values[:n], dests[:n]) for n in own],
    }
