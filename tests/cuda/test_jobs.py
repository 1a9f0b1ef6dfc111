"""Whole programs. Those with device arrays run on the double."""

import json
import sys
import textwrap

import pytest

from mpicoll.cuda import _binding, bind_device
from tests.cuda import double
from tests.support import jobs

_ON_THE_DOUBLE = """
import sys, threading
import numpy as np
import mpicoll
from mpicoll import WORLD
from mpicoll._transports import device_routes
from tests.cuda.support import install_double
cupy = sys.modules["cupy"] = install_double()
"""
_PRETEND_AWARE = 'device_routes.library = lambda: device_routes.Library("MPICH", True)\n'


def run_on_the_double(source, route="", **env):
    prelude = _ON_THE_DOUBLE + (_PRETEND_AWARE if route else "")
    env = {"MPICOLL_CUDA_ROUTE": route, **env}
    return jobs.run_script(prelude + textwrap.dedent(source), env=env)


def test_importing_starts_nothing():
    source = "import sys, mpicoll.cuda; print({'cupy', 'numba', 'mpi4py.MPI'} & set(sys.modules))"
    assert jobs.run([sys.executable, "-c", source]).succeeded().stdout == "set()\n"


def test_without_cupy_the_error_names_the_extras():
    job = jobs.run_script(
        """
        import sys, mpicoll, pytest
        sys.modules["cupy"] = None
        class Foreign:
            __cuda_array_interface__ = {}
        with pytest.raises(ImportError, match=r"install mpicoll\\[cuda12\\]"):
            mpicoll.all_reduce(Foreign(), "sum", mpicoll.WORLD)
        with pytest.raises(ImportError, match=r"install mpicoll\\[cuda12\\]"):
            mpicoll.cuda.bind_device()
        print(mpicoll.all_reduce(1, "sum", mpicoll.WORLD).tolist())
        """,
        env={"MPICOLL_CUDA_ROUTE": "nonsense"},
    )
    assert job.succeeded().stdout.count("2") == 2


@pytest.mark.parametrize("route", ["", "moved"])
def test_ranks_bind_compute_and_exit_without_waiting(route, tmp_path):
    trace = tmp_path / "trace.json"
    source = """
        assert mpicoll.cuda.bind_device() == WORLD.rank() == cupy.cuda.Device().id
        mpicoll.all_reduce(np.ones(40_000), "sum", WORLD)
        total = mpicoll.all_reduce(cupy.asarray(np.ones(40_000)), "sum", WORLD)
        assert WORLD.rank() == 0 or (total.numpy() == 2).all()
        print(*(thread.name for thread in threading.enumerate()))
    """
    job = run_on_the_double(source, route, MPICOLL_TRACE=str(trace)).succeeded()
    assert ("mpicoll-progress" in job.stdout) == (not route)  # it has no CUDA context
    events = json.loads(trace.read_text())["traceEvents"]
    transports = [e["args"]["transport"] for e in events if e.get("cat") == "collective"]
    assert len(transports) == 4
    assert ("cuda-moved" in transports) == bool(route)


def test_a_numpy_rank_among_device_buffers_ends_the_job():
    source = """
        own = cupy.asarray(np.ones(2)) if WORLD.rank() else np.ones(2)
        mpicoll.all_reduce(own, "sum", WORLD).wait()
    """
    job = run_on_the_double(source, "moved")
    assert job.status
    assert "the ranks made calls that do not match" in job.stderr
    assert "on cuda-moved" in job.stderr


def test_the_benchmark_runs_and_checks_its_results(tmp_path):
    path = tmp_path / "bench.json"
    source = f"""
        import runpy
        sys.argv[1:] = "bench --device cuda --sizes 8,1K --seconds 0 --json {path}".split()
        runpy.run_module("mpicoll", run_name="__main__")
    """
    run_on_the_double(source).succeeded()
    report = json.loads(path.read_text())
    assert report["hardware"]["gpu"] == "double"
    assert [[row["wrong"] for row in case["rows"]] for case in report["cases"]] == [[[], []]] * 4


@pytest.mark.parametrize(
    ("variables", "gpus", "expected"),
    [
        ({"SLURM_LOCALID": "5"}, 4, 1),
        ({"SLURM_LOCALID": "3"}, 1, 0),  # as with --gpus-per-task=1
        ({"SLURM_LOCALID": "0", "OMPI_COMM_WORLD_LOCAL_RANK": "2"}, 4, 2),
        ({"SLURM_LOCALID": "0", "MPI_LOCALRANKID": "3"}, 4, 3),
    ],
)
def test_a_rank_takes_the_gpu_of_its_local_rank(monkeypatch, variables, gpus, expected):
    cupy = double.MODULES["cupy"]
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", lambda: gpus)
    for name in _binding._LOCAL_RANKS:
        monkeypatch.setenv(name, variables.get(name, ""))
    with cupy.cuda.Device(0):
        assert bind_device() == cupy.cuda.Device().id == expected


@pytest.mark.mpi
@pytest.mark.ranks(3, 4)
def test_mpi_knows_the_local_rank_where_the_launcher_is_silent(monkeypatch, comm):
    from mpi4py import MPI

    for name in _binding._LOCAL_RANKS:
        monkeypatch.delenv(name, raising=False)
    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    assert node.allgather(_binding._local_rank()) == list(range(node.size))
    node.Free()
