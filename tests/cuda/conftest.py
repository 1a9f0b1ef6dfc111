"""These tests run on the double, or on a real GPU if MPICOLL_TEST_GPU=1 (see gpu/check)."""

import gc
import importlib

import pytest

import mpicoll
from mpicoll._engine import background, plan_cache
from mpicoll._process import session
from mpicoll._transports import device_routes
from tests.cuda import double
from tests.cuda.support import ON_GPU, install_double


@pytest.fixture(scope="session")
def _cupy():
    if not ON_GPU:
        return install_double()
    mpicoll.cuda.bind_device()
    return importlib.import_module("cupy")


@pytest.fixture
def cupy(_cupy):
    """CuPy or its double, which has recorded no fault by the end of the test."""
    double.traffic.clear()
    yield _cupy
    gc.collect(0)
    faults, double.faults[:] = list(double.faults), []
    assert not faults


@pytest.fixture
def use_route(cupy, monkeypatch):
    """Sets MPICOLL_CUDA_ROUTE, also for the groups that exist."""

    def use(route):
        monkeypatch.setenv(device_routes.VARIABLE, route)
        if not ON_GPU:  # the double's memory suits every call of every library
            aware = device_routes.Library("MPICH", True)
            monkeypatch.setattr(device_routes, "library", lambda: aware)
            monkeypatch.setattr(background, "stop", lambda: None)  # other tests need the thread
        elif route != "staged" and device_routes.library().is_cuda_aware is False:
            pytest.skip("the MPI library is not CUDA-aware")
        for channel in session.channels:
            channel.cuda_policy = device_routes.own_policy()
        plan_cache.clear()

    return use


@pytest.fixture(params=["staged", "staged-mpi", "moved", "direct"])
def route(request, use_route):
    """The Config for each route. "staged" takes the window on one node."""
    use_route(request.param.removesuffix("-mpi"))
    return mpicoll.Config(transport="mpi" if request.param == "staged-mpi" else "auto")
