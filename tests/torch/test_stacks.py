"""The backend under PyTorch's training stacks and PyTorch's own tests, beside gloo."""

import importlib
import importlib.util
import re
import sys

import pytest

from tests.support import jobs
from tests.worlds import MPICH_OVER_TCP, WORLDS

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


@pytest.mark.mpi
@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore")
def test_the_stacks_equal_gloo(torch, monkeypatch):
    monkeypatch.setattr("sys.excepthook", sys.excepthook)  # PyTorch wraps it
    assert importlib.import_module("tests.torch.stacks").assert_same_on_both_backends() == 22


def test_the_stacks_and_gradients_on_a_2x2_mesh_of_two_nodes():
    if not jobs.is_mpich():
        pytest.skip("only MPICH takes one machine for two nodes")
    script = """
        import numpy as np, torch, mpicoll
        from tests.torch import rules, stacks

        torch.set_num_threads(1)
        count = stacks.assert_same_on_both_backends()
        rules.check(torch, np.random.default_rng(0), rules.all_rules(torch, 4))
        print(f"{count} stacks on {mpicoll.WORLD._channel.history[-1].transport}")
    """
    settings = MPICH_OVER_TCP | WORLDS["two-nodes"].nodes
    job = jobs.run_script(script, ranks=4, env=settings, timeout=600).succeeded()
    assert job.stdout.count("22 stacks on nodes") == 4


@pytest.mark.parametrize(("ranks", "fewest"), [(2, 95), (3, 115)])
def test_pytorchs_own_tests(ranks, fewest):
    job = jobs.run_python("-m", "tests.torch.pytorch_suite", ranks=ranks, timeout=600).succeeded()
    assert int(re.search(r"(\d+) passed, 0 failed", job.stdout)[1]) >= fewest
