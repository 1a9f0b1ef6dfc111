"""Whole programs with device arrays."""

import json
import re
import textwrap

import pytest

from mpicoll.cuda import _binding, bind_device
from tests.cuda.support import needs_stand_in
from tests.support import jobs

_PRELUDE = """
import os, sys, threading, time
import cupy, numpy as np, pytest
import mpicoll, mpicoll.cuda
from gpu import stand_in
from mpicoll import WORLD
"""


def run(source, **settings):
    return jobs.run_script(_PRELUDE + textwrap.dedent(source), env=settings)


@needs_stand_in
def test_every_thread_has_the_ranks_context(tmp_path):
    trace = tmp_path / "trace.json"
    source = """
        os.environ["OMPI_COMM_WORLD_LOCAL_RANK"] = "1"  # both share the second GPU
        assert mpicoll.cuda.bind_device() == 1
        own = cupy.asarray(np.ones(40_000))
        mpicoll.all_reduce(np.ones(40_000), "sum", WORLD).wait()
        for _ in range(3):
            total = mpicoll.all_gather_single(own, 0, WORLD)
            operation, deadline = WORLD._channel.history[-1], time.monotonic() + 60
            while not operation.finished_at:  # only the progress thread sets that
                assert time.monotonic() < deadline
                time.sleep(0.01)
            assert (total.numpy() == 1).all()
        counters = stand_in.counters()
        assert (counters.without_context, counters.contexts) == (0, 0b10)
        assert counters.ipc_mappings
        mpicoll.all_reduce(own, "sum", WORLD)  # the exit finishes it
    """
    run(source, MPICOLL_TRACE=str(trace)).succeeded()
    events = json.loads(trace.read_text())["traceEvents"]
    transports = [e["args"]["transport"] for e in events if e.get("cat") == "collective"]
    assert sorted(transports) == ["cuda-moved"] * 8 + ["shm"] * 2


def test_a_thread_that_began_before_cuda_and_a_fork_and_a_numpy_rank():
    source = """
        mpicoll.all_reduce(np.ones(40_000), "sum", WORLD).wait()
        own = cupy.asarray(np.ones(40_000))
        from mpi4py.MPI import COMM_WORLD
        if WORLD.rank():
            COMM_WORLD.Barrier()  # so that the call is pending when the other rank forks
        total = mpicoll.all_reduce(own, "sum", WORLD)
        operation, deadline = WORLD._channel.history[-1], time.monotonic() + 60
        if not WORLD.rank():
            if not (child := os.fork()):
                with pytest.raises(mpicoll.CollectiveError, match="forked"):
                    total.wait()
                os._exit(7)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
            COMM_WORLD.Barrier()
        while not operation.finished_at:  # only the progress thread sets that
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert (total.numpy() == 2).all()
        os.write(1, b"right\\n")
        mpicoll.barrier(WORLD)
        mpicoll.all_reduce(own if WORLD.rank() else np.ones(40_000), "sum", WORLD).wait()
    """
    job = run(source)
    assert job.status
    assert job.stdout.count("right") == 2, job.output
    assert "the ranks made calls that do not match" in job.stderr
    assert "on cuda-moved" in job.stderr


def test_a_transport_that_cannot_take_device_memory_is_not_given_any():
    source = """
        from mpicoll._transports import device_routes
        mpicoll.cuda.bind_device()
        total = mpicoll.all_reduce(cupy.asarray(np.ones(40_000)), "sum", WORLD)
        assert (total.numpy() == 2).all()
        print(*device_routes.report())
    """
    ucx = {f"OMPI_MCA_pml_ucx_{name}": "any" for name in ("tls", "devices")}
    job = run(source, OMPI_MCA_pml="ucx", UCX_TLS="self,posix", **ucx)
    assert re.search("CUDA-aware MPI: no: .*UCX.* staged", job.succeeded().stdout)


@needs_stand_in
def test_pinned_memory_is_reused_and_obeys_the_cap():
    source = """
        counters, mebibyte = stand_in.counters(), 1 << 20
        for mebibytes in (1, 1, 1, 1.5, 2, 3, 9, 17):
            own = cupy.empty(int(mebibytes * mebibyte), np.uint8)
            mpicoll.all_reduce(own, "bor", WORLD).wait()
            assert mebibytes > 1 or counters.most_pinned == counters.pinned <= 3 * mebibyte
        for _ in range(300):
            mpicoll.barrier(WORLD)
        assert counters.pinned <= 8 * mebibyte
    """
    run(source, MPICOLL_POOL_MB="8", MPICOLL_CUDA_ROUTE="staged").succeeded()


def test_the_simulation_finds_the_closed_form():
    job = jobs.run_python(jobs.ROOT / "gpu/heat.py", "--points", 21, "--steps", 12)
    assert "VERIFIED" in job.succeeded().stdout


def test_the_benchmark_has_both_baselines_and_checks_its_results(tmp_path):
    path = tmp_path / "bench.json"
    options = f"--device cuda --sizes 8,64K --seconds 0 --json {path}".split()
    jobs.run_python("-m", "mpicoll", "bench", *options).succeeded()
    report = json.loads(path.read_text())
    assert report["hardware"]["gpu"]
    assert [[row["wrong"] for row in case["rows"]] for case in report["cases"]] == [[[], []]] * 6
    assert list(report["cases"][0]["rows"][0]["speedup"]) == ["hand-written", "CUDA-aware"]


@needs_stand_in
@pytest.mark.parametrize(("local_rank", "expected"), [(5, 1), (2, 0)])
def test_ranks_take_the_gpus_in_turn(cupy, monkeypatch, local_rank, expected):
    monkeypatch.setattr(_binding, "_local_rank", lambda: local_rank)
    with cupy.cuda.Device(0):
        assert bind_device() == cupy.cuda.Device().id == expected
