"""Custom and logical ops, and the order of times."""

import functools
import math

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, ReduceOp, all_reduce
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi


def compose(first, second):
    """Of two maps x -> a * x + b modulo 2**16, each packed into an integer."""
    a, b, c, d = first >> 16, first & 0xFFFF, second >> 16, second & 0xFFFF
    return (a * c & 0xFFFF) << 16 | (b * c + d) & 0xFFFF


@pytest.mark.parametrize("n", [1, 3000, 40_000])
def test_a_custom_op_is_applied_in_rank_order(n, rng, rank, size, config):
    inputs, op = rng.integers(2**32, size=(size, size * n)), ReduceOp.custom(compose)
    own, total = inputs[rank], functools.reduce(compose, inputs)
    assert_same(all_reduce(own, op, WORLD, config=config), total)
    assert_same(
        mpicoll.scan(own, op, WORLD, config=config), functools.reduce(compose, inputs[: rank + 1])
    )
    assert_same(
        mpicoll.reduce_scatter_single(own, op, 0, WORLD, config=config),
        total.reshape(size, n)[rank],
    )
    assert_same(
        mpicoll.reduce(own, op, size - 1, WORLD, config=config),
        total[: total.size * (rank == size - 1)],
    )


@pytest.mark.ranks(2)
def test_ops_of_one_name_stay_apart(rank):
    ops = ReduceOp.custom(lambda a, b: math.hypot(a, b)), ReduceOp.custom(lambda a, b: b)
    with mpicoll.batch():
        results = [all_reduce(np.float32(3 + rank), op, WORLD) for op in ops]
    assert results == [5, 4]


def _raising(a, b):
    if a < 0:
        raise ValueError("negative")
    return a + b


@pytest.mark.ranks(2)
def test_an_op_that_cannot_be_compiled_is_refused_on_every_rank():
    for function, text in (
        (lambda a, b: object(), "Numba cannot compile it"),
        (lambda a: a, "Numba cannot compile it"),
        (lambda a, b: a / b, "it returns float64, which an element cannot hold"),
        (_raising, "it can raise an exception"),
    ):
        with pytest.raises(TypeError, match=text):
            mpicoll.reduce(1, ReduceOp.custom(function), 0, WORLD)
    with pytest.raises(TypeError, match="must be a Python or njit function"):
        ReduceOp.custom(np.add)
    with pytest.raises(ValueError, match="no known identity"):
        mpicoll.scan(1, ReduceOp.custom(compose), WORLD, exclusive=True)
    assert all_reduce(1, "sum", WORLD) == 2


@pytest.mark.parametrize("name", ["land", "lor", "lxor"])
def test_logical_ops(name, rng, rank, size, config):
    from mpi4py import MPI

    ufunc = getattr(np, f"logical_{name[1:]}")
    for dtype, op in (
        ("?", name),
        ("i4", getattr(MPI, name.upper())),
        ("u4", getattr(ReduceOp, name.upper())),
    ):
        inputs = (256 * rng.integers(3, size=(size, 50))).astype(dtype)
        assert_same(
            all_reduce(inputs[rank], op, WORLD, config=config), ufunc.reduce(inputs).astype(dtype)
        )
        before = mpicoll.scan(inputs[rank], op, WORLD, exclusive=True, config=config)
        assert_same(before, ufunc.reduce(inputs[:rank]).astype(dtype))
    with pytest.raises(TypeError, match="pass x != 0"):
        all_reduce(0.5, name, WORLD)


@pytest.mark.parametrize("op", ["min", "max"])
def test_times_have_an_order_and_nat_spreads(op, rng, rank, size, config):
    for dtype in ("M8[s]", "m8[ms]"):
        inputs = np.where(
            rng.random((size, 60)) < 0.1, -(2**63), rng.integers(-9, 9, (size, 60))
        ).view(dtype)
        assert_same(all_reduce(inputs[rank], op, WORLD, config=config), getattr(np, op)(inputs, 0))
        value, owner = mpicoll.all_reduce_loc(inputs[rank], rank, op, WORLD, config=config)
        assert_same(value, getattr(np, op)(inputs, 0))
        assert_same(owner, getattr(np, f"arg{op}")(inputs, 0))
    with pytest.raises(TypeError, match="times have only min and max"):
        all_reduce(inputs, "sum", WORLD)


CAP = 0.0


def capped_sum(a, b):
    return min(a + b, CAP)


@pytest.mark.ranks(2)
def test_a_custom_op_keeps_the_globals_that_it_was_made_with(monkeypatch):
    ops = []
    for cap in (1.5, 10.0):
        monkeypatch.setitem(globals(), "CAP", cap)
        ops.append(ReduceOp.custom(capped_sum))
    assert [float(mpicoll.all_reduce(1.0, op, WORLD)) for op in ops] == [1.5, 2]


@pytest.mark.ranks(2)
def test_custom_ops_that_differ_are_a_mismatch(rank):
    for function in (lambda a, b: a + b) if rank else (lambda a, b: a * b), lambda a, b: a + rank:
        with pytest.raises(mpicoll.CollectiveMismatch, match="custom"):
            mpicoll.all_reduce(1.0, ReduceOp.custom(function), WORLD).wait()
