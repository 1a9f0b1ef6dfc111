import numpy as np
import pytest

import mpicoll
from tests.support import arrays
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi


def test_several_arrays_travel_with_the_same_destinations(rng, rank, size, config):
    counts = [0, *rng.integers(1, 3000, size - 1)] if size > 1 else [10]
    dests = [rng.integers(size, size=n).astype(np.uint8) for n in counts]
    fields = [((3,), "f8"), ((), "i4"), ((), "f8"), ((17,), "i8"), ((), arrays.RECORD)]
    columns = [[arrays.values(rng, (n, *row), dtype) for n in counts] for row, dtype in fields]
    own = [column[rank] for column in columns]
    rows, received = mpicoll.exchange(own, dests[rank], mpicoll.WORLD, config=config)
    assert_same(received, np.array([(dest == rank).sum() for dest in dests]))
    for result, column in zip(rows, columns, strict=True):
        arrived = [x[dest == rank] for x, dest in zip(column, dests, strict=True)]
        assert_same(result, arrays.joined(arrived))


def test_plain_lists_are_one_array(rank, size):
    rows, counts = mpicoll.exchange([[rank, 1], [rank, 2]], [0, 0], mpicoll.WORLD)
    assert rows.tolist() == [[r, n] for r in range(size * (rank == 0)) for n in (1, 2)]
    assert counts.tolist() == [2 * (rank == 0)] * size


def test_nothing_to_send(size):
    rows, counts = mpicoll.exchange(np.empty((0, 3)), [], mpicoll.WORLD)
    assert (rows.shape, counts.tolist()) == ((0, 3), [0] * size)


@pytest.mark.ranks(2, 4)
def test_a_count_round_catches_the_dtype_of_an_empty_list(rank, size, config):
    own = [7, 8] if rank else []
    with pytest.raises(mpicoll.CollectiveMismatch, match="rows of"):
        mpicoll.exchange(own, [0] * len(own), mpicoll.WORLD, config=config)
    with pytest.raises(mpicoll.CollectiveMismatch, match="sizes='auto'"):
        mpicoll.all_gather_single(own, 0, mpicoll.WORLD, sizes="auto", config=config)
    assert mpicoll.all_reduce(1, "sum", mpicoll.WORLD, config=config) == size


def test_a_plan_serves_no_input_that_is_laid_out_otherwise(rng, rank, size):
    """All have the same dtypes and dimensions, and the lengths soon become operands."""
    for n in rng.integers(4, size=60).tolist():
        block, ranks = rng.random((size, 2 * n, 4)), rng.integers(size, size=(size, 2 * n))
        rows = block[:, : 2 * n : 2] if rng.random() < 0.3 else block[:, :n]
        rows = rows[..., :: int(rng.choice([1, 1, 4]))]
        dest = ranks[:, ::2] if rng.random() < 0.3 else ranks[:, :n]
        got, counts = mpicoll.exchange(rows[rank], dest[rank], mpicoll.WORLD)
        assert got.tolist() == rows[dest == rank].tolist()
        assert counts.tolist() == (dest == rank).sum(1).tolist()
        with pytest.raises(ValueError, match="one rank for each row"):
            mpicoll.exchange(rows[rank], np.zeros(n + 1, int), mpicoll.WORLD)
        with pytest.raises(ValueError, match=rf"dest\[0\]={size}" if n else "one rank"):
            mpicoll.exchange(rows[rank], np.full(n or 1, size), mpicoll.WORLD)


def test_its_rows_cannot_be_used_inside_a_batch(rank, size, config):
    x, dest = np.full(size, rank), np.arange(size)
    mpicoll.exchange(x, dest, mpicoll.WORLD, config=config)[0].wait()  # so that it has a plan
    with mpicoll.batch():
        rows, _ = mpicoll.exchange(x, dest, mpicoll.WORLD, config=config)
        with pytest.raises(mpicoll.CollectiveError, match="inside the batch"):
            rows.wait()
    assert rows.tolist() == list(range(size))
    assert rows.is_completed()
