"""Pipelined conjugate gradients for a 2-D Poisson problem, with the same bits on any rank count.

    mpiexec -n 4 python examples/cg.py [--save solution.npy]

Plain CG must wait for a dot product twice an iteration. Ghysels and Vanroose's pipelined form
has both dot products in one place, and applies the matrix while they are being summed.
"""

import argparse
import hashlib
import sys

import numpy as np
from numpy.typing import NDArray

import mpicoll

Field = NDArray[np.float64]

ROWS, COLUMNS, TOLERANCE, MAX_ITERATIONS = 45, 31, 1e-9, 500


def right_hand_side(mesh: mpicoll.DeviceMesh) -> Field:
    y = np.arange(ROWS)[mesh.block_slice(ROWS, "y")] / ROWS
    x = np.arange(COLUMNS)[mesh.block_slice(COLUMNS, "x")] / COLUMNS
    return 1 + np.outer(y, x * x)


def laplacian(u: Field, mesh: mpicoll.DeviceMesh) -> Field:
    """The matrix: minus the five-point Laplacian, with zeros beyond the edge."""
    padded = mpicoll.halo_exchange(u, 1, mesh)
    return 4 * u - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]


def dot(u: Field, v: Field, mesh: mpicoll.DeviceMesh) -> mpicoll.AsyncCollectiveTensor[Field]:
    """Everything else is elementwise, so only this sum could depend on how the grid is split."""
    return mpicoll.exact_sum(u * v, mesh)


def solve(b: Field, mesh: mpicoll.DeviceMesh) -> tuple[Field, int]:
    """The solution and the number of iterations. With A the matrix, w = Ar, s = Ap and z = As."""
    x = p = s = z = np.zeros_like(b)
    r, w = b, laplacian(b, mesh)
    enough = TOLERANCE**2 * dot(b, b, mesh)
    alpha, previous_gamma = 1.0, np.inf  # which makes the first beta zero
    for iteration in range(MAX_ITERATIONS):
        with mpicoll.batch():  # one message for both
            gamma, delta = dot(r, r, mesh), dot(w, r, mesh)
        q = laplacian(w, mesh)  # the sums travel meanwhile
        if gamma <= enough:
            return x, iteration
        beta = gamma / previous_gamma
        alpha, previous_gamma = float(gamma / (delta - beta * gamma / alpha)), float(gamma)
        p, s, z = r + beta * p, w + beta * s, q + beta * z
        x, r, w = x + alpha * p, r - alpha * s, w - alpha * z
    return x, MAX_ITERATIONS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--save", metavar="FILE.npy", help="save the solution")
    path = parser.parse_args().save

    mesh = mpicoll.init_device_mesh("cpu", (-1, -1), mesh_dim_names=("y", "x"))
    b = right_hand_side(mesh)
    x, iterations = solve(b, mesh)

    # The solver's own residual comes from a recurrence, and drifts from the true one.
    r = b - laplacian(x, mesh)
    residual = np.sqrt(dot(r, r, mesh) / dot(b, b, mesh))
    verified = residual < 10 * TOLERANCE

    strip = mpicoll.all_gather_single(x, 1, (mesh, "x"), sizes="auto")
    solution = mpicoll.all_gather_single(strip, 0, (mesh, "y"), sizes="auto")
    if mesh.get_rank() == 0:
        print(f"CG: {ROWS} x {COLUMNS} unknowns on a {mesh.shape[0]} x {mesh.shape[1]} mesh")
        print(f"SHA-256 of the solution: {hashlib.sha256(solution.tobytes()).hexdigest()[:16]}")
        verdict = "VERIFIED" if verified else "WRONG"
        print(f"{verdict}: residual {residual:.3e} after {iterations} iterations", flush=True)
        if path:
            np.save(path, solution)
    mpicoll.barrier(mesh)  # a rank that exits with an error could end rank 0 before it has printed
    return 0 if verified else 1


if __name__ == "__main__":
    sys.exit(main())
