"""Python's bools and ints give Python's answer or raise, and NumPy's types keep NumPy's rules."""

import enum
import math
from fractions import Fraction

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, ReduceOp, all_reduce

pytestmark = pytest.mark.mpi


def batched(x, op, config):
    with mpicoll.batch():
        results = [all_reduce(value, op, WORLD, config=config) for value in (1, 1, 1, 1, x)]
    return results[-1]


def scattered(x, op, config):
    return mpicoll.reduce_scatter_single([x] * WORLD.size(), op, 0, WORLD, config=config)[0]


def onto_own_row(x, op, config):
    """Every rank sends its number to each rank's only row, which holds the op's identity."""
    size = WORLD.size()
    rows = mpicoll.IndexMap(1, range(size), WORLD)
    return mpicoll.ghost_reduce([int(op == "product")], [x] * size, op, rows, config=config)[0]


#: Each gives every rank the reduction of one number from each.
WAYS = {
    "number": lambda x, op, config: all_reduce(x, op, WORLD, config=config),
    "list": lambda x, op, config: all_reduce([x, x], op, WORLD, config=config)[1],
    "nested": lambda x, op, config: all_reduce([(x,), [x]], op, WORLD, config=config)[1, 0],
    "coalesced": lambda x, op, config: mpicoll.all_reduce_coalesced(
        [np.arange(2), 0.5, x], op, WORLD, config=config
    )[2],
    "batched": batched,
    "out": lambda x, op, config: all_reduce(
        [x, x], op, WORLD, out=np.zeros(4, int)[::2], config=config
    ).wait()[1],
    "bound": lambda x, op, config: mpicoll.bind(all_reduce, [x], op, WORLD, config=config)()[0],
    "scattered": scattered,
    "ghosts": onto_own_row,
}


@pytest.mark.parametrize("way", WAYS)
def test_small_numbers_give_pythons_answer(way, config, rank, size):
    reduced = WAYS[way]
    for _ in range(2):  # the second call has a plan
        assert int(reduced(True, "sum", config)) == size
        assert int(reduced(rank - 2**45, "sum", config)) == sum(range(size)) - size * 2**45
        assert int(reduced(-rank - 2, "product", config)) == math.prod(range(-size - 1, -1))
        assert int(reduced(1 if rank else 2**63 - 1, "product", config)) == 2**63 - 1
        assert int(reduced(2**62 if rank < size - 1 else 0, "product", config)) == 0


@pytest.mark.ranks(2, 3, 4, 6)
@pytest.mark.parametrize("way", WAYS)
def test_an_overflow_raises_on_all_ranks_and_leaves_the_group_usable(way, config, size):
    for x, op in (2**62, "sum"), (-(2**70), "sum"), (2**63, "sum"), (2**32, "product"):
        for _ in range(2):
            with pytest.raises(OverflowError, match=r"too large.*float\(x\)"):
                int(WAYS[way](x, op, config))
        assert all_reduce(1, "sum", WORLD, config=config) == size


@pytest.mark.ranks(2, 3, 4, 6)
@pytest.mark.parametrize("large", [2**63 - 1, 2**100])
@pytest.mark.parametrize("small", [1, np.int64(1)], ids=["int", "int64"])
@pytest.mark.parametrize("calls", [0, 5], ids=["alone", "batched"])
@pytest.mark.one_node  # across nodes, a mismatch may leave the group unusable
def test_one_ranks_large_integer_raises_on_all(large, small, calls, rank, size):
    x = large if rank == size - 1 else small
    with mpicoll.batch():
        for _ in range(calls):
            all_reduce(1, "sum", WORLD)
        total = all_reduce(x, "sum", WORLD)
    with pytest.raises(OverflowError, match="too large"):
        total.wait()
    assert all_reduce(1, "sum", WORLD) == size


@pytest.mark.ranks(2, 3, 4, 6)
@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("op", ["sum", "product"])
def test_it_does_so_on_every_transport(op, check, transport, comm, rank, size):
    own, config = comm.Dup(), mpicoll.Config(transport=transport, check=check)
    with pytest.raises(OverflowError, match="too large"):
        all_reduce(2**64 if rank == size - 1 else 1, op, own, config=config).wait()
    comm.Barrier()


def test_a_sum_may_mix_pythons_ints_with_numpys(config, rank, size):
    for python, numpy in (2**50, np.int64(2**50)), ([1, 2], np.array([1, 2])), (True, np.int64(1)):
        total = all_reduce(numpy if rank else python, "sum", WORLD, config=config)
        np.testing.assert_array_equal(total.wait(), numpy * size, strict=True)


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.one_node
@pytest.mark.parametrize(
    ("python", "numpy", "op", "fix"),
    [(True, np.True_, "sum", "'lor'"), (2, np.int64(2), "product", r"int\(x\) on all ranks")],
)
def test_other_mixtures_name_the_fix(python, numpy, op, fix, rank):
    with pytest.raises(mpicoll.CollectiveMismatch, match=fix):
        all_reduce(numpy if rank else python, op, WORLD).wait()


