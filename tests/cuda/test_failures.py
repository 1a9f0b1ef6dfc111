"""A call that fails before it has sent anything leaves its group usable."""

import contextlib
import itertools
import sys
import traceback
from unittest import mock

import numpy as np
import pytest

import mpicoll
from gpu import stand_in
from mpicoll import WORLD, ReduceOp
from mpicoll._engine import plan_cache
from mpicoll.cuda import _pinned
from tests.cuda.support import RECORD, assert_equal, needs_stand_in
from tests.support.arrays import values

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]


def test_records_travel(cupy, route, rng, size):
    whole = values(rng, (size, 4), RECORD)
    own = cupy.asarray(whole[WORLD.rank()])[::2]
    assert_equal(mpicoll.all_gather_single(own, 0, WORLD, config=route), whole[:, ::2].ravel())


def test_an_error_can_be_printed_with_the_values_in_its_frames(cupy):
    with pytest.raises(ValueError, match="out has shape") as caught:
        mpicoll.all_reduce(cupy.empty(3), "sum", WORLD, out=cupy.empty(4))
    report = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    assert "check_fit" in "".join(report.format())


def test_a_call_during_graph_capture_is_refused(cupy, route, rank, size):
    own, stream = cupy.asarray(np.ones(2)), cupy.cuda.Stream(non_blocking=True)
    bound = mpicoll.bind(mpicoll.all_reduce, own, "sum", WORLD, config=route)
    pending = mpicoll.all_reduce(own, "sum", WORLD, config=route)
    with stream:
        stream.begin_capture()
        for call in (
            lambda: mpicoll.all_reduce(own, "sum", WORLD, config=route),
            lambda: mpicoll.all_reduce(own, ReduceOp.PREMUL_SUM(2), WORLD, config=route),
            lambda: mpicoll.exchange(own, [0, 0], WORLD, config=route),
            lambda: mpicoll.all_gather_single(own, 0, WORLD, sizes="auto", config=route),
            lambda: mpicoll.broadcast(own, 0, WORLD, shape="auto", config=route),
            bound,
        )[: 6 * rank]:
            with pytest.raises(RuntimeError, match="capturing a CUDA graph"):
                call()
        with pytest.raises(ValueError, match="capturing a CUDA graph"):
            pending.wait(stream=stream)
        stream.end_capture()  # which raises if the capture was spoilt
    assert pending.tolist() == bound().tolist() == [size] * 2


@contextlib.contextmanager
def failing_allocation(cupy, number):
    """That one fails, of device or pinned memory."""
    numbers = itertools.count()

    def fallible(allocate):
        def malloc(*arguments):
            if next(numbers) == number:
                raise MemoryError
            return allocate(*arguments)

        return malloc

    with (
        mock.patch.object(_pinned, "take", fallible(_pinned.take)),
        cupy.cuda.using_allocator(fallible(cupy.get_default_memory_pool().malloc)),
    ):
        yield


@pytest.mark.parametrize("is_batched", [False, True])
def test_no_room_for_any_buffer_of_a_list_sends_nothing(cupy, route, rank, size, is_batched):
    own = [cupy.asarray(np.full(n, n, dtype)) for n, dtype in ((3, "f8"), (9000, "i8"), (5, "f4"))]
    mpicoll.barrier(WORLD)
    started = WORLD._channel.started
    with mpicoll.batch() if is_batched else contextlib.nullcontext():
        for failures in itertools.count():
            plan_cache.clear()
            with (
                contextlib.suppress(MemoryError),
                failing_allocation(cupy, failures if rank else -1),
            ):
                results = mpicoll.all_reduce_coalesced(own, "sum", WORLD, config=route)
                break
            assert WORLD._channel.started == started
    assert failures >= 6 * rank
    for result, given in zip(results, own, strict=True):
        assert_equal(result, given.get() * size)
    assert mpicoll.all_reduce(own[0], "sum", WORLD, config=route).tolist() == [3 * size] * 3


@needs_stand_in
def test_a_copy_that_cuda_refuses(cupy, use_route, rank, size):
    use_route("staged")
    own, group = cupy.asarray([1]), mpicoll.new_group(range(size), "refused")
    mpicoll.all_reduce(own, "sum", group).wait()
    if rank:
        stand_in.refuse_next_copy()
        with pytest.raises(cupy.cuda.driver.CUDADriverError):  # which has sent nothing
            mpicoll.all_reduce(own, "sum", group)
    assert mpicoll.all_reduce(own, "sum", group).tolist() == [size]
    result = mpicoll.all_reduce(own, "sum", group)
    mpicoll.barrier(WORLD)
    stand_in.refuse_next_copy()
    for _ in range(2):
        with pytest.raises(mpicoll.CollectiveError, match="failed in CUDA: cudaErrorInvalidValue"):
            result.wait()
    with pytest.raises(mpicoll.CollectiveError, match="cannot be used"):
        mpicoll.all_reduce(own, "sum", group)


@pytest.mark.parametrize("route", ["staged", "moved"], indirect=True)
def test_ctrl_c_at_any_line_of_a_wait_adds_nothing_twice(cupy, route):
    ring = mpicoll.init_device_mesh("cuda", (-1,), periodic=True)

    def interrupt(frame, event, _):
        if "/mpicoll/cuda/" in frame.f_code.co_filename and event == "line" and not next(countdown):
            raise KeyboardInterrupt
        return interrupt

    for line in range(70):
        u, countdown = cupy.asarray(np.ones(3)), itertools.count(-line)
        result = mpicoll.halo_reduce(u, 1, ring, out=u[1:-1], config=route)
        with contextlib.suppress(KeyboardInterrupt):
            sys.settrace(interrupt)
            result.wait()
        sys.settrace(None)
        assert result.tolist() == [3]
