"""Two electron beams trap each other: electrostatic particle-in-cell on a ring of ranks.

    mpiexec -n 4 python examples/particle_in_cell.py [--picture beams.png]

An electron is a row of position, velocity and identity. Lengths are in cells, and times in
inverse plasma frequencies. Fixed ions make the plasma neutral.
"""

import argparse
import importlib.util
import sys
from pathlib import Path

import numpy as np

import mpicoll

CELLS, PER_CELL, STEPS, DT = 64, 64, 240, 0.1
WAVENUMBER = 2 * np.pi / CELLS
BEAM_SPEED = np.sqrt(3 / 8) / WAVENUMBER  # at which the ring's longest wave grows fastest


def beams(cells: slice) -> np.ndarray:
    """Evenly spaced electrons that go left and right in turn, with a slight ripple in speed."""
    identity = np.arange(cells.start * PER_CELL, cells.stop * PER_CELL)
    x = (identity + 0.5) / PER_CELL
    v = BEAM_SPEED * (-1.0) ** identity * (1 + 1e-3 * np.sin(WAVENUMBER * x))
    return np.column_stack((x, v, identity))


def enclosing(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The two cells whose centres enclose each position, and their linear weights."""
    left, weight = np.divmod(x - 0.5, 1)
    return left.astype(int) + np.array([[0], [1]]), np.array([1 - weight, weight])


def push(electrons: np.ndarray, field: np.ndarray) -> None:
    electrons[:, 1] -= DT * field
    electrons[:, 0] = (electrons[:, 0] + DT * electrons[:, 1]) % CELLS


def simulate(ring: mpicoll.DeviceMesh) -> np.ndarray:
    own, rank, neighbours = ring.block_slice(CELLS), ring.get_local_rank(), ring.neighbours()
    borders = np.cumsum(ring.block_sizes(CELLS))[:-1]
    electrons = beams(own)
    density, field = np.zeros((2, own.stop - own.start + 2))  # with a ghost cell at each end
    fold = mpicoll.bind(mpicoll.halo_reduce, density, 1, ring, out=density[1:-1])
    halo = mpicoll.bind(mpicoll.halo_exchange, field[1:-1], 1, ring, out=field)
    for _ in range(STEPS):
        cells, weights = enclosing(electrons[:, 0])
        cells -= own.start - 1
        density[:] = np.bincount(cells.ravel(), weights.ravel(), len(density))
        charge = 1 - fold() / PER_CELL

        # Gauss's law: the field is the charge to the left, less a constant that makes its mean 0.
        on_lower_ranks = mpicoll.scan(charge.sum(), "sum", ring, exclusive=True)
        enclosed = charge.cumsum() - charge / 2 + float(on_lower_ranks)
        field[1:-1] = enclosed - float(mpicoll.all_reduce(enclosed.sum(), "sum", ring)) / CELLS
        halo()
        push(electrons, (weights * field[cells]).sum(0))

        owner = borders.searchsorted(electrons[:, 0], "right")
        leaves = owner != rank
        arrived, _ = mpicoll.exchange(electrons[leaves], owner[leaves], ring, neighbours=neighbours)
        electrons = np.concatenate((electrons[~leaves], arrived))
    return electrons


def simulate_alone() -> np.ndarray:
    """The whole plasma in plain NumPy."""
    electrons = beams(slice(0, CELLS))
    for _ in range(STEPS):
        cells, weights = enclosing(electrons[:, 0])
        cells %= CELLS
        charge = 1 - np.bincount(cells.ravel(), weights.ravel(), CELLS) / PER_CELL
        enclosed = charge.cumsum() - charge / 2
        push(electrons, (weights * (enclosed - enclosed.mean())[cells]).sum(0))
    return electrons


def draw(path: Path, electrons: np.ndarray) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="position in cells", ylabel="velocity in beam speeds")
    for beam in electrons[::2], electrons[1::2]:
        axes.plot(beam[:, 0], beam[:, 1] / BEAM_SPEED, ".", markersize=2)
    figure.savefig(path, format="png")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--picture", type=Path, help="save the final phase space as a PNG file")
    picture = parser.parse_args().picture
    if picture and not importlib.util.find_spec("matplotlib"):
        parser.error("--picture needs matplotlib; run `pip install matplotlib`")

    ring = mpicoll.init_device_mesh("cpu", (-1,), periodic=True)
    electrons = mpicoll.all_gather_single(simulate(ring), 0, ring, sizes="auto").wait()

    verified = False
    if ring.get_rank() == 0:
        electrons, alone = electrons[electrons[:, 2].argsort()], simulate_alone()
        error = abs(electrons - alone).max() if len(electrons) == len(alone) else np.inf
        verified = bool(error < 1e-6)  # the instability amplifies rounding errors too
        turned = np.mean(electrons[:, 1] * (-1.0) ** electrons[:, 2] < 0)
        print(f"Two streams: {len(electrons)} electrons in {CELLS} cells, ranks={ring.size()}")
        print(f"going backwards after {STEPS} steps: {turned:.1%}")
        verdict = "VERIFIED" if verified else "WRONG"
        print(f"{verdict}: the largest difference from plain NumPy is {error:.1e}", flush=True)
        if picture:
            draw(picture, electrons)
    return 0 if mpicoll.broadcast(verified, 0, ring) else 1


if __name__ == "__main__":
    sys.exit(main())
