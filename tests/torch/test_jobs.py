"""Whole programs, launched as a user launches them."""

import importlib.util
import re
import sys

import pytest

from tests.support import jobs

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def test_the_example_learns_alike_on_one_rank_and_on_two():
    if not jobs.is_mpich():
        pytest.skip("importing PyTorch is slow, and one MPI library is enough")

    def losses(ranks):
        example = jobs.ROOT / "examples" / "data_parallel.py"
        job = jobs.run_python(example, "--steps", 100, ranks=ranks, timeout=300).succeeded()
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", job.stdout)]

    alone = losses(1)
    assert len(alone) == 3
    assert alone[-1] < alone[0] / 10
    assert losses(2) == pytest.approx(alone, rel=0.02)


def test_import_starts_nothing_and_the_backend_can_be_started_again():
    script = """
import sys
import torch, torch.distributed as dist
import mpicoll.torch
assert "mpi4py.MPI" not in sys.modules

for store in (None, dist.HashStore()):
    try:
        dist.init_process_group("mpicoll", rank=1, world_size=2, store=store)
    except ValueError as error:
        print(error)
for backend in ("mpicoll", "gloo", "mpicoll"):
    dist.init_process_group(backend)
    dist.all_reduce(x := torch.ones(1), group=dist.new_group())
    print("sum", x.item())
    dist.destroy_process_group()
"""
    job = jobs.run([sys.executable, "-c", script], timeout=300, env={"GLOO_SOCKET_IFNAME": "lo"})
    output = job.succeeded().stdout
    assert output.count("rank 1 of 2 to PyTorch, but rank 0 of 1 to MPI") == 2
    assert output.count("sum 1.0") == 3


def test_one_ranks_exception_is_shown_and_ends_the_job():
    script = """
        import torch, torch.distributed as dist
        import mpicoll.torch

        dist.init_process_group("mpicoll")
        if dist.get_rank() == 1:
            raise KeyError("no such shard")
        dist.all_reduce(torch.ones(1))
    """
    job = jobs.run_script(script, timeout=300)
    assert job.status != 0
    assert "KeyError: 'no such shard'" in job.stderr
