"""The communicators that the cases make for themselves, as real codes do.

Both sides of a comparison use the same one. Each is made once, by all ranks, and numbers the
ranks as the world does.
"""

from __future__ import annotations

import functools

from mpicoll._mpi import MPI


@functools.cache
def duplicate() -> MPI.Intracomm:
    return MPI.COMM_WORLD.Dup()


@functools.cache
def split() -> MPI.Intracomm:
    """One colour for all, or two ranks would send nothing."""
    return MPI.Intracomm(MPI.COMM_WORLD.Split(0, MPI.COMM_WORLD.rank))


@functools.cache
def cartesian(shape: tuple[int, ...], periodic: bool) -> MPI.Cartcomm:
    return MPI.COMM_WORLD.Create_cart(shape, [periodic] * len(shape), reorder=False)


def ring() -> MPI.Cartcomm:
    return cartesian((MPI.COMM_WORLD.size,), periodic=True)