def test_numpys_types_keep_numpys_rules(config, size):
    for x, op in (np.True_, "sum"), (np.int64(2**62), "sum"), (np.int64(2**32 + 1), "product"):
        ufunc = np.add if op == "sum" else np.multiply
        expected = ufunc.reduce(np.full(size, x), dtype=x.dtype)
        for given in (x, [x], [np.array(x)]):
            result = all_reduce(given, op, WORLD, config=config).wait()
            assert (result.dtype, result.item()) == (x.dtype, expected)


def test_other_ops_keep_bools_and_take_any_int64(rank, size):
    for op in ("max", "min", "lor", "band", "product"):
        assert all_reduce(True, op, WORLD).wait().dtype == bool
    assert all_reduce(2**63 - 1 - rank, "max", WORLD) == 2**63 - 1
    assert mpicoll.all_gather_single(-(2**63), 0, WORLD).tolist() == [-(2**63)] * size


def test_scans_and_rooted_reductions(config, rank, size):
    assert mpicoll.scan(True, "sum", WORLD, exclusive=True, config=config) == rank
    assert mpicoll.scan(2, "product", WORLD, exclusive=True, config=config) == 2**rank
    assert mpicoll.reduce([True], "sum", 0, WORLD, config=config).tolist() == [size] * (rank == 0)
    products = mpicoll.scan(2**40, "product", WORLD, config=config)
    if rank:
        with pytest.raises(OverflowError):
            products.wait()
    else:
        assert products == 2**40
    with pytest.raises(OverflowError):
        mpicoll.reduce(2**64, "sum", 0, WORLD, config=config).wait()


def test_halos():
    ring = mpicoll.init_device_mesh("cpu", (-1,), periodic=True)
    assert mpicoll.halo_reduce([True] * 3, 1, ring).tolist() == [3]
    assert mpicoll.halo_reduce([2, 3, 5], 1, ring, reduceOp="product").tolist() == [30]
    for op in ("sum", "product"):
        with pytest.raises(OverflowError):
            mpicoll.halo_reduce([2**62] * 3, 1, ring, reduceOp=op).wait()
    with pytest.raises(TypeError, match="C order"):
        mpicoll.halo_reduce([1] * 4, 1, ring, reduceOp="product", out=np.zeros(4, int)[::2])


def test_a_factor_counts_towards_the_limit(size):
    assert all_reduce(True, ReduceOp.PREMUL_SUM(3), WORLD) == 3 * size
    assert all_reduce([1, 2], ReduceOp.PREMUL_SUM([5, 7]), WORLD).tolist() == [5 * size, 14 * size]
    for x in (2**32, [2**32]):
        with pytest.raises(OverflowError):
            all_reduce(x, ReduceOp.PREMUL_SUM(2**32), WORLD).wait()


def test_ranges_and_subclasses_are_pythons_too(size):
    assert all_reduce(range(3), "sum", WORLD).tolist() == [0, size, 2 * size]
    for x in (range(2**63, 2**63 + 2), [2**63, -1], enum.IntEnum("Large", {"A": 2**63}).A):
        with pytest.raises(OverflowError):
            all_reduce(x, "sum", WORLD).wait()


def test_the_guard_holds_once_lengths_are_operands(size):
    for length in range(1, 9):
        assert all_reduce([2] * length, "product", WORLD).tolist() == [2**size] * length
        if size > 1:
            with pytest.raises(OverflowError):
                all_reduce([1] * length + [2**32], "product", WORLD).wait()


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
@pytest.mark.parametrize("count", [1, 700, 70_000])
def test_exact_sum_rounds_only_the_total(dtype, count, rng, rank, size):
    limits = np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, (size, count, 2), dtype, endpoint=True)
    exact = values.astype(object).sum(axis=(0, 1))
    assert mpicoll.exact_sum(values[rank], WORLD, axis=0).tolist() == [*map(float, exact)]
    assert mpicoll.exact_sum(values[rank].T, WORLD) == float(exact.sum())


def test_exact_sum_of_pythons_numbers(rank, size):
    assert mpicoll.exact_sum([2**60 + 1, -(2**60)], WORLD) == size
    mixed = [0.25, -(2.0**60)] if rank else 2**60 + 1
    expected = Fraction(2**60 + 1) + (size - 1) * (Fraction(1, 4) - 2**60)
    assert mpicoll.exact_sum(mixed, WORLD) == float(expected)
