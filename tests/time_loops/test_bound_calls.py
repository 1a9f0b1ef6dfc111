"""Bound calls, from Python and from compiled code."""

import tracemalloc

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, CollectiveError, all_reduce, bind
from tests.collectives.definitions import Ranks
from tests.support.arrays import assert_same
from tests.time_loops.test_out import each_collective, some_out

pytestmark = pytest.mark.mpi


class _Binder:
    """Stands in for the package in `definitions`, so that its calls are bound."""

    def __getattr__(self, name):
        return lambda *args, **kwargs: bind(getattr(mpicoll, name), *args, **kwargs)


@each_collective
def test_each_start_captures_what_the_arrays_hold(draw, monkeypatch, rng, rank, size, config):
    monkeypatch.setattr("tests.collectives.definitions.mpicoll", _Binder())
    for scale in (1, 1, 1, 1, 1, 9000):
        trial = draw(rng, Ranks(rank, size, scale, may_block=False))
        own = np.zeros_like(trial.own)
        out = some_out(rng, trial.expected, rank) if rng.random() < 0.5 else None
        call = trial.call(own, WORLD, out=out, config=config)
        first = call()
        own[...] = trial.own
        call.start()
        own[...] = np.zeros_like(own)
        second = call.wait()
        assert second is call.wait()
        assert first is second is out if out is not None else first is not second
        assert_same(second, trial.expected)


def test_lists_pairs_factors_and_barriers(rank, size, config):
    a, b, factor = np.zeros(2), np.zeros(1, int), np.zeros(2)
    calls = [
        bind(mpicoll.all_reduce_coalesced, [a, b], "sum", WORLD, config=config),
        bind(mpicoll.all_reduce_loc, a, b, "max", WORLD, config=config),
        bind(mpicoll.exact_sum, a, WORLD, config=config),
        bind(all_reduce, a, mpicoll.ReduceOp.PREMUL_SUM(factor), WORLD, config=config),
        bind(mpicoll.barrier, WORLD, config=config),
    ]
    for step in (1, 2):
        a[:], b[:], factor[:] = step, 5 * step, 3 * step
        with mpicoll.batch():
            (sums, counts), (value, index), total, scaled, nothing = (call() for call in calls)
        assert (sums[0], counts[0], value[0], index[0]) == (
            step * size,
            5 * step * size,
            step,
            5 * step,
        )
        assert (total, scaled[0], nothing) == (2 * step * size, 3 * step**2 * size, None)


def test_binding_sends_nothing_and_misuse_is_named(rank, size):
    x = np.ones(1)
    if rank == 0:
        bind(all_reduce, x, "max", WORLD)
        for function in (mpicoll.exchange, np.add, all_reduce(x, "sum", [0]), print):
            with pytest.raises(TypeError, match="must be barrier or a collective that takes out="):
                bind(function, x, [0], WORLD)
        with pytest.raises(TypeError, match="is a number, which could never change"):
            bind(all_reduce, 1.0, "sum", WORLD)
        with pytest.raises(ValueError, match="out has shape"):
            bind(all_reduce, x, "sum", WORLD, out=np.ones(2))
    call = bind(all_reduce, x, "sum", WORLD)
    with pytest.raises(CollectiveError, match=r"call start\(\) first"):
        call.wait()
    call.start()
    with pytest.raises(CollectiveError, match="still pending"):
        call.start()
    with pytest.raises(TypeError, match="takes no arguments"):
        call(x)
    assert call.wait() == size


@pytest.mark.ranks(2)
def test_a_timeout_leaves_it_pending_and_dropping_it_waits(rank, config, comm):
    out = np.zeros(1)
    call = bind(all_reduce, np.ones(1), "sum", WORLD, out=out, config=config)
    if rank == 0:
        call.start()
        with pytest.raises(mpicoll.CollectiveTimeout, match=r"test_bound_calls.py:\d+ in test_a"):
            call.wait(timeout=0.01)
    comm.Barrier()
    if rank == 1:
        call.start()
    del call
    assert out[0] == 2


@pytest.mark.ranks(2)
def test_a_loop_allocates_nothing(config):
    u, mesh = np.zeros((300, 300)), mpicoll.init_device_mesh("cpu", (2, 1), periodic=True)
    halo = bind(mpicoll.halo_exchange, u[1:-1, 1:-1], 1, mesh, out=u, config=config)
    total = bind(all_reduce, u[0], "sum", mesh, config=config)
    for _ in range(300):
        halo(), total()
    tracemalloc.start()
    try:
        for _ in range(3000):
            halo(), total()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    # A wait for a late peer makes a few objects.
    assert kept < 8000
    assert peak < 16_000


@pytest.mark.ranks(1, 2, 4)
def test_inside_njit(rank, size, config):
    import numba

    @numba.njit(nogil=True)
    def loop(local, total, meet, group, mesh):
        seen = 0.0
        for step in range(600):
            local[0] = step
            total.start()
            local[0] = -1
            seen += total.wait()[0] + total()[0]
        meet()
        narrow = mpicoll.all_reduce(np.float32(0.5), "sum", mesh, "tagged")
        return seen, all_reduce(3, "MAX", group), narrow, all_reduce(True, "land", WORLD)

    local, mesh = np.zeros(1), mpicoll.init_device_mesh("cpu", (size,))
    calls = bind(all_reduce, local, "sum", WORLD, config=config), bind(mpicoll.barrier, WORLD)
    assert loop(local, *calls, WORLD, mesh) == (size * (sum(range(600)) - 600), 3, size / 2, True)
    assert [x.tag for x in WORLD._channel.history[-3:]] == ["tagged", "", ""]


@pytest.mark.ranks(2)
def test_misuse_inside_njit():
    import numba

    call = bind(all_reduce, np.ones(1), "sum", WORLD)
    with pytest.raises(CollectiveError, match="still pending"):
        numba.njit(lambda call: (call.start(), call.start()))(call)
    assert call.wait() == 2
    for body, text in (
        (lambda group: all_reduce(np.ones(2), "sum", group), "use bind for an array"),
        (lambda group: all_reduce(1, "avg", group), "convert it to a float dtype"),
        (lambda group: all_reduce(1, "summ", group), "is unknown"),
    ):
        with pytest.raises(numba.TypingError, match=text):
            numba.njit(body)(WORLD)


@pytest.mark.ranks(2)
def test_a_numba_function_waits_for_a_lazy_result(rank, comm):
    import numba

    @numba.njit
    def larger(first, second):
        chosen = first if first.sum() > second.sum() else second
        return chosen.T * 2, first

    doubled, same = larger(all_reduce(np.ones((2, 3)), "sum", WORLD)[:, ::2], np.ones((2, 2)))
    assert (doubled.tolist(), same.tolist()) == ([[4, 4]] * 2, [[2, 2]] * 2)
    first, hasty = numba.njit(lambda x: x[0]), mpicoll.Config(timeout=0.01)
    if rank == 0:
        late = all_reduce([1], "sum", WORLD, config=hasty)
        with pytest.raises(mpicoll.CollectiveTimeout):
            first(late)
    comm.Barrier()
    assert (late if rank == 0 else all_reduce([1], "sum", WORLD)).wait(60) == 2
