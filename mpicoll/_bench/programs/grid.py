"""Blocks on a 2-D mesh of ranks, and their halos by hand, for the mpi4py versions.

A halo is a list of calls with prebuilt arguments, which the time loop makes one after another.
Strided faces are packed by a kernel, which is as fast as a derived datatype or faster.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from mpicoll._bench import communicators
from mpicoll._bench.baseline import Baseline, Calls, Swap
from mpicoll._bench.programs.program import kernel
from mpicoll._mpi import MPI


def block_shape(cells: int) -> tuple[int, int]:
    """The squarest block of exactly that many cells."""
    rows = max(n for n in range(1, math.isqrt(cells) + 1) if cells % n == 0)
    return rows, cells // rows


def mesh_shape() -> tuple[int, int]:
    """There are never more columns than rows."""
    rows, columns = MPI.Compute_dims(MPI.COMM_WORLD.size, 2)
    return rows, columns


def mesh(periodic: bool) -> MPI.Cartcomm:
    return communicators.cartesian(mesh_shape(), periodic)


def coordinates() -> tuple[int, int]:
    return divmod(MPI.COMM_WORLD.rank, mesh_shape()[1])


def rank_at(down: int, right: int) -> int:
    """The rank that many blocks away on a torus."""
    (rows, columns), (row, column) = mesh_shape(), coordinates()
    return (row + down) % rows * columns + (column + right) % columns


@kernel
def _pack(planes: Any, faces: Any, wrap_columns: bool) -> None:
    """The first and last row of each plane's interior, with their ghost cells."""
    for plane in range(len(planes)):
        if wrap_columns:
            for row in range(planes.shape[1]):
                planes[plane, row, 0] = planes[plane, row, -2]
                planes[plane, row, -1] = planes[plane, row, 1]
        for column in range(planes.shape[2]):
            faces[0, plane, column] = planes[plane, 1, column]
            faces[1, plane, column] = planes[plane, -2, column]


@kernel
def _unpack(planes: Any, faces: Any) -> None:
    for plane in range(len(planes)):
        for column in range(planes.shape[2]):
            planes[plane, -1, column] = faces[0, plane, column]
            planes[plane, 0, column] = faces[1, plane, column]


@kernel
def _pack_ghosts(u: Any, faces: Any) -> None:
    for column in range(u.shape[1]):
        faces[0, column], faces[1, column] = u[0, column], u[-1, column]


@kernel
def _add(u: Any, faces: Any, fold_columns: bool) -> None:
    for column in range(u.shape[1]):
        u[-2, column] += faces[0, column]
        u[1, column] += faces[1, column]
    if fold_columns:
        for row in range(1, len(u) - 1):
            u[row, -2] += u[row, 0]
            u[row, 1] += u[row, -1]


def _around(mpi: Baseline, axis: int, faces: np.ndarray) -> tuple[Calls, np.ndarray]:
    """Sends face 0 back and face 1 on, around a ring. Also gives the array in which they arrive."""
    torus = mesh(periodic=True)
    before, after = torus.Shift(axis, 1)
    if before == torus.rank:
        return [], faces
    got = np.empty_like(faces)
    if before == after:  # one message, as mpicoll sends
        return mpi.swaps(torus, [Swap(faces, before, got, after)]), got
    swaps = Swap(faces[0], before, got[0], after), Swap(faces[1], after, got[1], before)
    return mpi.swaps(torus, swaps), got


def _axes_of_torus() -> tuple[list[int], bool]:
    """The axes that need calls, and whether the rows' kernels take care of the columns."""
    is_one_column = mesh_shape()[1] == 1
    return [0] if is_one_column else [1, 0], is_one_column


def periodic_halo(mpi: Baseline, planes: np.ndarray) -> Calls:
    """For a stack of padded blocks. Rows follow columns, and so carry the corners."""
    calls: Calls = []
    axes, is_one_column = _axes_of_torus()
    for axis in axes:
        view = planes.swapaxes(1, 1 + axis)
        faces = np.empty((2, len(view), view.shape[2]))
        messages, got = _around(mpi, axis, faces)
        calls += [
            partial(_pack, view, faces, is_one_column),
            *messages,
            partial(_unpack, view, got),
        ]
    return calls


def periodic_fold(mpi: Baseline, u: np.ndarray) -> Calls:
    """Adds the ghost cells of one padded block to the cells that they mirror."""
    calls: Calls = []
    axes, is_one_column = _axes_of_torus()
    for axis in reversed(axes):
        view = u.swapaxes(0, axis)
        faces = np.empty((2, view.shape[1]))
        messages, got = _around(mpi, axis, faces)
        calls += [
            partial(_pack_ghosts, view, faces),
            *messages,
            partial(_add, view, got, is_one_column),
        ]
    return calls


def bounded_halo(mpi: Baseline, u: np.ndarray) -> Calls:
    """For one padded block, with zeros beyond the edges. Rows travel from where they lie."""
    calls = _in_pairs(mpi, 0, (u[1], u[0]), (u[-2], u[-1]))
    if mesh_shape()[1] > 1:
        view, (faces, got) = u.T[None], np.zeros((2, 2, 1, len(u)))
        messages = _in_pairs(mpi, 1, (faces[0], got[1]), (faces[1], got[0]))
        calls += [partial(_pack, view, faces, False), *messages, partial(_unpack, view, got)]
    return calls


def _in_pairs(mpi: Baseline, axis: int, back: tuple[Any, Any], on: tuple[Any, Any]) -> Calls:
    """Each neighbour along a line swaps with this rank, in an order that forms no chain."""
    place, swaps = coordinates()[axis], []
    for step, (sent, got) in ((-1, back), (1, on)) if place % 2 else ((1, on), (-1, back)):
        if 0 <= place + step < mesh_shape()[axis]:
            peer = rank_at(step * (1 - axis), step * axis)
            swaps.append(Swap(sent, peer, got, peer))
    return mpi.swaps(mesh(periodic=False), swaps)
