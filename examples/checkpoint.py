"""Dye that drifts in a periodic box, with a checkpoint that any number of ranks can read.

mpiexec -n 4 python examples/checkpoint.py dye.bin --until 100
mpiexec -n 3 python examples/checkpoint.py dye.bin --until 200 --restart
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import mpicoll

Field = NDArray[np.float64]

SHAPE, DIFFUSION, DRIFT = (45, 32), 0.15, 0.2
# The file holds the number of the step as an int64, and then the whole field in C order.
HEADER_BYTES, ROW_BYTES = 8, 8 * SHAPE[1]


def first_drop(block: tuple[slice, ...]) -> Field:
    y, x = np.ogrid[block]
    drop: Field = 1 / (1 + (y - 12) ** 2 + (x - 20) ** 2)
    return drop


def advanced(padded: Field) -> Field:
    u, left = padded[1:-1, 1:-1], padded[1:-1, :-2]
    neighbours = padded[:-2, 1:-1] + padded[2:, 1:-1] + left + padded[1:-1, 2:]
    return u + DIFFUSION * (neighbours - 4 * u) - DRIFT * (u - left)


def own_slab(mesh: mpicoll.DeviceMesh) -> tuple[slice, ...]:
    """Whole rows are contiguous in the file, so each rank reads or writes a single piece."""
    return mpicoll.DeviceMesh.from_group(mesh, "cpu").block(SHAPE)


def save(path: Path, step: int, u: Field, mesh: mpicoll.DeviceMesh) -> None:
    slab = own_slab(mesh)
    rows = mpicoll.redistribute(u, mpicoll.BoxMap(mesh.block(SHAPE), slab, mesh)).wait()
    # The old checkpoint stays until the new one is whole, in case the job is killed meanwhile.
    partial = path.with_name(f"{path.name}.partial")
    file = MPI.File.Open(mesh.comm, str(partial), MPI.MODE_WRONLY | MPI.MODE_CREATE)
    if mesh.get_rank() == 0:
        file.Write_at(0, np.array([step], np.int64))
    file.Write_at(HEADER_BYTES + slab[0].start * ROW_BYTES, rows)
    file.Sync()
    file.Close()
    mpicoll.barrier(mesh)
    if mesh.get_rank() == 0:
        partial.replace(path)


def load(path: Path, mesh: mpicoll.DeviceMesh) -> tuple[int, Field]:
    slab, step = own_slab(mesh), int(np.fromfile(path, np.int64, count=1)[0])
    field = np.memmap(path, np.float64, "r", HEADER_BYTES, SHAPE)
    spread = mpicoll.BoxMap(slab, mesh.block(SHAPE), mesh)
    return step, mpicoll.redistribute(field[slab], spread).wait()


def in_plain_numpy(steps: int) -> Field:
    whole = first_drop(np.s_[0 : SHAPE[0], 0 : SHAPE[1]])
    for _ in range(steps):
        whole = advanced(np.pad(whole, 1, "wrap"))
    return whole


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="the checkpoint, which is written at the end")
    parser.add_argument("--until", type=int, default=100, help="the step at which to stop")
    parser.add_argument("--restart", action="store_true", help="go on from the checkpoint")
    options = parser.parse_args()
    if options.restart and not options.file.is_file():
        parser.error(f"{options.file} does not exist; run without --restart first")

    mesh = mpicoll.init_device_mesh("cpu", (-1, -1), periodic=True)
    block = mesh.block(SHAPE)
    first, u = load(options.file, mesh) if options.restart else (0, first_drop(block))
    last = max(first, options.until)
    for _ in range(first, last):
        u = advanced(mpicoll.halo_exchange(u, 1, mesh, corners=False).wait())
    save(options.file, last, u, mesh)

    verified = bool(mpicoll.all_reduce((u == in_plain_numpy(last)[block]).all(), "land", mesh))
    if mesh.get_rank() == 0:
        print(f"Checkpoint: steps {first} to {last} on a {mesh.shape[0]} x {mesh.shape[1]} mesh")
        verdict = "VERIFIED" if verified else "WRONG"
        print(f"{verdict}: compared bit for bit with an unbroken run in plain NumPy", flush=True)
    mpicoll.barrier(mesh)
    return 0 if verified else 1


if __name__ == "__main__":
    sys.exit(main())
