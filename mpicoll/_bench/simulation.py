"""Cases from simulation codes: exact sums, transposes, particle migration and halos."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from mpicoll import (
    WORLD,
    BoxMap,
    all_to_all,
    exact_sum,
    exchange,
    halo_exchange,
    init_device_mesh,
    redistribute,
)
from mpicoll._bench.case import HAND_WRITTEN, SUBJECT, Case, Contender, Settings, Trial, equal_to
from mpicoll._bench.ramp import Ramp
from mpicoll._mpi import MPI

_FRACTION_BITS = 50
_PARTICLE_FIELDS = 6  # position and velocity


def _exact_sum(settings: Settings, nbytes: int) -> Trial:
    comm, config, n = MPI.COMM_WORLD, settings.config, math.ceil(nbytes / 8)
    # Normal deviates on a fine grid, so that integers give the exact answer.
    draws = np.random.default_rng(comm.rank).standard_normal(n)
    units = np.ldexp(draws, _FRACTION_BITS).astype(np.int64)
    high, low = np.divmod(units, 1 << 26)
    total = comm.allreduce((int(high.sum()) << 26) + int(low.sum())) / (1 << _FRACTION_BITS)
    values, x, out = np.ldexp(units, -_FRACTION_BITS), np.empty(n), np.empty(())
    slack = 1e-12 * n * comm.size

    def scale(version: int) -> float:
        return 2.0 ** (version % 7)

    def over_ranks(partial: Any) -> np.ndarray:
        comm.Allreduce(np.array(partial), out)
        return out

    def is_close(result: Any, version: int) -> bool:
        return bool(abs(result / scale(version) - total) <= slack)

    contenders = [
        Contender(SUBJECT, lambda: exact_sum(x, WORLD, config=config).wait()),
        # A memoryview is the fastest way to feed an array to fsum.
        Contender("math.fsum", lambda: over_ranks(math.fsum(x.data)), is_right=is_close),
        Contender("np.sum", lambda: over_ranks(x.sum()), is_right=is_close),
    ]
    return Trial(
        contenders,
        lambda version: np.multiply(values, scale(version), x),
        equal_to(lambda version: total * scale(version)),
        label=f"{n:,} each",
    )


def _transpose(settings: Settings, nbytes: int) -> Trial:
    comm, config, dtype = MPI.COMM_WORLD, settings.config, np.dtype(np.complex128)
    n = max(round(math.cbrt(nbytes / dtype.itemsize)), comm.size)
    sizes = [len(piece) for piece in np.array_split(range(n), comm.size)]
    edges = list(itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    own, (first, last) = sizes[comm.rank], edges[comm.rank]
    x, shape = np.empty((own, n, n), dtype), (n, own, n)
    counts, uneven = [own * size * n for size in sizes], sizes if n % comm.size else None
    packing, reused = np.empty(x.size, dtype), np.empty(shape, dtype)
    z, y, columns = np.ogrid[:n, :n, :n]

    def field(rows: np.ndarray, planes: np.ndarray, version: int, out: Any = None) -> Any:
        return np.add(planes * n + rows + 1j * version, 1j * n * columns, out)

    def pack(packed: np.ndarray) -> np.ndarray:
        for start, stop in edges:
            piece = packed[own * start * n : own * stop * n]
            piece.reshape(own, stop - start, n)[...] = x[:, start:stop]
        return packed

    def by_hand(packed: np.ndarray, out: np.ndarray) -> np.ndarray:
        comm.Alltoallv([pack(packed), counts], [out, counts])  # the pieces arrive in their places
        return out

    def in_equal_pieces() -> np.ndarray:
        comm.Alltoall(pack(packing), reused)
        return reused

    def ours() -> Any:
        return all_to_all(
            x, 1, 0, WORLD, split_sizes=uneven, concat_sizes=uneven, config=config
        ).wait()

    contenders = [
        Contender(SUBJECT, ours),
        Contender(HAND_WRITTEN, lambda: by_hand(np.empty(x.size, dtype), np.empty(shape, dtype))),
        Contender("reused buffers", lambda: by_hand(packing, reused)),
    ]
    if not uneven:
        contenders.append(Contender("Alltoall", in_equal_pieces))
    return Trial(
        contenders,
        lambda version: field(y, z[first:last], version, x),
        equal_to(lambda version: field(y[:, first:last], z, version)),
        bus_bytes=sizes[0] * (n - sizes[0]) * n * dtype.itemsize,
        label=f"{n}^3",
    )


def _redistribute(settings: Settings, nbytes: int) -> Trial:
    comm, config = MPI.COMM_WORLD, settings.config
    n = max(round(math.cbrt(nbytes / 8)), comm.size)
    slab = init_device_mesh("cpu", (-1,)).block((n, n, n))
    pencil = init_device_mesh("cpu", (-1, -1)).block((n, n, n), axes=(1, 2))
    box_map = BoxMap(slab, pencil, WORLD)

    def field(box: tuple[slice, ...], version: int, out: Any = None) -> Any:
        z, y, x = np.ogrid[box]
        return np.add((z * n + y) * n + 0.25 * version, x, out)

    x, reused, own_out = field(slab, 0), field(pencil, 0), field(pencil, 0)
    ones, zeros = [1] * comm.size, [0] * comm.size
    sent = [x, ones, zeros, [_subarray(slab, box) for box in comm.allgather(pencil)]]
    received = [reused, ones, zeros, [_subarray(pencil, box) for box in comm.allgather(slab)]]

    def with_subarrays() -> Any:
        comm.Alltoallw(sent, received)
        return reused

    contenders = [
        Contender(SUBJECT, lambda: redistribute(x, box_map, out=own_out, config=config).wait()),
        Contender("Alltoallw", with_subarrays),
    ]
    return Trial(
        contenders,
        lambda version: field(slab, version, x),
        equal_to(lambda version: field(pencil, version)),
        bus_bytes=x.nbytes * (comm.size - 1) / comm.size,
        label=f"{n}^3",
    )


def _subarray(own: tuple[slice, ...], other: tuple[slice, ...]) -> MPI.Datatype:
    """The cells that two boxes share, within an array that holds the first."""
    pairs = list(zip(own, other, strict=True))
    return MPI.DOUBLE.Create_subarray(
        [a.stop - a.start for a in own],
        [min(a.stop, b.stop) - max(a.start, b.start) for a, b in pairs],
        [max(b.start - a.start, 0) for a, b in pairs],
    ).Commit()


def _exchange(settings: Settings, nbytes: int) -> Trial:
    comm, config, ranks = MPI.COMM_WORLD, settings.config, MPI.COMM_WORLD.size
    n = math.ceil(nbytes / (8 * _PARTICLE_FIELDS))
    ramp, narrow = Ramp((n, _PARTICLE_FIELDS), np.float64), np.min_scalar_type(ranks - 1)
    particles, dest = ramp.array, np.random.default_rng(comm.rank).integers(ranks, size=n)
    arrivals = comm.alltoall([np.flatnonzero(dest == rank) for rank in range(ranks)])

    def by_hand(keys: np.ndarray) -> np.ndarray:
        ordered = particles.take(np.argsort(keys, kind="stable"), axis=0)
        sent, received = np.bincount(dest, minlength=ranks), np.empty(ranks, np.int64)
        comm.Alltoall(sent, received)
        out = np.empty((received.sum(), _PARTICLE_FIELDS))
        comm.Alltoallv([ordered, sent * _PARTICLE_FIELDS], [out, received * _PARTICLE_FIELDS])
        return out

    def expected(version: int) -> np.ndarray:
        return np.concatenate([ramp.rows(rank, version, at) for rank, at in enumerate(arrivals)])

    contenders = [
        Contender(SUBJECT, lambda: exchange(particles, dest, WORLD, config=config)[0].wait()),
        Contender(HAND_WRITTEN, lambda: by_hand(dest)),
        # NumPy sorts keys of one or two bytes by radix.
        Contender("radix argsort", lambda: by_hand(dest.astype(narrow))),
    ]
    bus_bytes = particles.nbytes * (ranks - 1) / ranks
    return Trial(contenders, ramp.rewrite, equal_to(expected), bus_bytes, f"{n:,} each")


def _halo(settings: Settings, nbytes: int) -> Trial:
    n, comm, config = max(math.isqrt(nbytes // 8), 1), MPI.COMM_WORLD, settings.config
    mesh, ramp = init_device_mesh("cpu", (-1, -1), periodic=True), Ramp((n, n), np.float64)
    row, column = divmod(comm.rank, mesh.shape[1])
    around = np.pad(mesh.mesh, 1, "wrap")[row : row + 3, column : column + 3].tolist()
    up, (left, _, right), down = around[0][1], around[1], around[2][1]
    x, kept, ghosts = ramp.array, np.empty((n + 2, n + 2)), np.empty(n + 2)

    def fill_ghosts(padded: np.ndarray) -> np.ndarray:
        comm.Sendrecv(padded[1], up, 0, padded[-1], down)
        comm.Sendrecv(padded[-2], down, 0, padded[0], up)
        comm.Sendrecv(padded[:, 1].copy(), left, 0, ghosts, right)
        padded[:, -1] = ghosts
        comm.Sendrecv(padded[:, -2].copy(), right, 0, ghosts, left)
        padded[:, 0] = ghosts
        return padded

    def rewrite_kept(version: int) -> None:
        kept[1:-1, 1:-1] = ramp.on_rank(comm.rank, version)

    def expected(version: int) -> np.ndarray:
        parts = (slice(-1, None), slice(None), slice(1))
        return np.block(
            [
                [ramp.on_rank(around[i][j], version, parts[i])[:, parts[j]] for j in range(3)]
                for i in range(3)
            ]
        )

    contenders = [
        Contender(SUBJECT, lambda: halo_exchange(x, 1, mesh, config=config).wait()),
        Contender(HAND_WRITTEN, lambda: fill_ghosts(np.pad(x, 1))),
        Contender("in place", lambda: fill_ghosts(kept), rewrite=rewrite_kept),
    ]
    return Trial(contenders, ramp.rewrite, equal_to(expected), label=f"{n}^2 each")


EXACT_SUM = Case("exact_sum", "float64; the baselines are not exact", _exact_sum, (8 * 10**7,))
TRANSPOSE = Case(
    "all_to_all",
    "transposing a complex128 cube, against packing by hand around Alltoallv",
    _transpose,
    (16 * 128**3,),
)
REDISTRIBUTE = Case(
    "redistribute",
    "a float64 cube from slabs to pencils, against Alltoallw with subarray types",
    _redistribute,
    (8 * 64**3,),
)
EXCHANGE = Case(
    "exchange",
    "particles of 6 float64 to random ranks, against argsort with Alltoallv",
    _exchange,
    (8 * _PARTICLE_FIELDS * 10**6,),
)
HALO = Case(
    "halo_exchange",
    "a float64 block on a periodic 2-D mesh, against np.pad with Sendrecv",
    _halo,
    (8 * 1024**2,),
)
