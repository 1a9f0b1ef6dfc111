"""Coalesced calls and batch() send one operation for each dtype."""

import contextlib

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, CollectiveError, ReduceOp, _tuning, all_reduce, batch
from tests.support import arrays
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi


@contextlib.contextmanager
def operations_started(count):
    before = WORLD._channel.started
    yield
    assert WORLD._channel.started - before == count


def test_coalesced_forms_over_mixed_dtypes(rng, rank, size, config):
    dtypes = ["f4", "i8", "f4", "f2", "i8", "f4", "f2"]
    shapes = [(size, 2 * size), (0, size), (size * 30, size * 100), (size, size)] * 2
    lists = [arrays.for_each_rank(rng, size, *spec) for spec in zip(shapes, dtypes, strict=False)]
    own = [arrays.in_some_layout(rng, inputs[rank], rank) for inputs in lists]
    dims = [index % 2 for index in range(len(own))]
    with operations_started(9):
        sums = mpicoll.all_reduce_coalesced(own, "sum", WORLD, config=config)
        gathered = mpicoll.all_gather_single_coalesced(own, WORLD, config=config)
        pieces = mpicoll.reduce_scatter_single_coalesced(own, "sum", dims, WORLD, config=config)
    for index, inputs in enumerate(lists):
        total = arrays.reduced("sum", inputs)
        assert_same(sums[index], total)
        assert_same(gathered[index], np.concatenate(inputs))
        assert_same(pieces[index], np.split(total, size, dims[index])[rank])


def test_an_empty_list_gives_an_empty_list():
    with operations_started(0):
        assert mpicoll.all_reduce_coalesced([], "sum", WORLD) == []


def test_a_batch_captures_each_input_at_its_call(size, config):
    x, results = np.zeros(3), []
    with operations_started(3), batch():
        for step in range(50):
            x[:] = step
            results.append(all_reduce(x, "sum", WORLD, config=config))
            results.append(all_reduce(x, "max", WORLD, config=config))
            results.append(all_reduce(x, ReduceOp.PREMUL_SUM(step), WORLD, config=config))
    expected = [value for n in range(50) for value in (n * size, n, n * n * size)]
    assert [result[0] for result in results] == expected


def test_full_buckets_and_large_inputs_leave_before_the_end(size, config):
    with batch():
        with operations_started(1):
            small = [
                all_reduce(n, "sum", WORLD, config=config) for n in range(_tuning.BUCKET_CALLS + 5)
            ]
        with operations_started(1):
            large = all_reduce(np.ones(_tuning.FUSED_INPUT_BYTES), "sum", WORLD, config=config)
    assert [int(result) for result in small] == [n * size for n in range(len(small))]
    assert (large == size).all()


@pytest.mark.parametrize("length", [1, 100_000])
def test_a_result_cannot_be_used_inside_its_scope(length, size):
    earlier = all_reduce(1, "sum", WORLD)
    with batch():
        with batch():
            result = all_reduce(np.ones(length), "sum", WORLD)
        assert (result.shape, earlier.tolist()) == ((length,), size)
        for use in (result[:1].wait, result.is_completed):
            with pytest.raises(CollectiveError, match="after the `with` block"):
                use()
        mpicoll.barrier(WORLD)
    assert result[0] == size


def test_calls_that_returned_are_sent_despite_an_exception(size):
    results = []

    def fail_halfway():
        with batch():
            results.append(all_reduce(1, "sum", WORLD))
            all_reduce(1, "total", WORLD)

    with pytest.raises(ValueError, match="reduceOp"):
        fail_halfway()
    assert results == [size]


def test_ranks_may_spell_even_splits_differently_in_a_batch(rank, size, config):
    ones = [1] * size
    with batch():
        sizes = ones if rank else None
        first = mpicoll.all_to_all_single(np.full(size, 1), sizes, sizes, WORLD, config=config)
        second = mpicoll.all_to_all_single(np.full(size, 2), ones, ones, WORLD, config=config)
    assert (first.tolist(), second.tolist()) == ([1] * size, [2] * size)


def test_a_bucket_is_reported_at_its_first_call():
    @batch()
    def diagnostics():
        return all_reduce(1.0, "sum", WORLD), all_reduce(2.0, "sum", WORLD)

    assert [float(x) / WORLD.size() for x in diagnostics()] == [1, 2]
    assert WORLD._channel.history[-1].call_site.endswith("in diagnostics")
