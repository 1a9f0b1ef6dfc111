"""Reductions give NumPy's answer, and the same bits on every rank."""

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, ReduceOp, all_reduce
from tests.support import arrays
from tests.support.arrays import assert_same, for_each_rank, reduced

pytestmark = pytest.mark.mpi

PAIRS = [(op, dtype) for op, dtypes in arrays.REDUCIBLE.items() for dtype in dtypes]


@pytest.mark.parametrize(("op", "dtype"), PAIRS, ids=str)
def test_every_op_and_dtype(op, dtype, rng, rank, size, config):
    """1003 elements have a vectorised body and a tail; 40,003 are shared out in chunks."""
    for length in (1003, 40_003):
        inputs = for_each_rank(rng, size, length, dtype)
        assert_same(all_reduce(inputs[rank], op, WORLD, config=config), reduced(op, inputs))


@pytest.mark.parametrize("dtype", arrays.FLOATS, ids=str)
@pytest.mark.parametrize("op", ["min", "max"])
def test_nan_wins_wherever_it_is(op, dtype, rank, size, config):
    for length in (1, 1003):
        for holder in range(size):
            own = np.full(length, np.nan if rank == holder else 1.0, dtype)
            assert np.isnan(all_reduce(own, op, WORLD, config=config)).all()


@pytest.mark.parametrize("dtype", [*arrays.FLOATS, *arrays.COMPLEX], ids=str)
def test_all_ranks_get_the_same_bits(dtype, rng, rank, size, config, comm):
    special = [0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 0.1, 1 / 3]
    for length in (7, 20_001):
        drawn = np.where(
            rng.random((size, length)) < 0.5,
            rng.choice(special, (size, length)),
            rng.normal(size=(size, length)),
        )
        own = drawn[rank].astype(dtype)
        if dtype.kind == "c":
            own.imag = drawn[rank][::-1]
        for op in ("sum", "avg", "product", *(("min", "max") if dtype.kind != "c" else ())):
            bits = all_reduce(own, op, WORLD, config=config).tobytes()
            assert bits == comm.bcast(bits), op


@pytest.mark.ranks(3)
def test_half_precision_rounds_once(rank, config):
    assert all_reduce(np.float16([2048, 1, 1][rank]), "sum", WORLD, config=config) == 2050
    own = np.array([256, 1, 1][rank], arrays.BFLOAT16)
    assert all_reduce(own, "sum", WORLD, config=config) == 258


def test_half_precision_does_not_overflow_on_the_way(size, config):
    large = np.full(200, 60000, np.float16)
    assert_same(all_reduce(large, "avg", WORLD, config=config), large)
    scaled = all_reduce(large, ReduceOp.PREMUL_SUM(1 / size), WORLD, config=config)
    assert_same(scaled, large)


def test_a_bool_result_is_zero_or_one(config):
    sloppy = np.array([0, 2, 255], np.uint8).view(bool)
    for op in ("sum", "product", "band"):
        assert all_reduce(sloppy, op, WORLD, config=config).view(np.uint8).tolist() == [0, 1, 1]


def test_spellings_of_an_op(rank, size):
    from mpi4py import MPI

    inputs = [np.array([3, 5]) + peer for peer in range(size)]
    spellings = {
        "sum": ["SUM", "Sum", ReduceOp.SUM, MPI.SUM],
        "product": ["prod", ReduceOp.PRODUCT, MPI.PROD],
        "min": [ReduceOp.MIN, MPI.MIN],
        "max": [ReduceOp.MAX, MPI.MAX],
        "band": [ReduceOp.BAND, MPI.BAND],
        "bor": [ReduceOp.BOR, MPI.BOR],
        "bxor": [ReduceOp.BXOR, MPI.BXOR],
    }
    for op, others in spellings.items():
        for spelling in others:
            assert_same(all_reduce(inputs[rank], spelling, WORLD), reduced(op, inputs))
    assert all_reduce(2.0, "mean", WORLD) == all_reduce(2.0, ReduceOp.AVG, WORLD) == 2


@pytest.mark.parametrize("dtype", arrays.NUMBERS, ids=str)
def test_premul_sum(dtype, rng, rank, size, config):
    """Some ranks give a scalar and others an array, in the same call."""
    working = np.float32 if dtype in arrays.HALVES else dtype
    for shape in ((size * 2, 3), (size * 40, 131)):
        inputs = for_each_rank(rng, size, shape, dtype)
        factor_shapes = [(), shape[1:], (shape[0], 1), shape]
        factors = [arrays.values(rng, factor_shapes[r % 4], dtype) for r in range(size)]
        products = [
            x.astype(working) * k.astype(working) for x, k in zip(inputs, factors, strict=True)
        ]
        expected = reduced("sum", products).astype(dtype)
        op = ReduceOp.PREMUL_SUM(factors[rank])
        for _ in range(2):
            own = arrays.in_some_layout(rng, inputs[rank], rank)
            assert_same(all_reduce(own, op, WORLD, config=config), expected)
        piece = mpicoll.reduce_scatter_single(own, op, 0, WORLD, config=config)
        assert_same(piece, np.split(expected, size)[rank])
        for result in mpicoll.all_reduce_coalesced([own, own], op, WORLD, config=config):
            assert_same(result, expected)


def test_premul_sum_reads_its_factor_at_each_call(size, config):
    ones, weights = np.ones(2), np.array([1.0, 2.0])
    op = ReduceOp.PREMUL_SUM(weights)
    first = all_reduce(ones, op, WORLD, config=config)
    weights *= 10
    assert all_reduce(ones, op, WORLD, config=config).tolist() == [10 * size, 20 * size]
    assert first.tolist() == [size, 2 * size]
    for step in (0.5, 0.25, 3):
        assert all_reduce(ones, ReduceOp.PREMUL_SUM(step), WORLD, config=config)[0] == step * size


@pytest.mark.parametrize("op", ["sum", "product", "min", "max", "band", "bor", "bxor"])
def test_an_exclusive_scan_starts_with_the_identity(op, rng, rank, config):
    for dtype in arrays.REDUCIBLE[op]:
        own = arrays.values(rng, 50, dtype)
        result = mpicoll.scan(own, op, WORLD, exclusive=True, config=config).wait()
        if rank == 0:
            assert_same(reduced(op, [result, own]), own)
            assert len(set(result.tolist())) == 1


@pytest.mark.ranks(2, 3)
def test_large_arrays_whichever_way_the_timing_chooses(rng, rank, size, config):
    """Both ways are tried within the first few calls. The lengths straddle the thresholds."""
    for length in (2**13 + 3, 2**18 + 5, 2**21 + 7):
        inputs = for_each_rank(rng, size, length, np.float32)
        total = reduced("sum", inputs)
        for step in range(1, 5):
            own = inputs[rank] * step
            assert_same(all_reduce(own, "sum", WORLD, config=config), total * step)
            assert_same(
                all_reduce(own, ReduceOp.PREMUL_SUM(2), WORLD, config=config), total * step * 2
            )
            gathered = mpicoll.all_gather_single(own, 0, WORLD, config=config)
            assert_same(gathered, np.concatenate(inputs) * step)
