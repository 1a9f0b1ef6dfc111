"""Fit a diffusion coefficient to an observed field, by gradients through a distributed stencil.

    mpiexec -n 4 python examples/fit_diffusion.py

Each rank steps its own rows of the grid. The backward pass sends the gradients of the ghost
cells back to their owners, so every figure equals that of a run on one rank.
"""

import torch

import mpicoll

CELLS, TIME_STEPS, TRUE_COEFFICIENT = 48, 20, 0.2


def diffuse(u: torch.Tensor, coefficient: torch.Tensor, mesh: mpicoll.DeviceMesh) -> torch.Tensor:
    for _ in range(TIME_STEPS):
        p = mpicoll.halo_exchange(u, 1, mesh, mode="edge").wait()  # no flux through the walls
        u = u + coefficient * (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u)
    return u


def main() -> None:
    torch.set_num_threads(1)
    rank, size = mpicoll.WORLD.rank(), mpicoll.WORLD.size()
    mesh = mpicoll.init_device_mesh("cpu", (size, 1))

    x = torch.linspace(-1, 1, CELLS, dtype=torch.float64)
    initial = torch.exp(-20 * ((x[:, None] - 0.1) ** 2 + x**2)).tensor_split(size)[rank]
    observed = diffuse(initial, torch.tensor(TRUE_COEFFICIENT, dtype=torch.float64), mesh)

    coefficient = torch.tensor(0.05, dtype=torch.float64, requires_grad=True)
    for step in range(1, 11):
        misfit = (diffuse(initial, coefficient, mesh) - observed).square().sum()
        (share,) = torch.autograd.grad(misfit, coefficient)  # each rank has a copy of it
        total, gradient = mpicoll.all_reduce(torch.stack([misfit.detach(), share]), "sum", mesh)
        if total < 1e-16:
            break
        with torch.no_grad():
            coefficient -= 2 * total / gradient  # to the bottom of a parabola that reaches 0
        if rank == 0:
            print(f"step {step}  gradient {gradient:.6e}  coefficient {coefficient:.6f}")


if __name__ == "__main__":
    main()
