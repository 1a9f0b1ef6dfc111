import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, ReduceOp
from tests.cuda.support import assert_equal, samples, widened
from tests.support.arrays import HALVES, REDUCIBLE, reduced

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(1, 3)]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("route", ["moved", "direct"], indirect=True)
def test_ops_that_mpi_has_and_lacks(cupy, route, rng, rank, size):
    for dtype in map(np.dtype, ("?", "i4", "f2", "c8")):
        rows = samples(rng, dtype, (size, 9))
        own, ops = cupy.asarray(rows[rank]), [op for op in REDUCIBLE if dtype in REDUCIBLE[op]]
        results = [mpicoll.all_reduce(own, op, WORLD, config=route) for op in ops]
        for op, result in zip(ops, results, strict=True):
            assert_equal(result, reduced(op, rows))


@pytest.mark.parametrize(("op", "dtype"), [("sum", "f2"), ("max", "f4"), ("sum", "i8")])
def test_scattered_rooted_and_prefix_reductions(cupy, route, rng, rank, size, op, dtype):
    sizes = [3, 0, 1, 2][:size]
    rows = samples(rng, np.dtype(dtype), (size, 2, sum(sizes)))
    own, total, start = cupy.asarray(rows[rank]), reduced(op, rows), sum(sizes[:rank])
    piece = mpicoll.reduce_scatter_single(own, op, 1, WORLD, sizes=sizes, config=route)
    rooted = mpicoll.reduce(own, op, size - 1, WORLD, config=route)
    prefix = mpicoll.scan(own, op, WORLD, config=route)
    before = mpicoll.scan(own, op, WORLD, exclusive=True, config=route)
    identity = np.full_like(total, 0 if op == "sum" else -np.inf)
    assert_equal(before, reduced(op, rows[:rank]) if rank else identity)
    assert_equal(prefix, reduced(op, rows[: rank + 1]))
    assert_equal(rooted, total if rank == size - 1 else np.empty(0, dtype))
    assert_equal(piece, total[:, start : start + sizes[rank]])


@pytest.mark.ranks(3)
def test_half_precision_is_rounded_once(cupy, route, rank):
    own = cupy.asarray(np.array([[2048, 1, 1][rank], 60000], np.float16))
    assert mpicoll.all_reduce(own, "sum", WORLD, config=route).tolist() == [2050, np.inf]
    assert mpicoll.all_reduce(own, "avg", WORLD, config=route).tolist() == [683.5, 60000]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("op", ["sum", "min"])
def test_all_ranks_get_the_same_bits(cupy, route, comm, rank, op):
    values = np.random.default_rng(rank).normal(size=50).astype(np.float32)
    values.view(np.uint32)[:2] = 0x7FC00001 + rank, (rank % 2) << 31  # NaNs, and both zeros
    result = mpicoll.all_reduce(cupy.asarray(values), op, WORLD, config=route)
    assert len(set(comm.allgather(result.numpy().tobytes()))) == 1


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_scalars_and_empty_arrays(cupy, route, size, shape):
    own, op = cupy.asarray(np.ones(shape)), ReduceOp.PREMUL_SUM(2)
    assert_equal(mpicoll.all_reduce(own, "sum", WORLD, config=route), np.full(shape, 1.0 * size))
    assert_equal(mpicoll.all_reduce(own, op, WORLD, config=route), np.full(shape, 2.0 * size))


def test_every_memory_layout(cupy, route, rank, size):
    host = np.arange(12.0).reshape(3, 4)
    own, total = cupy.asarray(host * (rank + 1)), host * sum(range(size + 1))
    for view in (lambda a: a.T, lambda a: a[:, 0], lambda a: a[::-1, 1::2]):
        assert_equal(mpicoll.all_reduce(view(own), "sum", WORLD, config=route), view(total))
    repeated = mpicoll.all_reduce(cupy.broadcast_to(own[0], (2, 4)), "sum", WORLD, config=route)
    assert_equal(repeated, np.broadcast_to(total[0], (2, 4)))
    np.testing.assert_array_equal(own.get(), host * (rank + 1))


@pytest.mark.parametrize("dtype", [*HALVES, *map(np.dtype, ("?", "i1", "f8", "c8"))], ids=str)
def test_premul_sum_with_every_kind_of_factor(cupy, route, rng, rank, size, dtype):
    rows = samples(rng, dtype, (size, 2, 3))
    factors = rng.integers(0, 2 if dtype.kind == "b" else 5, (size, 2, 3))
    own = cupy.asarray(rows[rank].T).T
    for pick, place in [
        (lambda k: k[0, 0], int),
        (lambda k: k[0], np.asarray),
        (lambda k: k[:, :1], cupy.asarray),
        (lambda k: k[0, 0].astype(dtype), lambda k: cupy.asarray(np.asarray(k))),
        (lambda k: k[0].astype(dtype), cupy.asarray),
        (lambda k: k.astype(dtype), lambda k: cupy.asarray(k.T).T),
    ]:
        op = ReduceOp.PREMUL_SUM(place(pick(factors[rank])))
        with np.errstate(all="ignore"):
            products = [
                widened(row) * widened(pick(k).astype(dtype))
                for row, k in zip(rows, factors, strict=True)
            ]
        result = mpicoll.all_reduce(own, op, WORLD, config=route)
        assert_equal(result, reduced("sum", products).astype(dtype))


def test_a_lazy_result_is_a_factor_and_an_input(cupy, route, size):
    count = mpicoll.all_reduce(cupy.asarray(np.ones(2)), "sum", WORLD, config=route)
    result = mpicoll.all_reduce(count, ReduceOp.PREMUL_SUM(count), WORLD, config=route)
    assert result.tolist() == [size**3] * 2


@pytest.mark.parametrize("op", ["avg", ReduceOp.PREMUL_SUM(1)], ids=["avg", "premul"])
def test_coalesced_arrays_are_one_operation_for_each_dtype(cupy, route, rng, rank, size, op):
    shapes = [("f2", (size, 3)), ("c16", (size,)), ("f2", (2 * size,)), ("c16", (size, 2))]
    rows = [samples(rng, np.dtype(dtype), (size, *shape)) for dtype, shape in shapes[:2]]
    rows += [np.ones((size, *shape), dtype) for dtype, shape in shapes[2:]]
    own, started = [cupy.asarray(x[rank]) for x in rows], WORLD._channel.started
    wholes = mpicoll.all_reduce_coalesced(own, op, WORLD, config=route)
    pieces = mpicoll.reduce_scatter_single_coalesced(own, op, [0] * 4, WORLD, config=route)
    assert WORLD._channel.started == started + 4
    for whole, piece, x in zip(wholes, pieces, rows, strict=True):
        total = reduced("avg" if op == "avg" else "sum", x)
        assert_equal(whole, total)
        assert_equal(piece, np.split(total, size)[rank])


def test_reductions_that_are_computed_on_the_host(cupy, route, rank, size):
    total = mpicoll.exact_sum(cupy.asarray([1e16, 1.0, -1e16]), WORLD, config=route)
    values, index = cupy.asarray([rank, -rank]), cupy.asarray([rank, 10 + rank])
    best, place = mpicoll.all_reduce_loc(values, index, "max", WORLD, config=route)
    assert all(isinstance(x.wait(), cupy.ndarray) for x in (total, best, place))
    assert (float(total), best.tolist(), place.tolist()) == (size, [size - 1, 0], [size - 1, 10])
