"""What a call costs the host."""

import sys

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD
from mpicoll._tuning import HISTORY_LENGTH
from tests.cuda.support import assert_equal, counting, needs_stand_in

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2), needs_stand_in]


def python_calls(function):
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


def test_a_repeated_call_synchronises_once(cupy, use_route):
    use_route("staged")
    own, stream = cupy.asarray(np.ones(1)), cupy.cuda.get_current_stream()
    for options in ({}, {"stream": stream}):

        def call(options=options):
            return mpicoll.all_reduce(own, "sum", WORLD).wait(**options)

        call(), call()
        with counting() as done:
            call()
        assert (done.synchronisations, done.copies, done.launches) == (1, 2, 0)


def test_a_small_call_runs_few_python_functions(cupy, use_route):
    """Their number stands for the benchmark's time, which a busy machine would spoil."""
    use_route("auto")
    own, stream = cupy.asarray(np.ones(1)), cupy.cuda.get_current_stream()
    lazy = mpicoll.all_reduce(own, "sum", WORLD)

    def batched():
        with mpicoll.batch():
            results = [mpicoll.all_reduce(own, "sum", WORLD) for _ in range(16)]
        return [result.wait() for result in results]

    for call, most in [
        (lambda: mpicoll.all_reduce(own, "sum", WORLD).wait(), 9),
        (lambda: mpicoll.all_reduce(lazy, "sum", WORLD).wait(), 10),
        (lambda: mpicoll.all_reduce(own, "sum", WORLD).wait(stream=stream), 20),
        (batched, 16 * 16),
    ]:
        # A late peer adds some, and so do the plans of earlier tests as they leave the history.
        fewest = min((python_calls(call) for _ in range(HISTORY_LENGTH + 30)), key=len)
        assert len(fewest) <= most, " ".join(fewest)


def test_plans_tell_arguments_apart_that_python_takes_for_equal(cupy, route):
    own = cupy.asarray(np.ones(1))
    for fill in (0.0, -0.0, 0.0):
        result = mpicoll.shift(own, 5, WORLD, fill=fill, config=route)
        assert np.signbit(result.numpy()) == np.signbit(fill)
    mpicoll.broadcast(own, 1, WORLD, config=route).wait()
    with pytest.raises(TypeError, match=r"src=1\.0"):
        mpicoll.broadcast(own, 1.0, WORLD, config=route)


@pytest.mark.parametrize("route", ["staged", "staged-mpi"], indirect=True)
def test_a_batch_synchronises_once(cupy, route, size):
    ring = mpicoll.init_device_mesh("cuda", (size,), periodic=True)
    arrays = [cupy.asarray(np.full(n, 1.0)) for n in (*[1] * 50, 9000, 9000)]
    for _ in range(2):
        with counting() as done:
            with mpicoll.batch():
                sums = [mpicoll.all_reduce(x, "sum", WORLD, config=route) for x in arrays]
                halos = [mpicoll.halo_exchange(x, 1, ring, config=route) for x in arrays[:3]]
            mpicoll.wait_tensors(sums + halos)
    assert done.synchronisations == 1
    assert done.queries <= 2 * 6  # the bucket has one event, as has each of the others
    for result, own in zip(sums, arrays, strict=True):
        assert_equal(result, np.full(own.shape, 1.0 * size))
    assert [x.tolist() for x in halos] == [[1] * 3] * 3


def test_a_halo_is_one_launch_each_way(cupy, use_route):
    use_route("staged")
    mesh, u = mpicoll.init_device_mesh("cuda", (-1, -1), periodic=True), cupy.empty((12, 12))
    update = mpicoll.bind(mpicoll.halo_exchange, u[1:-1, 1:-1], 1, mesh, out=u)
    with counting() as done:
        update()
    assert (done.launches, done.copies, done.synchronisations) == (2, 0, 1)
