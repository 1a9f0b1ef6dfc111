"""PyTorch is imported by these fixtures, so that worlds without its tests do not pay for it."""

import importlib
import sys
import warnings

import pytest

from mpicoll import WORLD


@pytest.fixture(scope="session")
def on_mpich():
    from mpi4py import MPI

    return MPI.get_vendor()[0] == "MPICH"


@pytest.fixture(scope="session")
def torch(on_mpich):
    if WORLD.size() > 3 and not on_mpich:
        pytest.skip("importing PyTorch on four ranks is slow, and one MPI library is enough")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # PyTorch's own, about torch.jit
        module = pytest.importorskip("torch")
        importlib.import_module("mpicoll.torch")
    module.set_num_threads(1)
    return module


@pytest.fixture(scope="module")
def dist(torch):
    """torch.distributed, running on the mpicoll backend."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
            patch.delenv(name, raising=False)
        patch.setattr("sys.excepthook", sys.excepthook)  # PyTorch wraps it
        torch.distributed.init_process_group("mpicoll")
        yield torch.distributed
        torch.distributed.destroy_process_group()


@pytest.fixture
def premul_sum(torch):
    """PyTorch's op, which older releases make only under a private name."""
    theirs = torch.distributed.ReduceOp.PREMUL_SUM
    return theirs if callable(theirs) else torch.distributed._make_nccl_premul_sum
