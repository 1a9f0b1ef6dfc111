"""Stream order, lifetimes, and who waits for whom."""

import concurrent.futures
import time

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, ReduceOp
from mpicoll.cuda._device import gpus
from tests.cuda.support import assert_equal, delay, kept_busy, last_transport, needs_stand_in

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
        delay(cupy, 0.02)
        own.fill(1)
        result, value = call(own)
        own.fill(-5)
        stream.synchronize()
        assert_equal(result, np.full(result.shape, value, float))


def test_the_result_is_ready_for_any_stream(cupy, call, size):
    with cupy.cuda.Stream(non_blocking=True):
        result, value = call(cupy.asarray(np.ones((size, 6))))
        delay(cupy, 0.02)
    for _ in range(2):
        with cupy.cuda.Stream(non_blocking=True):
            np.testing.assert_array_equal((result + 1).get(), value + 1)


def test_a_host_array_is_read_before_the_call_returns(cupy, route, size):
    own, factor = cupy.asarray(np.ones(1000)), np.arange(1000.0)
    with mpicoll.batch():
        total = mpicoll.all_reduce(own, ReduceOp.PREMUL_SUM(factor), WORLD, config=route)
        factor.fill(-5)
    assert_equal(total, size * np.arange(1000.0))


def test_no_other_stream_is_waited_for(cupy, route, size):
    stream, own = cupy.cuda.Stream(non_blocking=True), cupy.asarray(np.ones(8))
    other = cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.get_current_stream().synchronize()
    with stream:  # allocating and compiling may synchronise, so this fills the pools
        mpicoll.all_reduce(own, "sum", WORLD, config=route).wait()
    with kept_busy(other), stream:
        result = mpicoll.all_reduce(own, "sum", WORLD, config=route)
        with kept_busy(stream):
            result.wait()
            assert (other.done, stream.done) == (False, False)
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


@needs_stand_in
def test_the_input_need_not_be_on_the_current_device(cupy, call, size):
    here = cupy.cuda.Device().id
    with cupy.cuda.Device(1 - here):
        own = cupy.asarray(np.ones((size, 6)))
    result, value = call(own)
    assert (result.device, result.wait().device) == (own.device, own.device)
    assert_equal(result, np.full(result.shape, value, float))
    assert cupy.cuda.Device().id == here


def test_a_stream_that_is_made_current_by_use_stays_so(cupy, call, size):
    stream, earlier = cupy.cuda.Stream(non_blocking=True), cupy.cuda.get_current_stream()
    own = cupy.asarray(np.full((6, size), -5.0))
    earlier.synchronize()
    stream.use()
    try:
        for _ in range(2):
            delay(cupy, 0.02)
            own.fill(1)
            result, value = call(own.T)
            own.fill(-5)
            result.wait()
            assert cupy.cuda.get_current_stream() is stream
            assert_equal(result, np.full(result.shape, value, float))
    finally:
        earlier.use()


def test_a_new_thread_keeps_its_lack_of_a_context(cupy, call, size):
    own = cupy.asarray(np.ones((size, 6)))

    def work():
        result, value = call(own)
        result.wait()
        return result, value, cupy.cuda.driver.ctxGetCurrent()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        result, value, context = thread.submit(work).result()
    assert not context
    assert_equal(result, np.full(result.shape, value, float))


@pytest.mark.parametrize("busy", ["default", "another"])
def test_a_collective_overlaps_with_kernels(cupy, route, size, busy):
    """As docs/gpu.md describes. The array is beyond every eager limit."""
    own = cupy.asarray(np.ones(20_000, np.float32))
    stream = cupy.cuda.Stream(non_blocking=True) if busy == "another" else cupy.cuda.Stream.null
    for seconds in (0, 0, 1):  # MPI's first transfers set up its streams
        if busy == "another":
            delay(cupy, seconds, stream)
        result = mpicoll.all_gather_single(own, 0, WORLD, config=route)
        if busy == "default":
            delay(cupy, seconds, stream)
        result.wait()
    # Open MPI copies on blocking streams, which wait for the default one.
    assert not stream.done or (busy == "default" and last_transport().startswith("cuda-"))
    stream.synchronize()
    assert_equal(result, np.ones(20_000 * size, np.float32))


def test_a_stream_waits_in_the_place_of_the_host(cupy, call, size):
    own, stream = cupy.asarray(np.ones((size, 6))), cupy.cuda.Stream(non_blocking=True)
    last_copies = gpus[own.device.id]._stream
    mpicoll.barrier(WORLD)  # so that a late peer cannot use up the delay
    with kept_busy(last_copies):
        result, value = call(own)
        has_last_copy = "device.await_event" in str(result._pending._operation.plan)
        array = result.wait(stream=stream)
        assert not last_copies.done
        assert stream.done != has_last_copy
        del result
        other, _ = call(cupy.asarray(np.full((size, 6), 7.0)))  # it must get other buffers
    np.testing.assert_array_equal(array.get(stream), value)
    other.wait()


def test_a_plain_wait_after_a_stream_serves_any_other(cupy, call, size):
    own = cupy.asarray(np.ones((size, 6)))
    result, value = call(own)
    delay(cupy, 0.05, gpus[own.device.id]._stream)
    result.wait(stream=cupy.cuda.Stream(non_blocking=True))
    np.testing.assert_array_equal(result.wait().get(cupy.cuda.Stream(non_blocking=True)), value)
    with pytest.raises(TypeError, match="must be a CuPy stream"):
        result.wait(stream=0)


@pytest.mark.parametrize("way", ["polled", "ordered"])
def test_a_result_that_is_dropped_under_its_last_copy_spoils_nothing(cupy, use_route, way):
    use_route("staged")
    own = cupy.asarray(np.ones(3))
    result, last_copies = mpicoll.all_reduce(own, "sum", WORLD), gpus[own.device.id]._stream
    mpicoll.barrier(WORLD)
    with kept_busy(last_copies):
        if way == "polled":
            assert not result.is_completed()
        else:
            result.wait(stream=cupy.cuda.Stream(non_blocking=True))
        del result
        recycled = [cupy.asarray(np.full(3, -5.0)) for _ in range(4)]
        cupy.cuda.get_current_stream().synchronize()
    last_copies.synchronize()
    assert [x.tolist() for x in recycled] == [[-5] * 3] * 4


def test_a_last_copy_that_is_held_up_times_out(cupy, use_route, size):
    use_route("staged")
    result = mpicoll.all_reduce(own := cupy.asarray([1]), "sum", WORLD)
    mpicoll.barrier(WORLD)
    last_copies = gpus[own.device.id]._stream
    with kept_busy(last_copies), pytest.raises(mpicoll.CollectiveTimeout, match="last copy"):
        result.wait(0.05)
    assert result.tolist() == [size]
