"""Device arrays with the rest of mpicoll, and with other kinds of array."""

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, Config, ReduceOp
from mpicoll._transports import device_routes
from tests.cuda.support import assert_equal, last_transport, needs_stand_in

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]


def test_the_lazy_result_acts_as_a_cupy_array(cupy, route, size):
    def start():
        return mpicoll.all_reduce(cupy.asarray(np.ones((2, 3))), "sum", WORLD, config=route)

    result = start()
    view = result.reshape(3, 2).T[1:]
    assert isinstance(view, mpicoll.AsyncCollectiveTensor)
    assert (view.shape, view.dtype, view.device.id) == ((1, 3), float, cupy.cuda.Device().id)
    assert "not yet awaited" in repr(result)
    assert_equal(view, np.full((1, 3), 1.0 * size))
    one = cupy.asarray(np.ones((2, 3)))
    for use in (
        lambda x: x + one,
        lambda x: one + x,
        lambda x: np.add(x, one),
        lambda x: cupy.add(x, one),
        lambda x: cupy.asarray(x) + one,
        lambda x: cupy.from_dlpack(x) + one,
    ):
        used = use(start())
        assert isinstance(used, cupy.ndarray)
        assert used.tolist() == [[size + 1] * 3] * 2
    assert cupy.get_array_module(np.ones(1), start()) is cupy
    assert cupy.get_array_module(np.ones(1), mpicoll.AsyncCollectiveTensor(1)) is np
    assert cupy.array([start(), start()]).tolist() == [[[size] * 3] * 2] * 2
    assert start().get().tolist() == [[size] * 3] * 2
    with pytest.raises(TypeError, match="Implicit conversion"):
        np.asarray(result)


def test_a_raw_kernel_waits_for_a_lazy_result(cupy, route, size):
    source = 'extern "C" __global__ void twice(double* to, double* x) { *to = 2 * *x; }'
    kernel, own = cupy.RawKernel(source, "twice"), cupy.asarray(np.ones(1))
    kernel((1,), (1,), (own, mpicoll.all_reduce(own, "sum", WORLD, config=route)))
    assert own.tolist() == [2 * size]
    with pytest.raises(TypeError, match="Unsupported type"):
        kernel((1,), (1,), (own, "text"))


class _ByInterface:
    def __init__(self, array):
        self.array, self.__cuda_array_interface__ = array, array.__cuda_array_interface__


class _ByDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("foreign", [_ByInterface, _ByDlpack])
def test_arrays_of_other_libraries_give_cupy_results(cupy, route, size, foreign):
    own = foreign(cupy.asarray(np.arange(6).reshape(2, 3)).T)
    result = mpicoll.all_reduce(own, "sum", WORLD, config=route)
    assert isinstance(result.wait(), cupy.ndarray)
    assert_equal(result, np.arange(6).reshape(2, 3).T * size)


class _OnItsOwnStream:
    def __init__(self, array, stream):
        self.array, self.stream = array, stream

    @property
    def __cuda_array_interface__(self):
        return self.array.__cuda_array_interface__ | {"stream": self.stream.ptr}


def test_a_bound_call_follows_another_librarys_stream(cupy, route, size):
    steps = [cupy.asarray(np.full(2, step)) for step in range(4)]
    own = _OnItsOwnStream(steps.pop(0), cupy.cuda.Stream(non_blocking=True))
    bound = mpicoll.bind(mpicoll.all_reduce, own, "sum", WORLD, config=route)
    for number, step in enumerate(steps, 1):
        cupy.cuda.runtime.deviceSynchronize()
        with own.stream:
            cupy.copyto(own.array, step)
        assert bound().tolist() == [number * size] * 2
    own.array = steps[0]
    assert bound().tolist() == [size] * 2


def test_device_arrays_among_host_values_are_named(cupy):
    own = cupy.asarray(np.ones(2))
    with pytest.raises(TypeError, match=r"the input cannot be made .* stack a list"):
        mpicoll.all_reduce([own[0], own[1]], "sum", WORLD)
    with pytest.raises(TypeError, match="the factor of PREMUL_SUM cannot be made"):
        mpicoll.all_reduce(np.ones(2), ReduceOp.PREMUL_SUM(own), WORLD)


