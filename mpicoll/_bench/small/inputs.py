"""The names that the statements of `calls` may use."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

import mpicoll
from mpicoll._config import Config, default_config
from mpicoll._mpi import MPI

#: Taken in turn, so that none comes back before a cache of 1,024 plans has dropped it.
DISTINCT_LENGTHS = 2000

_FROM_NUMPY = ("bincount", "concatenate", "empty", "zeros")
_DTYPES = ("float32", "float64", "int32", "int64")
_FROM_MPI = ("BXOR", "DOUBLE", "DOUBLE_INT", "IN_PLACE", "MAX", "MIN", "MINLOC", "PROD", "SUM")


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
        **_reused(rng, config),
        "fsum": math.fsum,
        "pair": np.dtype([("value", np.double), ("index", np.intc)], align=True),
        "config": config,
        "with_timeout": dataclasses.replace(usual, timeout=600),
        "over_mpi": dataclasses.replace(usual, transport="mpi"),
    }


@functools.cache
def _groups() -> dict[str, Any]:
    comm = MPI.COMM_WORLD
    rank, size = comm.rank, comm.size
    named = mpicoll.new_group(range(size), name="small calls")
    torus = mpicoll.init_device_mesh("cpu", (-1, -1), mesh_dim_names=("y", "x"), periodic=True)
    row, column = divmod(rank, torus.shape[1])
    around = np.pad(torus.mesh, 1, "wrap")[row : row + 3, column : column + 3].tolist()
    return {
        "comm": comm,
        "rank": rank,
        "size": size,
        "process_group": named,
        "group_name": named.group_name,
        "ranks": list(range(size)),
        "nested_ranks": [list(range(size))],  # one row, or two ranks would send nothing
        "ring": mpicoll.init_device_mesh("cpu", (size,), periodic=True),
        "rotation": [(source + 1) % size for source in range(size)],
        "before": (rank - 1) % size,
        "after": (rank + 1) % size,
        "before_or_null": rank - 1 if rank else MPI.PROC_NULL,
        "after_or_null": rank + 1 if rank + 1 < size else MPI.PROC_NULL,
        "torus": torus,
        "column": comm.Split(column, rank),
        "up": around[0][1],
        "down": around[2][1],
        "left": around[1][0],
        "right": around[1][2],
    }


@functools.cache
def _neighbourhood() -> dict[str, Any]:
    rank, size, before, after = (_groups()[name] for name in ("rank", "size", "before", "after"))
    neighbours, shared_rows = _groups()["ring"].neighbours(), np.array([6, 1, 4, 3])
    near_ranks = sorted([rank, *neighbours])
    routes = {after: before, before: after} if size > 1 else {}
    return {
        "shared_rows": shared_rows,
        "index_map": mpicoll.IndexMap(8, 8 * after + shared_rows, mpicoll.WORLD),
        "box_map": mpicoll.BoxMap(
            np.s_[8 * rank : 8 * rank + 8], np.s_[8 * after + 2 : 8 * after + 6], mpicoll.WORLD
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
    x, y, z = three = [_whole(rng, 8) for _ in range(3)]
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
        "x": x,
        "y": y,
        "z": z,
        "three": three,
        "joined": 8 * size,
        "pieces": three_pieces[0],
        "three_pieces": three_pieces,
        "three_by_rank": [pieces.reshape(size, 8) for pieces in three_pieces],
        "dims": [0, 0, 0],
        "slab": _whole(rng, 2, 4 * size),
        "block": _whole(rng, 4, 4),
        "cube": _whole(rng, 2, 2, 2),
        "strided": _whole(rng, 16)[::2],
        "integers": x.astype(np.int32),
        "wide": rng.standard_normal(8) * 10.0 ** rng.integers(-3, 4, 8),
        "dest": (np.arange(8) + rank) % size,
        "narrow": np.min_scalar_type(size - 1),  # NumPy sorts one or two bytes by radix
        "uneven": _whole(rng, sizes[rank]),
        "sizes": sizes,
        "total": sum(sizes),
        "lengths": np.empty(size, np.int64),
        "divisor": np.array(float(size)),
        "number": number,
        "second": second,
        "third": third,
        "integer": int(number),
        "double": np.float64(number),
        "single": np.float32(number),
    }


def _reused(rng: np.random.Generator, config: Config | None) -> dict[str, Any]:
    """Each contender writes to arrays of its own, or their results could not differ."""
    four, ten = _whole(rng, 4), _whole(rng, 10)
    four_by_hand, padded, by_hand = np.zeros(4), ten.copy(), ten.copy()
    return {
        "four": four,
        "bound": mpicoll.bind(
            mpicoll.all_reduce, four, "sum", mpicoll.WORLD, out=np.zeros(4), config=config
        ),
        "four_by_hand": four_by_hand,
        "from_four": [four, MPI.DOUBLE],
        "into_four": [four_by_hand, MPI.DOUBLE],
        "eight": np.zeros(8),
        "eight_by_hand": np.zeros(8),
        "ten": ten,
        "padded": padded,
        "interior": padded[1:-1],
        "padded_by_hand": by_hand,
        "first_ghost": [by_hand[:1], MPI.DOUBLE],
        "first_cell": [by_hand[1:2], MPI.DOUBLE],
        "last_cell": [by_hand[-2:-1], MPI.DOUBLE],
        "last_ghost": [by_hand[-1:], MPI.DOUBLE],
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
        "ops": [("sum", MPI.SUM), ("max", MPI.MAX), ("min", MPI.MIN)],
        "same_on_all_ranks": [values[:n] for n in shared],
        "own_to_each_rank": [values[:n] for n in own],
        "rows_and_dests": [(values[:n], dests[:n]) for n in own],
    }
