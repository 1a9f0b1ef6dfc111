"""PyTorch is imported by these fixtures, so that worlds without its tests do not pay for it."""

import sys
import warnings

import pytest


@pytest.fixture(scope="session")
def torch():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # PyTorch's own, about torch.jit
        module = pytest.importorskip("torch")
        import mpicoll.torch  # noqa: F401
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
