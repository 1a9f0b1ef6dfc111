"""Ghost rows, and rows that go to neighbours."""

import gc
import weakref

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, IndexMap, ghost_gather, ghost_reduce
from tests.collectives.test_halos import random_mesh
from tests.support import arrays
from tests.support.arrays import assert_same, pick
from tests.time_loops.test_out import some_out

pytestmark = pytest.mark.mpi


def random_map(rng, rank, size):
    owned = arrays.random_lengths(rng, size)
    total = sum(owned)
    ghosts = [
        rng.integers(total or 1, size=3 * n * bool(total))
        if rng.random() < 0.7
        else np.arange(total)
        for n in arrays.random_lengths(rng, size)
    ]
    index_map = IndexMap(owned[rank], ghosts[rank].tolist(), WORLD)
    assert (index_map.owned, index_map.start) == (owned[rank], sum(owned[:rank]))
    return index_map, total, ghosts, slice(index_map.start, index_map.start + owned[rank])


def test_gather_equals_indexing(rng, rank, size, config):
    for _ in range(10):
        index_map, total, ghosts, own = random_map(rng, rank, size)
        for _ in range(3):
            whole = arrays.values(
                rng, (total, *arrays.random_shape(rng)), pick(rng, arrays.MOVABLE)
            )
            expected = whole[ghosts[rank]]
            out = pick(rng, (None, some_out(rng, expected, rank)))
            rows = arrays.in_some_layout(rng, whole[own], rank)
            assert_same(ghost_gather(rows, index_map, out=out, config=config), expected)


def test_reduce_equals_ufunc_at(rng, rank, size, config):
    for op, dtype in [
        ("sum", "f8"),
        ("sum", "c8"),
        ("max", "i2"),
        ("sum", "f2"),
        ("bor", "u4"),
    ] * 3:
        (index_map, total, ghosts, own), row = random_map(rng, rank, size), arrays.random_shape(rng)
        whole = arrays.values(rng, (total, *row), dtype)
        given = [arrays.values(rng, (len(rows), *row), dtype) for rows in ghosts]
        rows = some_out(rng, whole[own], rank)
        rows[...] = whole[own]
        for indices, values in zip(ghosts, given, strict=True):
            arrays.UFUNCS[op].at(whole, indices, values)
        out, extra = pick(rng, (None, rows)), arrays.in_some_layout(rng, given[rank], rank)
        assert_same(ghost_reduce(rows, extra, op, index_map, out=out, config=config), whole[own])


def test_reduce_is_the_adjoint_in_one_local_vector(rng, rank, size, config):
    local = np.random.default_rng(rank)
    for _ in range(8):
        index_map = random_map(rng, rank, size)[0]
        n = index_map.owned
        x, y = local.integers(-99, 99, (2, n + len(index_map.ghosts)))
        before = y.copy()
        ghost_gather(x[:n], index_map, out=x[n:], config=config)
        ghost_reduce(y[:n], y[n:], "sum", index_map, out=y[:n], config=config)
        assert mpicoll.all_reduce(x @ before - x[:n] @ y[:n], "sum", WORLD) == 0


def append_digit(a, b):
    return 10 * a + b


@pytest.mark.ranks(1, 2, 3)
def test_ghost_rows_come_in_rank_order(rank, size, config):
    index_map, op = (
        IndexMap(int(rank == size - 1), [0, 0], WORLD),
        mpicoll.ReduceOp.custom(append_digit),
    )
    own = np.full(index_map.owned, 9)
    result = ghost_reduce(own, [2 * rank + 1, 2 * rank + 2], op, index_map, config=config)
    assert result.tolist() == [int("9123456"[: 2 * size + 1])] * index_map.owned


def test_a_ghost_out_of_range_is_refused_on_every_rank(rank, size):
    for row in (-1, 2 * size):
        with pytest.raises(IndexError, match=f"ghosts holds row {row} on rank {size - 1}, but"):
            IndexMap(2, [row] * (rank == size - 1), WORLD)
    with pytest.raises(TypeError, match="as integers"):
        IndexMap(2, [0.5], WORLD)
    index_map = IndexMap(2, [0], WORLD)
    with pytest.raises(ValueError, match="must have the 2 owned rows"):
        ghost_gather(np.ones(3), index_map)
    with pytest.raises(TypeError, match="its rows must be like the input's"):
        ghost_reduce(np.ones(2), [1], "sum", index_map)
    with pytest.raises(TypeError, match="must be an IndexMap"):
        ghost_gather(np.ones(2), WORLD)


def test_a_dropped_map_leaves_no_plan():
    index_map = IndexMap(2, [1, 0], WORLD)
    ghost_gather(np.ones(2), index_map).wait()
    routes = weakref.ref(index_map._routes)
    del index_map
    for _ in range(200):  # the history holds the latest calls
        mpicoll.barrier(WORLD)
    gc.collect()
    assert routes() is None


def test_exchange_among_neighbours_equals_the_plain_one(rng, rank, size, config):
    local = np.random.default_rng(rank)
    for _ in range(4):
        mesh = random_mesh(rng, size)
        near = mesh.neighbours()
        assert near == sorted(
            {*mpicoll.halo_exchange(np.full((1,) * mesh.ndim, rank), 1, mesh, fill=rank).ravel()}
            - {rank}
        )
        for _ in range(8):
            dest = local.choice([rank, *near], local.integers(3) * local.integers(40))
            fields = [local.random((len(dest), 3)), local.integers(9, size=len(dest), dtype="i2")]
            rows, counts = mpicoll.exchange(fields, dest, mesh, neighbours=near, config=config)
            expected, wanted = mpicoll.exchange(fields, dest, mesh, config=config)
            for got, same in zip([*rows, counts], [*expected, wanted], strict=True):
                assert_same(got, same.wait())


@pytest.mark.ranks(4)
def test_only_neighbours_wait_for_each_other(rank, config, comm):
    if rank >= 2:
        comm.Barrier()
    rows, _ = mpicoll.exchange([rank], [rank ^ 1], WORLD, neighbours=[rank ^ 1], config=config)
    assert rows.tolist() == [rank ^ 1]
    if rank < 2:
        comm.Barrier()


@pytest.mark.ranks(3)
def test_a_destination_must_be_a_neighbour(rank):
    with pytest.raises(ValueError, match=rf"dest\[1\]={(rank + 1) % 3} is neither this rank"):
        mpicoll.exchange([1, 2], [rank, (rank + 1) % 3], WORLD, neighbours=[(rank + 2) % 3])
    with pytest.raises(ValueError, match="neighbours=3 must be a rank within the group"):
        mpicoll.exchange([1], [rank], WORLD, neighbours=[3])
