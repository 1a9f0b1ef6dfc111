"""Whole programs, launched as a user launches them."""

import importlib.util
import re
import sys

import pytest

from tests.support import jobs

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def test_the_examples_learn_alike_on_one_rank_and_on_two():
    if not jobs.is_mpich():
        pytest.skip("importing PyTorch is slow, and one MPI library is enough")
    script = """
        import runpy, sys

        sys.argv[1:] = ["--steps", "100"]
        for name in ("data_parallel", "fit_diffusion"):
            runpy.run_path(f"examples/{name}.py", run_name="__main__")
    """

    def figures(ranks):
        job = jobs.run_script(script, ranks=ranks, timeout=300, cwd=jobs.ROOT).succeeded()
        patterns = (r"loss ([\d.]+)", r"gradient (\S+)", r"coefficient ([\d.]+)")
        return [list(map(float, re.findall(pattern, job.stdout))) for pattern in patterns]

    losses, gradients, coefficients = figures(1)
    assert len(losses) == 3 < len(gradients) < 10
    assert losses[-1] < losses[0] / 10
    assert coefficients[-1] == pytest.approx(0.2, rel=1e-4)
    on_two = figures(2)
    assert on_two[0] == pytest.approx(losses, rel=0.02)
    assert on_two[1] == pytest.approx(gradients, rel=1e-5)
    assert on_two[2] == pytest.approx(coefficients)


def test_each_step_loads_only_what_it_needs_and_the_backend_can_be_started_again():
    script = """
import datetime, sys
import torch, torch.distributed as dist
import mpicoll

rendezvous = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
before, x = dict(rendezvous), torch.ones(2, requires_grad=True)
mpicoll.wait_tensor(mpicoll.all_reduce(x, "sum", mpicoll.WORLD) * 2).sum().backward()
assert "torch._dynamo" not in sys.modules and rendezvous == before

graphs = []
@torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
def step(x):
    return mpicoll.all_reduce(x + 1, "sum", mpicoll.WORLD) * 2

assert step(x).tolist() == [4, 4] and len(graphs) == 1 and "mpicoll.start" in graphs[0]
assert "mpicoll.torch" not in sys.modules

import mpicoll.torch
for store in (None, dist.HashStore()):
    try:
        dist.init_process_group("mpicoll", rank=1, world_size=2, store=store)
    except ValueError as error:
        print(error)
for number, backend in enumerate(("mpicoll", "gloo", "mpicoll")):
    dist.init_process_group(backend)
    dist.all_reduce(x := torch.ones(1), group=dist.new_group())
    print("sum", x.item())
    if backend == "mpicoll":  # a receive that is left over must not take the next group's message
        receive = dist.group.WORLD.recv([got := torch.tensor([-1])], 0, 0)
    if number == 2:
        dist.group.WORLD.send([torch.tensor([number])], 0, 0)
        receive.wait(datetime.timedelta(seconds=20))
        print("message", got.item())
    dist.destroy_process_group()
"""
    job = jobs.run([sys.executable, "-c", script], timeout=300, env={"GLOO_SOCKET_IFNAME": "lo"})
    output = job.succeeded().stdout
    assert output.count("rank 1 of 2 to PyTorch, but rank 0 of 1 to MPI") == 2
    assert output.count("sum 1.0") == 3
    assert "message 2" in output


def test_only_compiling_fails_on_a_release_that_lacks_a_name_for_tracing():
    script = """
import sys
import torch, torch.distributed as dist
import mpicoll

mpicoll._torch.private._PATHS["comptime"] += "_is_gone"
import mpicoll.torch
assert "mpi4py.MPI" not in sys.modules

dist.init_process_group("mpicoll")
dist.all_reduce(x := torch.ones(2))
step = lambda x: mpicoll.all_reduce(x, "sum", mpicoll.WORLD) * 2
print(step(x).tolist())
apart = torch.compiler.disable(step)
print(torch.compile(lambda x: apart(x) + 1, backend="eager")(x).tolist())
torch.compile(step, backend="eager")(x)
"""
    job = jobs.run([sys.executable, "-c", script], timeout=300)
    assert job.stdout.splitlines() == ["[2.0, 2.0]", "[3.0, 3.0]"]
    assert re.search("cannot trace mpicoll on PyTorch 2.*comptime.*disable", job.stderr)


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


def test_a_store_is_opened_only_when_another_backend_needs_one():
    script = """
        import os, pathlib, re, torch, torch.distributed as dist
        import mpicoll.torch
        from mpi4py import MPI

        def listening():
            links = {os.path.realpath(x) for x in pathlib.Path("/proc/self/fd").iterdir()}
            rows = [row.split() for row in pathlib.Path("/proc/net/tcp").read_text().splitlines()]
            own = re.findall(r"socket:.([0-9]+)", str(links))
            return {row[1] for row in rows if row[3] == "0A" and row[9] in own}

        before = listening()
        dist.init_process_group("mpicoll")
        dist.all_reduce(torch.ones(1), group=dist.new_group())
        assert listening() == before
        dist.barrier()
        if dist.get_rank():  # rank 0, which serves the store, is busy elsewhere
            gloo = dist.new_group([1], backend="gloo", use_local_synchronization=True)
            gloo.get_group_store().set("key", "value")
        MPI.COMM_WORLD.Barrier()
        assert listening() > before
    """
    jobs.run_script(script, timeout=300, env={"GLOO_SOCKET_IFNAME": "lo"}).succeeded()
