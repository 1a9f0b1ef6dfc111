"""Data-parallel training: each rank holds a share of the samples, and all hold the same model.

    mpiexec -n 2 python examples/data_parallel.py [--compile]

DistributedDataParallel averages the gradients on the mpicoll backend. The model itself calls
mpicoll, to centre its features on the mean of all ranks' samples, and gradients flow back
through that call. The losses therefore do not depend on the number of ranks.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

import mpicoll
import mpicoll.torch  # registers the backend, and lets torch.compile trace mpicoll

SAMPLES, FEATURES, HIDDEN = 840, 8, 64


class CentreOverRanks(nn.Module):
    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features - mpicoll.all_reduce(features.mean(0), "avg", mpicoll.WORLD)


def own_samples() -> tuple[torch.Tensor, torch.Tensor]:
    rank, size = dist.get_rank(), dist.get_world_size()
    if SAMPLES % size:
        raise SystemExit(f"{size} ranks cannot share {SAMPLES} samples evenly")
    inputs = torch.randn(SAMPLES, FEATURES, generator=torch.Generator().manual_seed(1))
    targets = inputs[:, :1] * inputs[:, 1:2] + inputs[:, 2:3].sin()
    return inputs[rank::size], targets[rank::size]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    options = parser.parse_args()

    dist.init_process_group("mpicoll")  # the rank and the world come from MPI
    torch.set_num_threads(1)
    torch.manual_seed(0)
    inputs, targets = own_samples()
    layers = nn.Sequential(
        nn.Linear(FEATURES, HIDDEN), nn.ReLU(), CentreOverRanks(), nn.Linear(HIDDEN, 1)
    )
    if options.compile:
        layers.compile(fullgraph=True)
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    for step in range(1, options.steps + 1):
        loss = nn.functional.mse_loss(model(inputs), targets)
        mean_loss = mpicoll.all_reduce(loss.detach(), "avg", mpicoll.WORLD)  # returns at once
        optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if dist.get_rank() == 0 and (step == 1 or step % 50 == 0):
            print(f"step {step:4}  loss {mean_loss:.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
