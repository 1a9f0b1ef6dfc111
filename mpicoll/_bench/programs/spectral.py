"""The nonlinear Schrödinger equation in a periodic cube, by a split-step pseudo-spectral method.

A step transforms the field forwards and back, with transposes between pencils in between. A
dimension of the mesh that has one rank needs no transpose, and both versions leave it out.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mpicoll import all_to_all, bind
from mpicoll._bench import communicators
from mpicoll._bench.baseline import PERSISTENT_COLLECTIVES, Baseline, Calls
from mpicoll._bench.programs import grid
from mpicoll._bench.programs.program import Program, Run, kernel
from mpicoll._config import Config
from mpicoll._mpi import MPI

DT = 1e-2
#: The baseline copies the pieces with NumPy, in place of describing them with datatypes.
_PACKING = "packing"


class _Transpose(NamedTuple):
    comm: MPI.Cartcomm
    source: np.ndarray
    split_axis: int
    target: np.ndarray
    concat_axis: int
    #: Of the pieces along either axis, by rank.
    sizes: list[int]

    def pieces(self, array: np.ndarray, axis: int) -> list[np.ndarray]:
        return np.split(array, np.cumsum(self.sizes[:-1], dtype=int), axis)


def side_of(cells: int) -> int:
    return max(round(math.cbrt(cells)), *grid.mesh_shape())


def wave(cells: int, seed: int) -> np.ndarray:
    """This rank's pencil, which is whole along the last axis."""
    z, y = map(len, _own_ranges(side_of(cells)))
    draws = np.random.default_rng((MPI.COMM_WORLD.rank, seed)).random((z, y, 2 * side_of(cells)))
    return draws.view(np.complex128)


def _own_ranges(side: int) -> list[np.ndarray]:
    places = zip(grid.mesh_shape(), grid.coordinates(), strict=True)
    return [np.array_split(np.arange(side), ranks)[place] for ranks, place in places]


@functools.cache
def _line(dim: int) -> MPI.Cartcomm:
    return communicators.cartesian(grid.mesh_shape(), periodic=False).Sub([dim == 0, dim == 1])


@functools.lru_cache(1)
def _propagator(side: int) -> np.ndarray:
    """For the pencil that is whole along the first axis."""
    squares, (own_y, own_x) = np.fft.fftfreq(side, 1 / side) ** 2, _own_ranges(side)
    total = squares[:, None, None] + squares[own_y, None] + squares[own_x]
    propagator: np.ndarray = np.exp(-1j * DT * total)
    return propagator


@kernel
def _turn_phase(u: Any) -> None:
    for at in range(len(u)):
        u[at] *= complex(1, -DT * (u[at].real ** 2 + u[at].imag ** 2))


def _solver(cells: int, seed: int, calls_for: Callable[[_Transpose], Calls]) -> Run:
    """The versions differ only in the calls that they make for a transpose."""
    side, first = side_of(cells), wave(cells, seed)
    forwards: Calls = []
    back: Calls = []
    u = first
    for axis in (2, 1, 0):
        if axis < 2 and _line(axis).size > 1:
            sizes = [len(piece) for piece in np.array_split(range(side), _line(axis).size)]
            shape = list(u.shape)
            shape[axis], shape[axis + 1] = side, u.shape[axis]
            turned = np.full(shape, 0j)
            forwards += calls_for(_Transpose(_line(axis), u, axis + 1, turned, axis, sizes))
            back[:0] = calls_for(_Transpose(_line(axis), turned, axis, u, axis + 1, sizes))
            u = turned
        forwards.append(functools.partial(np.fft.fft, u, axis=axis, out=u))
        back.insert(0, functools.partial(np.fft.ifft, u, axis=axis, out=u))
    spectrum, propagator, flat = u, _propagator(side), first.reshape(-1)

    def run(steps: int) -> np.ndarray:
        for _ in range(steps):
            for call in forwards:
                call()
            np.multiply(spectrum, propagator, spectrum)
            for call in back:
                call()
            _turn_phase(flat)
        return first

    return run


def _with_mpicoll(cells: int, seed: int, config: Config | None) -> Run:
    def calls_for(turn: _Transpose) -> Calls:
        call = bind(
            all_to_all,
            turn.source,
            turn.split_axis,
            turn.concat_axis,
            turn.comm,
            split_sizes=turn.sizes,
            concat_sizes=turn.sizes,
            out=turn.target,
            config=config,
        )
        return [call]

    return _solver(cells, seed, calls_for)


def _with_datatypes(mpi: Baseline, turn: _Transpose) -> Calls:
    def described(array: np.ndarray, axis: int) -> tuple[Any, ...]:
        datatypes = []
        for piece, start in zip(turn.pieces(array, axis), _starts(turn.sizes), strict=True):
            corner = [start * (other == axis) for other in range(3)]
            subarray = MPI.DOUBLE_COMPLEX.Create_subarray(array.shape, piece.shape, corner)
            datatypes.append(mpi.owned(subarray.Commit()))
        return MPI.buffer(array), ([1] * len(datatypes), [0] * len(datatypes)), datatypes

    sent, got = described(turn.source, turn.split_axis), described(turn.target, turn.concat_axis)
    return mpi.collective(turn.comm, "Alltoallw", sent, got)


def _with_packing(mpi: Baseline, turn: _Transpose) -> Calls:
    """A rank's own piece is copied once, and pieces along the first axis need no packing."""
    rank = turn.comm.rank

    def packed(array: np.ndarray, axis: int) -> tuple[Any, list[tuple[np.ndarray, np.ndarray]]]:
        """The buffer specification, and each piece that is to be packed with its place there."""
        pieces, flat = turn.pieces(array, axis), np.full(array.size, 0j) if axis else array
        counts = [piece.size for piece in pieces]
        starts = _starts(counts)
        counts[rank] = 0
        places = [
            (piece, flat[start : start + count].reshape(piece.shape))
            for piece, start, count in zip(pieces, starts, counts, strict=True)
            if count and axis
        ]
        return (MPI.buffer(flat), (counts, starts), MPI.DOUBLE_COMPLEX), places

    sent, packs = packed(turn.source, turn.split_axis)
    got, unpacks = packed(turn.target, turn.concat_axis)
    own_source = turn.pieces(turn.source, turn.split_axis)[rank]
    own_target = turn.pieces(turn.target, turn.concat_axis)[rank]
    return [
        *(functools.partial(np.copyto, place, piece) for piece, place in packs),
        *mpi.collective(turn.comm, "Alltoallv", sent, got),
        *(functools.partial(np.copyto, piece, place) for piece, place in unpacks),
        functools.partial(np.copyto, own_target, own_source),
    ]


def _starts(lengths: list[int]) -> list[int]:
    return list(itertools.accumulate(lengths[:-1], initial=0))


def _with_mpi4py(cells: int, seed: int, mpi: Baseline) -> Run:
    calls_for = _with_packing if _PACKING in mpi.options else _with_datatypes
    return _solver(cells, seed, functools.partial(calls_for, mpi))


PROGRAM = Program(
    "cells in all",
    16**3,
    _with_mpicoll,
    _with_mpi4py,
    lambda u: (u,),
    (PERSISTENT_COLLECTIVES, _PACKING),
    scale=4**3,
)