def test_batch_fuses_small_arrays_with_numpys(cupy, route, size):
    small, large = cupy.asarray(np.ones(3)), cupy.asarray(np.ones(10_000))
    mpicoll.barrier(WORLD)
    started = WORLD._channel.started
    with mpicoll.batch():
        results = [mpicoll.all_reduce(x, "sum", WORLD, config=route) for x in (small, small[:1])]
        on_host = mpicoll.all_reduce(1.0, "sum", WORLD, config=route)
        scaled = mpicoll.all_reduce(small, ReduceOp.PREMUL_SUM(small + 1), WORLD, config=route)
        alone = mpicoll.broadcast(large, 0, WORLD, config=route)
        small.fill(-5)
        for result in (results[0], alone):
            with pytest.raises(mpicoll.CollectiveError, match="inside the batch"):
                result.wait()
    assert WORLD._channel.started == started + 3
    assert [x.tolist() for x in (*results, on_host)] == [[size] * 3, [size], size]
    assert_equal(scaled, np.full(3, 2.0 * size))
    assert_equal(alone, np.ones(10_000))


@pytest.mark.ranks(2, 4)
def test_numpy_and_cupy_ranks_work_together_when_staged(cupy, use_route, config, rank, size):
    use_route("staged")
    place = cupy.asarray if rank % 2 else np.asarray
    own, line = place(np.full((2, 2), rank, np.float16)), mpicoll.init_device_mesh("cuda", (size,))
    results = [
        mpicoll.all_reduce(own, "sum", WORLD, config=config),
        *mpicoll.all_reduce_coalesced([own, own], ReduceOp.PREMUL_SUM(2), WORLD, config=config),
        mpicoll.broadcast(own, 1, WORLD, config=config),
        mpicoll.halo_exchange_coalesced([own, place(np.ones(3))], 1, line, config=config)[0],
        mpicoll.halo_reduce(place(np.ones((3, 1))), 1, line, config=config),
        mpicoll.exchange(own, [0, (rank + 1) % size], WORLD, config=config)[0],
    ]
    with mpicoll.batch():
        results += [
            mpicoll.all_reduce(place(np.ones((1, n))), "sum", WORLD, config=config)
            for n in (2, 10_000, 3, 20_000)
        ]
        results.append(mpicoll.all_reduce(np.ones((1, 30_000)), "sum", WORLD, config=config))
    assert type(results.pop().wait()) is np.ndarray
    assert {type(result.wait()) for result in results} == {type(own)}
    total = sum(range(size))
    before = max(rank - 1, 0)
    assert [x.numpy()[0, 0] for x in results] == [
        *(total, 2 * total, 2 * total, 1, before, 1 + (rank > 0) + (rank < size - 1), before),
        *[size] * 4,
    ]


@pytest.mark.ranks(2, 4)
def test_check_mode_names_a_numpy_rank_among_device_buffers(cupy, use_route, rank, size):
    use_route("moved")
    own, config = cupy.asarray(np.ones(2)), Config(check=True)
    with pytest.raises(mpicoll.CollectiveMismatch, match="on cuda-moved"):
        mpicoll.all_reduce(own if rank else np.ones(2), "sum", WORLD, config=config)
    assert mpicoll.all_reduce(own, "sum", WORLD, config=config).tolist() == [size] * 2


@needs_stand_in
@pytest.mark.parametrize(
    ("name", "op", "expected"),
    [
        ("direct", "sum", "cuda-direct"),
        ("direct", "max", "cuda-moved"),
        ("moved", "sum", "cuda-moved"),
    ],
)
def test_the_chosen_route_is_taken(cupy, use_route, name, op, expected):
    use_route(name)
    mpicoll.all_reduce(cupy.asarray(np.ones(2)), op, WORLD).wait()
    assert last_transport() == expected


@pytest.mark.one_node
def test_the_window_can_be_asked_for(cupy, use_route, size):
    use_route("moved")
    result = mpicoll.all_reduce(cupy.asarray([1]), "sum", WORLD, config=Config(transport="shm"))
    assert (result.tolist(), last_transport()) == ([size], "shm")


