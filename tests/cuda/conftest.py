"""gpu/check runs these tests with real CuPy, on a GPU or on the stand-in."""

import importlib
import os

import pytest

import mpicoll
from gpu import stand_in
from mpicoll._engine import plan_cache
from mpicoll._process import session
from mpicoll._transports import cuda_support, device_routes

_NEED_NO_GPU = ("test_rounds.py", "test_routes.py", "test_without_a_gpu.py")


def pytest_ignore_collect(collection_path):
    is_left_out = (
        not os.environ.get("MPICOLL_TEST_GPU") and collection_path.name not in _NEED_NO_GPU
    )
    return is_left_out or None


def pytest_configure():
    if os.environ.get("MPICOLL_TEST_GPU") and "OMPI_COMM_WORLD_SIZE" in os.environ:
        importlib.import_module("mpicoll.cuda").bind_device()  # before MPI starts, as users should


@pytest.fixture
def cupy():
    module = importlib.import_module("cupy")
    yield module
    module.cuda.Device().synchronize()
    assert not (stand_in.IS_ACTIVE and stand_in.counters().without_context)


@pytest.fixture
def use_route(cupy, monkeypatch):
    """Sets MPICOLL_CUDA_ROUTE for one test, also for the groups that exist."""
    default = device_routes.own_policy()

    def use(route):
        monkeypatch.setenv(device_routes.VARIABLE, route)
        if route == "direct" and stand_in.IS_ACTIVE:
            # Open MPI plays a library that reduces device buffers, by reading them on the host.
            stand_in.expose(True)
            aware = cuda_support.Library("MPICH", True)
            monkeypatch.setattr(device_routes, "library", lambda: aware)
        elif route != "staged" and device_routes.library().is_cuda_aware is False:
            pytest.skip("the MPI library is not CUDA-aware")
        for channel in session.channels:
            channel.cuda_policy = device_routes.own_policy()
        plan_cache.clear()

    yield use
    while any(channel.pending for channel in session.channels):
        mpicoll.progress()
    if stand_in.IS_ACTIVE:
        stand_in.expose(False)
    # A group that kept the direct route would now hand Open MPI memory that it cannot read.
    for channel in session.channels:
        channel.cuda_policy = default
    plan_cache.clear()


@pytest.fixture(params=["staged", "staged-mpi", "moved", "direct"])
def route(request, use_route):
    """The Config for each route. "staged" takes the window on one node."""
    use_route(request.param.removesuffix("-mpi"))
    return mpicoll.Config(transport="mpi" if request.param == "staged-mpi" else "auto")
