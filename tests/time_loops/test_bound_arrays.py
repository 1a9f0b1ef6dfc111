"""A bound call leaves alone the results that the caller holds, and notices arrays that change."""

import tracemalloc

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, ReduceOp, all_reduce, bind

pytestmark = pytest.mark.mpi

#: Each binds a call to `x`, and picks from its result an array that holds the sum of `x`.
_SUMS = {
    "array": (lambda x: bind(all_reduce, x, "sum", WORLD), lambda total: total),
    "list": (lambda x: bind(mpicoll.all_reduce_coalesced, [x, x], "sum", WORLD), lambda r: r[1]),
    "dtypes": (
        lambda x: bind(mpicoll.all_reduce_coalesced, [np.ones(1, int), x], "sum", WORLD),
        lambda totals: totals[1],
    ),
    "factor": (
        lambda x: bind(all_reduce, x, ReduceOp.PREMUL_SUM(np.ones(1)), WORLD),
        lambda total: total,
    ),
    "pair": (
        lambda x: bind(mpicoll.all_reduce_loc, x, 0, "max", WORLD),
        lambda pair: pair[0],
    ),
}
_HOLDS = {
    "itself": lambda array: array,
    "view": lambda array: array[:2][::-1],
    "buffer": memoryview,
}


@pytest.mark.parametrize("length", [2, 40_000])
@pytest.mark.parametrize("hold", [*_HOLDS, "whole"])
@pytest.mark.parametrize("kind", _SUMS)
def test_a_result_that_is_held_never_changes(kind, hold, length, rng, size):
    (make, pick), x, kept = _SUMS[kind], np.zeros(length), {}
    call = make(x)
    for step in range(12):
        x[:] = step
        if rng.random() < 0.3:
            call()
        else:
            kept[step] = call() if hold == "whole" else _HOLDS[hold](pick(call()))
    factor = 1 if kind == "pair" else size
    for step, held in kept.items():
        assert (np.asarray(pick(held) if hold == "whole" else held) == step * factor).all()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda total: total.resize(1, refcheck=False),
        lambda total: total.resize((2, 3), refcheck=False),
        lambda total: (total.resize(1 << 20, refcheck=False), total.resize(6, refcheck=False)),
        lambda total: total.setflags(write=False),
        lambda total: total.fill(-1),
    ],
    ids=["shrunk", "reshaped", "moved", "frozen", "overwritten"],
)
def test_the_caller_may_do_anything_with_a_result(spoil, size):
    call = bind(all_reduce, np.arange(6.0), "sum", WORLD)
    for _ in range(4):
        spoil(call())
        assert call().tolist() == [size * k for k in range(6)]
        assert call.wait().flags.writeable


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("length", [8000, 300_000])
def test_a_loop_that_keeps_only_the_latest_result_allocates_none(length, size):
    call, addresses = bind(all_reduce, np.ones(length), "sum", WORLD), set()
    for _ in range(3):
        total = call()
    tracemalloc.start()
    try:
        for _ in range(50):
            total = call()
            addresses.add(total.ctypes.data)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (len(addresses), total[-1]) == (2, size)
    assert peak < 8 * 8000


@pytest.mark.parametrize("shape", [1 << 18, 4, (2, 4)])
@pytest.mark.parametrize("changed", ["input", "out", "base of input", "base of out", "in a list"])
def test_a_resized_array_is_refused_before_anything_is_sent(changed, shape, rank, size):
    x, out = np.ones(8), np.zeros(8)
    if changed == "in a list":
        call = bind(mpicoll.all_reduce_coalesced, [x[:], np.ones(1, int)], "sum", WORLD)
    else:
        own, into = (x[:], out[::-1]) if "base" in changed else (x, out)
        call = bind(all_reduce, own, "sum", WORLD, out=into)
    call()
    if rank == 0:
        (out if "out" in changed else x).resize(shape, refcheck=False)
        with pytest.raises(ValueError, match=r"has been resized.*call bind again"):
            call()
    assert all_reduce(1, "sum", WORLD) == size


def test_an_array_with_its_old_shape_and_other_strides_is_refused():
    x = np.ones((2, 4), order="F")
    call = bind(all_reduce, x, "sum", WORLD)
    call()
    for shape in (8, (2, 4)):  # which leaves it where it was, but in C order
        x.resize(shape, refcheck=False)
    with pytest.raises(ValueError, match="call bind again"):
        call()


def test_each_start_reads_a_fill_that_is_an_array(rank):
    fill = np.array(0.0)
    call = bind(mpicoll.shift, np.ones(2), 1, WORLD, fill=fill)
    for step in (5, 7):
        fill[...] = step
        assert call().tolist() == [1 if rank else step] * 2