@needs_stand_in
def test_a_group_stages_unless_all_its_ranks_agree(cupy, use_route, rank, size):
    for name, choices, expected in [
        ("cuda-alike", ("moved", "moved"), ["cuda-moved"]),
        ("cuda-unlike", ("direct", "moved"), ["shm", "mpi"]),
    ]:
        use_route(choices[rank == 0])
        group = mpicoll.new_group(range(size), name)
        assert mpicoll.all_reduce(cupy.asarray([1]), "sum", group).tolist() == [size]
        assert last_transport(group) in expected


def test_errors_come_before_communication(cupy, route, monkeypatch, size):
    own = cupy.asarray(np.ones(3, np.int8))
    mpicoll.barrier(WORLD)
    started = WORLD._channel.started
    for error, message, call in [
        (TypeError, "array 0: reduceOp='avg'", lambda: _coalesced([own, own], "avg")),
        (TypeError, "cannot reduce", lambda: _coalesced([cupy.empty(2, "i4,f8")], "sum")),
        (TypeError, "must be a CuPy array", lambda: _into(own, np.ones(3, np.int8))),
        (TypeError, "input's library", lambda: _into(np.ones(3, np.int8), own)),
        (TypeError, "out has dtype uint8", lambda: _into(own, own.view(np.uint8))),
        (ValueError, "out has shape", lambda: _into(own, own[:2])),
        (ValueError, "cells coincide", lambda: _into(own, cupy.broadcast_to(own[0], (3,)))),
        (TypeError, "byte order", lambda: mpicoll.broadcast(own[:2].view(">i2"), 0, WORLD)),
        (ValueError, "twice", lambda: _coalesced([own, own], "sum", out=[own, own])),
        (ValueError, "one for each", lambda: _coalesced([own, own], "sum", out=[])),
        (TypeError, "tag=5", lambda: mpicoll.all_reduce(own, "sum", WORLD, 5)),
        (TypeError, "must be a name", lambda: mpicoll.all_reduce(own, object(), WORLD)),
        (TypeError, "mix array types", lambda: _coalesced([own, np.ones(3)], "sum")),
        (TypeError, "cannot hold", lambda: _premul(own, 0.5)),
        (TypeError, "cannot hold", lambda: _premul(own, cupy.asarray([300]))),
        (ValueError, "must broadcast", lambda: _premul(own, own[:2])),
        (IndexError, "gather_dim=1", lambda: mpicoll.all_gather_single(own, 1, WORLD)),
    ]:
        with pytest.raises(error, match=message):
            call()
    with monkeypatch.context() as patch:
        patch.setenv(device_routes.VARIABLE, "fast")
        with pytest.raises(ValueError, match="MPICOLL_CUDA_ROUTE='fast' is unknown"):
            mpicoll.all_reduce(own, "sum", WORLD)
    assert WORLD._channel.started == started
    assert mpicoll.all_reduce(own, "sum", WORLD, config=route).tolist() == [size] * 3


def _coalesced(arrays, op, **options):
    return mpicoll.all_reduce_coalesced(arrays, op, WORLD, **options)


def _into(array, out):
    return mpicoll.all_reduce(array, "sum", WORLD, out=out)


def _premul(array, factor):
    return mpicoll.all_reduce(array, ReduceOp.PREMUL_SUM(factor), WORLD)


@needs_stand_in
def test_one_call_takes_arrays_of_one_gpu(cupy):
    with cupy.cuda.Device(1 - cupy.cuda.Device().id):
        other = cupy.empty((2,))
    with pytest.raises(ValueError, match="out lies on GPU"):
        _into(cupy.empty((2,)), other)
    with pytest.raises(ValueError, match="several GPUs"):
        _coalesced([cupy.empty((2,)), other], "sum")


def test_a_patch_that_does_not_fit_cupy_loses_only_its_convenience(cupy, size, monkeypatch, capsys):
    from mpicoll.cuda import _patches

    with monkeypatch.context() as changed:
        changed.delattr(cupy, "RawKernel")
        changed.setattr(cupy, "get_array_module", len)
        _patches.apply()
    assert capsys.readouterr().err.count("takes no lazy results") == 2
    assert_equal(
        mpicoll.all_reduce(cupy.asarray(np.ones(2)), "sum", WORLD), np.full(2, float(size))
    )
