"""On a CUDA-aware library, data stays on the GPU, and a rank's costs do not grow with the group."""

import re

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, _tuning
from tests.cuda.support import assert_equal, counting, last_transport, needs_stand_in, on_device
from tests.support.arrays import reduced, values

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(8)]

MESSAGE = 16 * _tuning.MIB
#: The widest element, since the stand-in takes a thread's time for each.
WIDE = np.dtype(np.complex128)


def bytes_sent():
    """By the latest call. Its plan has a step for each message."""
    plan = str(WORLD._channel.history[-1].plan)
    return sum(map(int, re.findall(r"MPI_Isend\([^,]+, (\d+),", plan)))


@needs_stand_in
def test_16_mebibytes_never_reach_the_host(cupy, use_route, rank, size):
    use_route("auto")
    ramp = np.arange(MESSAGE // WIDE.itemsize).astype(WIDE)
    own, total, share = cupy.asarray(ramp + rank), size * ramp + sum(range(size)), len(ramp) // size
    # Open MPI sends through the host until two ranks have set up CUDA IPC.
    for _ in range(2):
        mpicoll.all_gather_single(own[: share // 4], 0, WORLD).wait()
    gathered = (ramp[:share] + np.arange(size)[:, None]).ravel()
    for call, expected, most_sent in [
        (lambda: mpicoll.all_reduce(own, "sum", WORLD), total, 2),
        (
            lambda: mpicoll.reduce_scatter_single(own, "sum", 0, WORLD),
            total.reshape(size, -1)[rank],
            1,
        ),
        (lambda: mpicoll.all_gather_single(own[:share], 0, WORLD), gathered, 1),
        (lambda: mpicoll.broadcast(own, 3, WORLD), ramp + 3, 1),
    ]:
        pool = cupy.cuda.MemoryPool()  # an empty one, so that the stand-in sees every allocation
        with cupy.cuda.using_allocator(pool.malloc), counting() as done:
            result = call().wait()
        assert (done.to_host, done.to_device, last_transport()) == (0, 0, "cuda-moved")
        assert 0 < bytes_sent() <= most_sent * MESSAGE
        assert done.allocated - result.nbytes <= 2 * MESSAGE
        assert_equal(result, expected)


@pytest.mark.parametrize("route", ["moved"], indirect=True)
def test_a_rank_may_go_straight_into_a_barrier(cupy, route, comm, rank, size):
    """Its progress thread posts the later rounds, without which its peers would never come."""
    own = cupy.asarray(np.full(3000, rank + 1))
    results = [
        mpicoll.all_reduce(own, "sum", WORLD),
        mpicoll.broadcast(own, 2, WORLD),
        mpicoll.scan(own, "sum", WORLD),
        mpicoll.reduce(own[None], "sum", size - 1, WORLD)[:1],
    ]
    if rank % 2:
        mpicoll.wait_tensors(results[::-1])
    comm.Barrier()
    sums = np.cumsum(np.arange(size) + 1)
    firsts = [sums[-1], 3, sums[rank], *[sums[-1]] * (rank == size - 1)]
    assert [x for result in results for x in np.unique(result.numpy())] == firsts


@pytest.mark.parametrize("route", ["moved"], indirect=True)
def test_an_all_reduce_in_several_stages(cupy, route, monkeypatch, rng, rank, size):
    monkeypatch.setattr(_tuning, "DEVICE_FAN", 2)
    local = rng.spawn(size)[rank]
    for op, dtype in (("avg", "f2"), ("sum", "c16")):
        rows = values(rng, (size, 3, 50), np.dtype(dtype))
        own = on_device(local, rows[rank])
        assert_equal(mpicoll.all_reduce(own, op, WORLD), reduced(op, rows))
        assert str(WORLD._channel.history[-1].plan).count("TEST_MPI") >= 4
        assert_equal(mpicoll.all_reduce(own, op, WORLD, out=own), reduced(op, rows))
    own = cupy.asarray(np.full(100, 2048 if rank == 0 else 0.25, np.float16))
    assert_equal(mpicoll.all_reduce(own, "avg", WORLD), np.full(100, 256.25, np.float16))
