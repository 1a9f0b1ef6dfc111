"""The heat equation on a plate with cold edges: a five-point stencil on a 2-D mesh of ranks.

mpiexec -n 4 python examples/heat.py [--picture heat.png]
"""

import argparse
import importlib.util
import sys
from pathlib import Path

import numpy as np

import mpicoll

ROWS, COLUMNS, STEPS, R = 37, 23, 200, 0.2
# The lowest sine mode keeps its shape, and each step shrinks it by the same factor.
SINES = np.sin(np.pi / (2 * ROWS + 2)) ** 2 + np.sin(np.pi / (2 * COLUMNS + 2)) ** 2
EXACT_DECAY = (1 - 4 * R * SINES) ** STEPS


def lowest_mode(mesh: mpicoll.DeviceMesh) -> np.ndarray:
    y = np.arange(1, ROWS + 1)[mesh.block_slice(ROWS, "y")] / (ROWS + 1)
    x = np.arange(1, COLUMNS + 1)[mesh.block_slice(COLUMNS, "x")] / (COLUMNS + 1)
    return np.outer(np.sin(np.pi * y), np.sin(np.pi * x))


def cool(start: np.ndarray, mesh: mpicoll.DeviceMesh) -> np.ndarray:
    padded = np.pad(start, 1)
    u = padded[1:-1, 1:-1]
    halo = mpicoll.bind(mpicoll.halo_exchange, u, 1, mesh, fill=0.0, corners=False, out=padded)
    for _ in range(STEPS):
        halo.start()
        remaining = (1 - 4 * R) * u  # needs no neighbour, so it runs while the halos travel
        halo.wait()
        neighbours = padded[:-2, 1:-1] + padded[2:, 1:-1] + padded[1:-1, :-2] + padded[1:-1, 2:]
        u[...] = remaining + R * neighbours
    return u


def whole_plate(u: np.ndarray, mesh: mpicoll.DeviceMesh) -> np.ndarray:
    strip = mpicoll.all_gather_single(u, 1, (mesh, "x"), sizes="auto")
    return mpicoll.all_gather_single(strip, 0, (mesh, "y"), sizes="auto").wait()


def draw(path: Path, plate: np.ndarray) -> None:
    from matplotlib.figure import Figure

    figure = Figure((3.6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="x", ylabel="y")
    figure.colorbar(axes.imshow(plate, "hot", vmin=0), label="temperature")
    figure.savefig(path, format="png")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--picture", type=Path, help="save the final temperature as a PNG file")
    picture = parser.parse_args().picture
    if picture and not importlib.util.find_spec("matplotlib"):
        parser.error("--picture needs matplotlib; run `pip install matplotlib`")

    mesh = mpicoll.init_device_mesh("cpu", (-1, -1), mesh_dim_names=("y", "x"))
    start = lowest_mode(mesh)
    u = cool(start, mesh)

    with mpicoll.batch():
        heat_before = mpicoll.all_reduce(start.sum(), "sum", mesh)
        heat_after = mpicoll.all_reduce(u.sum(), "sum", mesh)
        error = mpicoll.all_reduce(abs(u - EXACT_DECAY * start).max(), "max", mesh)
    verified = error < 1e-12

    plate = whole_plate(u, mesh) if picture else None
    if mesh.get_rank() == 0:
        print(f"Heat: {ROWS} x {COLUMNS} points on a {mesh.shape[0]} x {mesh.shape[1]} mesh")
        print(f"decay after {STEPS} steps: {heat_after / heat_before:.13f}")
        verdict = "VERIFIED" if verified else "WRONG"
        print(f"{verdict}: the largest error against the closed form is {error:.1e}", flush=True)
        if plate is not None:
            draw(picture, plate)
    mpicoll.barrier(mesh)  # a rank that exits with an error could end rank 0 before it has printed
    return 0 if verified else 1


if __name__ == "__main__":
    sys.exit(main())
