"""Two shear layers roll up into vortices: a D2Q9 lattice Boltzmann fluid on a periodic 2-D mesh.

mpiexec -n 4 python examples/lattice_boltzmann.py [--steps 1200] [--picture vortices.png]
"""

import argparse
import importlib.util
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import mpicoll

Field = NDArray[np.float64]

CELLS, SPEED, REYNOLDS = 80, 0.1, 2000
OMEGA = 1 / (0.5 + 3 * SPEED * CELLS / REYNOLDS)  # the rate of relaxation sets the viscosity
MOVES = np.array([(dy, dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1)])
WEIGHTS = np.outer((1, 4, 1), (1, 4, 1)).reshape(9, 1, 1) / 36


def equilibrium(density: Field, velocity: Field) -> Field:
    along = 3 * np.tensordot(MOVES, velocity, 1)
    f: Field = WEIGHTS * density * (1 + along + along**2 / 2 - 1.5 * (velocity**2).sum(0))
    return f


def velocity_of(f: Field) -> Field:
    density: Field = f.sum(0)
    return np.tensordot(MOVES.T, f, 1) / density


def collide(f: Field) -> Field:
    return f + OMEGA * (equilibrium(f.sum(0), velocity_of(f)) - f)


def shear_layers(rows: slice, columns: slice) -> Field:
    """A band that flows against the rest, with a slight wave across it."""
    centres = (np.arange(CELLS) + 0.5) / CELLS
    y, x = np.meshgrid(centres[rows], centres[columns], indexing="ij")
    velocity = 0.05 * np.cos(2 * np.pi * x), np.tanh(40 * (0.25 - abs(y - 0.5)))
    return equilibrium(np.ones_like(x), SPEED * np.array(velocity))


def simulate(steps: int, mesh: mpicoll.DeviceMesh) -> Field:
    f = shear_layers(mesh.block_slice(CELLS, "y"), mesh.block_slice(CELLS, "x"))
    _, rows, columns = f.shape
    padded = np.empty((9, rows + 2, columns + 2))
    interior = padded[:, 1:-1, 1:-1]
    # The mesh splits the last two axes. Diagonal moves need the corners, which come by default.
    halo = mpicoll.bind(mpicoll.halo_exchange, interior, 1, mesh, axes=(1, 2), out=padded)
    for _ in range(steps):
        interior[...] = collide(f)
        halo()
        for q, (dy, dx) in enumerate(MOVES):
            f[q] = padded[q, 1 - dy : 1 - dy + rows, 1 - dx : 1 - dx + columns]
    return f


def simulate_alone(steps: int) -> Field:
    """The whole fluid in plain NumPy."""
    f = shear_layers(slice(None), slice(None))
    for _ in range(steps):
        f = np.array([np.roll(p, move, (0, 1)) for p, move in zip(collide(f), MOVES, strict=True)])
    return f


def draw(path: Path, f: Field) -> None:
    from matplotlib.figure import Figure

    uy, ux = velocity_of(f)
    vorticity = np.gradient(uy, axis=1) - np.gradient(ux, axis=0)
    figure, limit = Figure((5, 4), layout="constrained"), abs(vorticity).max()
    axes = figure.add_subplot(xlabel="x", ylabel="y")
    image = axes.imshow(vorticity, "RdBu_r", vmin=-limit, vmax=limit, origin="lower")
    figure.colorbar(image, label="vorticity")
    figure.savefig(path, format="png", bbox_inches="tight")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1200, help="default: 1200")
    parser.add_argument("--picture", type=Path, help="save the final vorticity as a PNG file")
    options = parser.parse_args()
    if options.picture and not importlib.util.find_spec("matplotlib"):
        parser.error("--picture needs matplotlib; run `pip install matplotlib`")

    mesh = mpicoll.init_device_mesh("cpu", (-1, -1), mesh_dim_names=("y", "x"), periodic=True)
    strip = mpicoll.all_gather_single(simulate(options.steps, mesh), 2, (mesh, "x"), sizes="auto")
    f = mpicoll.all_gather_single(strip, 1, (mesh, "y"), sizes="auto").wait()

    verified = False
    if mesh.get_rank() == 0:
        error = abs(f - simulate_alone(options.steps)).max()
        verified = bool(error < 1e-11)
        print(f"Shear layers: {CELLS} x {CELLS} cells on a {mesh.shape[0]} x {mesh.shape[1]} mesh")
        print(f"mean density after {options.steps} steps: {f.sum(0).mean():.10f}")
        print(f"fastest flow across the layers: {abs(velocity_of(f)[0]).max() / SPEED:.4f}")
        verdict = "VERIFIED" if verified else "WRONG"
        print(f"{verdict}: the largest difference from plain NumPy is {error:.1e}", flush=True)
        if options.picture:
            draw(options.picture, f)
    return 0 if mpicoll.broadcast(verified, 0, mesh) else 1


if __name__ == "__main__":
    sys.exit(main())
