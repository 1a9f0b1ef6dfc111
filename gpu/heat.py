"""The heat equation on CuPy arrays: a five-point stencil on a 2-D mesh, with a GPU for each rank.

mpiexec -n 4 python gpu/heat.py [--points 4096] [--steps 1000]
sbatch slurm/gpu.sbatch gpu/heat.py
"""

import argparse
import sys
import time

import cupy
import numpy as np

import mpicoll
import mpicoll.cuda

R = 0.2  # the diffusivity times the time step, over the square of the spacing
_add_neighbours = cupy.ElementwiseKernel(
    "float64 north, float64 south, float64 west, float64 east",
    "float64 total",
    f"total += {R} * (north + south + west + east)",
    "add_neighbours",
)


def lowest_mode(mesh: mpicoll.DeviceMesh, points: int) -> np.ndarray:
    """This rank's block of it. It keeps its shape as the plate cools."""
    sine = np.sin(np.pi * np.arange(1, points + 1) / (points + 1))
    rows, columns = mesh.block((points, points))
    return np.outer(sine[rows], sine[columns])


def cool(start: np.ndarray, mesh: mpicoll.DeviceMesh, steps: int) -> cupy.ndarray:
    padded = cupy.asarray(np.pad(start, 1))
    u = padded[1:-1, 1:-1]
    halo = mpicoll.bind(mpicoll.halo_exchange, u, 1, mesh, fill=0.0, corners=False, out=padded)
    for _ in range(steps):
        halo.start()
        following = (1 - 4 * R) * u  # needs no neighbour, so it runs while the halos travel
        halo.wait(stream=cupy.cuda.get_current_stream())
        sides = padded[:-2, 1:-1], padded[2:, 1:-1], padded[1:-1, :-2], padded[1:-1, 2:]
        u[...] = _add_neighbours(*sides, following)
    return u


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--points", type=int, default=4096, help="along each side of the plate")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()

    mpicoll.cuda.bind_device()
    mesh = mpicoll.init_device_mesh("cuda", (-1, -1))
    start, began = lowest_mode(mesh, options.points), time.perf_counter()
    # A CUDA-aware MPI's own copies would wait for all kernels on the default stream.
    with cupy.cuda.Stream(non_blocking=True):
        u = cool(start, mesh, options.steps)
        heat = float(mpicoll.exact_sum(u, mesh))
        found = u.get()
    seconds = time.perf_counter() - began

    decay = (1 - 8 * R * np.sin(np.pi / (2 * options.points + 2)) ** 2) ** options.steps
    error = float(mpicoll.all_reduce(abs(found - decay * start).max(), "max", mesh))
    is_right = error < 1e-10
    if mesh.get_rank() == 0:
        print(f"Heat: {options.points} x {options.points} points on a mesh of {mesh.shape} GPUs")
        print(f"{options.steps} steps took {seconds:.2f} s with compiling, and leave {heat:.9g}")
        verdict = "VERIFIED" if is_right else "WRONG"
        print(f"{verdict}: the largest error against the closed form is {error:.1e}", flush=True)
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
