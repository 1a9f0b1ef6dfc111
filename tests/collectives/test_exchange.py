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


def _some_rows(rng, length, row, dtype):
    """In C or Fortran order, reversed, or as a part of a larger array."""
    larger = arrays.values(rng, (2 * length, *(n + 1 for n in row)), dtype)
    part = larger[(slice(length), *map(slice, row))]
    every_other = larger[(slice(None, None, -2), *map(slice, row))]
    return arrays.pick(rng, [part, part.copy(), part.copy(), part.copy("F"), every_other])


@pytest.mark.every_world
@pytest.mark.parametrize("among_neighbours", [False, True])
def test_random_columns_of_any_layout(among_neighbours, rng, rank, size, config):
    rings = [[(own + step) % size for step in (-1, 1)] for own in range(size)]
    for _ in range(25):
        lengths = arrays.pick(rng, [[0, 1, 2], [40, 300], [0, 1500]])
        leaving, dests = arrays.pick(rng, [0, 0.01, 0.5, 1]), []
        for own in range(size):
            n, choices = arrays.pick(rng, lengths), rings[own] if among_neighbours else range(size)
            dests.append(np.where(rng.random(n) < leaving, rng.choice(choices, n), own))
        shapes = [(), (), (0,), (2, 3), (1, 2, 1), (int(rng.integers(1, 140)),)]
        dtypes = ["u1", "u1", "i2", "f4", "f8", ">f8", arrays.RECORD]
        kinds = [[arrays.pick(rng, x) for x in (shapes, dtypes)] for _ in range(rng.integers(1, 4))]
        columns = [[_some_rows(rng, len(dest), *kind) for dest in dests] for kind in kinds]
        dest = np.repeat(dests[rank], 2).astype(arrays.pick(rng, ["i8", "i4", "u4", "u1", ">i4"]))
        options = {"neighbours": rings[rank] if among_neighbours else None, "config": config}
        own = [column[rank] for column in columns]
        for layout in (dest[::2], dest[::2].copy()):
            rows, counts = mpicoll.exchange(own, layout, mpicoll.WORLD, **options)
            assert counts.tolist() == [(dest == rank).sum() for dest in dests]
            counts.wait()[:] = -1  # which is the caller's to change
            for result, column in zip(rows, columns, strict=True):
                arrived = [x[dest == rank] for x, dest in zip(column, dests, strict=True)]
                assert_same(result, arrays.joined(arrived))


@pytest.mark.several_nodes
@pytest.mark.every_world
@pytest.mark.parametrize("among_neighbours", [False, True])
def test_rows_about_as_long_as_an_inbox(among_neighbours, rank, size):
    """Up to some length they ride with their head. Longer ones are rounded up."""
    near, limits = [(rank + step) % size for step in (-1, 1)], (128, 1 << 14, 1 << 15, 1 << 16)
    options = {"neighbours": near if among_neighbours else None}
    for length in (limit + step for limit in limits for step in (-256, -33, -32, -16, -15, 0, 1)):
        rows = np.arange(max(length, 0) + rank % 2).astype(np.uint8)
        got, _ = mpicoll.exchange(
            rows + rank, np.full(len(rows), near[1]), mpicoll.WORLD, **options
        )
        assert_same(got, np.arange(max(length, 0) + near[0] % 2).astype(np.uint8) + near[0])


@pytest.mark.every_world
@pytest.mark.parametrize("among_neighbours", [False, True])
def test_a_list_takes_no_more_operations_than_an_array(among_neighbours, rank, size, config):
    columns, channel = [np.arange(size), np.ones((size, 3), "f4")], mpicoll.WORLD._channel
    options = {"neighbours": range(size) if among_neighbours else None, "config": config}
    is_direct = among_neighbours or channel.topology.widest in (1, size)
    is_at_once = is_direct and config.transport != "mpi" and channel.topology.window
    for _ in range(3):  # the later calls have a plan, and take lazy results
        started = channel.started
        columns, _ = mpicoll.exchange(columns, np.arange(size), mpicoll.WORLD, **options)
        assert channel.started - started == (1 if is_at_once else 2)
    assert columns[0].tolist() == [rank] * size


@pytest.mark.parametrize("dtype", ["i4", "u4", "u8"])
@pytest.mark.parametrize("neighbours", [None, []])
def test_a_rank_at_the_end_of_its_dtype_is_refused(dtype, neighbours, rank, config):
    dest = np.array([rank, np.iinfo(dtype).max], dtype)
    with pytest.raises(ValueError, match=rf"dest\[1\]={dest[1]} must be a rank"):
        mpicoll.exchange(
            [np.ones(2)] * 2, dest, mpicoll.WORLD, neighbours=neighbours, config=config
        )


def test_nested_lists_never_take_the_plan_of_columns(rank):
    dest = np.full(2, rank)
    for _ in range(2):
        columns, _ = mpicoll.exchange([np.array([1, 2]), np.array([3, 4])], dest, mpicoll.WORLD)
        rows, _ = mpicoll.exchange([[1, 2], [3, 4]], dest, mpicoll.WORLD)
        assert (type(columns), rows.shape) == (list, (2, 2))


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
        (_, column), _ = mpicoll.exchange([x, x], dest, mpicoll.WORLD, config=config)
        for result in (rows, column):
            with pytest.raises(mpicoll.CollectiveError, match="inside the batch"):
                result.wait()
    assert rows.tolist() == column.tolist() == list(range(size))
    assert rows.is_completed()
