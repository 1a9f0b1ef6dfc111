"""An IndexMap whose rows have global ids, against NumPy's indexing."""

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, IndexMap, ghost_gather, ghost_reduce
from mpicoll._collectives import global_ids
from tests.support import arrays
from tests.support.arrays import assert_same, pick

pytestmark = pytest.mark.mpi


def random_ids(rng, count):
    kinds = (
        np.arange(count),
        np.arange(count) - count // 2 << 40,
        np.r_[-(2**63), 2**63 - 1, -1, 0, rng.integers(-(2**63), 2**63, count)][:count],
    )
    return rng.permutation(pick(rng, kinds))


def random_map_of_ids(rng, rank, size):
    """Like `test_ghosts.random_map`: the ghosts are given as rows of the joined array."""
    counts = [n * int(rng.integers(1, 6)) for n in arrays.random_lengths(rng, size)]
    total, start = sum(counts), sum(counts[:rank])
    ids, own = random_ids(rng, total), slice(start, start + counts[rank])
    lengths = arrays.random_lengths(rng, size)
    ghosts = [rng.integers(total or 1, size=4 * n * bool(total)) for n in lengths]
    index_map = IndexMap(pick(rng, (ids[own], ids[own].tolist())), ids[ghosts[rank]], WORLD)
    assert (index_map.owned, index_map.start) == (counts[rank], None)
    assert_same(index_map.ghosts, ids[ghosts[rank]])
    return index_map, total, ghosts, own


@pytest.mark.parametrize("ids_per_round", [3, 2**16])
def test_both_directions_equal_indexing(ids_per_round, monkeypatch, rng, rank, size, config):
    monkeypatch.setattr(global_ids, "_IDS_PER_ROUND", ids_per_round)
    for ndim in (1, 2, 3, 4) * (4 if size <= 2 else 1):
        index_map, total, ghosts, own = random_map_of_ids(rng, rank, size)
        row = tuple(rng.integers(1, 4, ndim - 1))
        whole = arrays.values(rng, (total, *row), "f8")
        assert_same(ghost_gather(whole[own], index_map, config=config), whole[ghosts[rank]])
        given = [arrays.values(rng, (len(rows), *row), "f8") for rows in ghosts]
        result = ghost_reduce(whole[own], given[rank], "sum", index_map, config=config)
        np.add.at(whole, np.concatenate(ghosts), np.concatenate(given))
        assert_same(result, whole[own])


def test_ids_as_users_write_them(rank, size):
    ids = range(2 * rank + 1, 2 * rank - 1, -1)
    for owned in (ids, tuple(ids), np.array(ids, "u1"), np.array(ids, ">i4"), np.uint64(ids)):
        with mpicoll.batch():
            index_map = IndexMap(owned, [2 * size - 1, 0], WORLD)
        assert ghost_gather(list(ids), index_map).tolist() == [2 * size - 1, 0]
    assert IndexMap(np.array([rank + 5]), [], WORLD).owned == 1
    assert IndexMap(mpicoll.all_reduce(2, "max", WORLD), [], WORLD).start == 2 * rank


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("stride", [1, 12, 2**32])
def test_no_rank_gets_much_more_than_its_share(stride, monkeypatch, rank, size):
    arrived = []

    def counting(*arguments):
        rows, counts = mpicoll.exchange(*arguments)
        arrived.append(len(rows))
        return rows, counts

    monkeypatch.setattr(global_ids, "exchange", counting)
    monkeypatch.setattr(global_ids, "_IDS_PER_ROUND", 1000)
    IndexMap((np.arange(3000) * size + rank) * stride, [], WORLD)
    assert 2700 < sum(arrived) < 3300
    assert max(arrived) < 1000


@pytest.mark.ranks(2, 3, 4)
def test_faults_are_refused_on_every_rank(rank, size):
    last = size - 1
    for owned, ghosts, kind, text in (
        ([7, -9], [], ValueError, f"the id -9 on both rank 0 and rank {last};"),
        ([7, 8, 7], [], ValueError, f"the id 7 twice on rank {last};"),
        ([], [-9, 55], IndexError, f"the id 55 on rank {last}, but no rank owns it"),
        (2, [], ValueError, f"ids on rank 0, but a number of rows on rank {last};"),
    ):
        with pytest.raises(kind, match=text):
            IndexMap(*((owned, ghosts) if rank == last else ([rank - 9], [-9])), WORLD)
    with pytest.raises(IndexError, match="the id 0 on rank 0, but no rank owns it"):
        IndexMap([], [0], WORLD)
    assert mpicoll.all_reduce(1, "sum", WORLD) == size


def test_bad_ids_are_refused_before_anything_is_sent():
    sent = WORLD._channel.started
    for owned, kind, text in (
        ([[1, 2]], ValueError, r"owned has shape \(1, 2\), but must be a flat list"),
        ([1.0], TypeError, "owned has dtype float64"),
        (np.array([True]), TypeError, "owned has dtype bool"),
        (np.uint64([2**63]), ValueError, "does not fit into an int64"),
        ({1, 2}, TypeError, "must be an integer, or a list or array of global ids"),
    ):
        with pytest.raises(kind, match=text):
            IndexMap(owned, [], WORLD)
    assert WORLD._channel.started == sent
