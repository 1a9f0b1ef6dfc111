"""Stream order, lifetimes, and who waits for whom."""

import concurrent.futures
import time

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, ReduceOp
from tests.cuda.support import assert_equal, delay, needs_double

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]

# On an array of ones with a row for each rank: the call, and the value of every element.
CALLS = {
    "all_reduce": lambda x, **how: (mpicoll.all_reduce(x, "sum", WORLD, **how), len(x)),
    "premul": lambda x, **how: (
        mpicoll.all_reduce(x, ReduceOp.PREMUL_SUM(x), WORLD, **how),
        len(x),
    ),
    "all_gather": lambda x, **how: (mpicoll.all_gather_single(x, 0, WORLD, **how), 1),
    "transpose": lambda x, **how: (mpicoll.all_to_all(x, 0, 1, WORLD, **how), 1),
    "halo": lambda x, **how: (mpicoll.halo_exchange(x, 1, _line(), fill=1, **how), 1),
    "exact_sum": lambda x, **how: (mpicoll.exact_sum(x, WORLD, **how), x.size * len(x)),
}


def _line():
    return mpicoll.init_device_mesh("cuda", (WORLD.size(),))


@pytest.fixture(params=CALLS)
def call(request, cupy, route, size):
    """Warmed up, so that no group is made and no kernel is compiled within a test."""

    def start(x):
        return CALLS[request.param](x, config=route)

    start(cupy.asarray(np.ones((size, 6))))[0].wait()
    return start


def test_the_input_is_captured_in_stream_order(cupy, call, size):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        own = cupy.empty((size, 6))
        delay(cupy)
        own.fill(1)
        result, value = call(own)
        own.fill(-5)
        stream.synchronize()
        assert_equal(result, np.full(result.shape, value, float))


def test_the_result_is_ready_for_any_stream(cupy, call, size):
    with cupy.cuda.Stream(non_blocking=True):
        result, value = call(cupy.asarray(np.ones((size, 6))))
        delay(cupy)
    for _ in range(2):
        with cupy.cuda.Stream(non_blocking=True):
            np.testing.assert_array_equal((result + 1).get(), value + 1)


def test_no_other_stream_is_waited_for(cupy, route, size):
    stream, own = cupy.cuda.Stream(non_blocking=True), cupy.asarray(np.ones(8))
    default = cupy.cuda.get_current_stream()
    default.synchronize()
    with stream:  # allocating and compiling may synchronise, so this fills the pools
        mpicoll.all_reduce(own, "sum", WORLD, config=route).wait()
    delay(cupy, 2)
    with stream:
        result = mpicoll.all_reduce(own, "sum", WORLD, config=route)
        delay(cupy, 2)
        result.wait()
    assert (default.done, stream.done) == (False, False)
    assert result.tolist() == [size] * 8
    stream.synchronize()


def test_a_call_does_not_wait_for_peers_and_its_buffers_outlive_it(cupy, call, comm, rank, size):
    if rank:
        comm.Barrier()
    call(cupy.asarray(np.ones((size, 6))))
    result, value = call(cupy.asarray(np.ones((size, 6))))
    if not rank:
        assert not result.is_completed()
        recycled = [cupy.asarray(np.full((size, 6), -5.0)) for _ in range(8)]
        cupy.cuda.get_current_stream().synchronize()
        comm.Barrier()
    assert_equal(result, np.full(result.shape, value, float))
    while WORLD._channel.pending or _line()._whole._channel.pending:
        mpicoll.progress()
    assert rank or all((x.get() == -5).all() for x in recycled)


def test_a_late_peer_reads_buffers_that_the_pool_has_not_reused(cupy, route, comm, rank, size):
    """MPI copies a small message at once, but leaves a large one for the receiver to fetch."""

    def start():
        own = cupy.asarray(np.ones((size, 20_000)))
        return [
            mpicoll.all_to_all(own, 0, 1, WORLD, config=route),
            mpicoll.reduce_scatter_single(own, "avg", 0, WORLD, config=route),
        ]

    mpicoll.wait_tensors(start())
    if rank:
        comm.Barrier()
        assert all((result.numpy() == 1).all() for result in start())
    else:
        start()
        cupy.asarray(np.full((size, 20_000), -5.0)).get()
        comm.Barrier()
    while WORLD._channel.pending:
        mpicoll.progress()


def test_peers_need_nothing_from_a_rank_that_is_busy_in_mpi(cupy, route, comm, rank, size):
    """The array is beyond every eager limit, and large enough for the progress thread."""
    own = cupy.asarray(np.full(40_000, rank))
    gathered = mpicoll.all_gather_single(own, 0, WORLD, config=route)
    total = mpicoll.all_reduce(own[:3000], "sum", WORLD, config=route)
    if rank:
        mpicoll.wait_tensors([total, gathered])
    comm.Barrier()
    assert_equal(gathered, np.repeat(np.arange(size), 40_000))
    assert_equal(total, np.full(3000, sum(range(size))))


def test_a_wait_times_out_and_can_be_repeated(cupy, route, comm, rank, size):
    own = cupy.asarray(np.ones(2))
    mpicoll.all_reduce(own, "sum", WORLD, config=route).wait()
    if rank:
        comm.Barrier()
    result = mpicoll.all_reduce(own, "sum", WORLD, "late", config=route)
    if not rank:
        with pytest.raises(mpicoll.CollectiveTimeout, match=r"(?s)tag 'late'.*test_streams\.py"):
            result.wait(0.02)
        comm.Barrier()
    while not result.is_completed():
        time.sleep(0.001)
    assert result.tolist() == [size] * 2


def test_several_threads_wait_for_one_result(cupy, call, size):
    result, value = call(cupy.asarray(np.ones((size, 6))))
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda _: result.wait(), range(3)))
    assert_equal(result, np.full(result.shape, value, float))


@needs_double
def test_the_input_need_not_be_on_the_current_device(cupy, call, size):
    with cupy.cuda.Device(1):
        own = cupy.asarray(np.ones((size, 6)))
    result, value = call(own)
    assert (result.device.id, result.wait().device.id, cupy.cuda.Device().id) == (1, 1, 0)
    assert_equal(result, np.full(result.shape, value, float))
