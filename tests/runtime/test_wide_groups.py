"""The plans of wide nodes and groups, with their thresholds lowered to a few ranks."""

import itertools

import numpy as np
import pytest

import mpicoll
from mpicoll import _tuning
from mpicoll._transports import tree
from tests.collectives import definitions
from tests.collectives.definitions import Ranks
from tests.collectives.turns import check_one_rank_at_a_time
from tests.support.arrays import assert_same

ON_SEVERAL = (pytest.mark.mpi, pytest.mark.ranks(3, 4, 8))


def on_several(test):
    for mark in ON_SEVERAL:
        test = mark(test)
    return test


@pytest.fixture(params=["one domain", "two domains", "alternating domains"])
def with_tree(request, monkeypatch, size):
    monkeypatch.setattr(_tuning, "TREE_FAN", 2)
    group = mpicoll.new_group(range(size), name=f"tree in {request.param}")
    period = {"one": size, "two": size - 1, "alt": 1}[request.param[:3]]
    group._channel.window.numa_domains = [rank // period % 2 for rank in range(size)]
    return group


@on_several
@pytest.mark.one_node
def test_reductions_up_a_tree(with_tree, rng, rank, size):
    draws = definitions.all_reduce, definitions.reduce, definitions.scan
    for draw, scale in itertools.product(draws, (1, 1, 1, 1, 1, 1, 30, 3000)):
        trial = draw(rng, Ranks(rank, size, scale))
        assert_same(trial.call(trial.own, with_tree), trial.expected)


@on_several
@pytest.mark.one_node
def test_a_tree_keeps_the_order_of_ranks(with_tree, rank, size):
    first = mpicoll.ReduceOp.custom(_first_above_zero)
    assert mpicoll.all_reduce(rank, first, with_tree) == 1
    assert mpicoll.scan(size - rank, first, with_tree) == size


def _first_above_zero(a, b):
    return a if a > 0 else b


@on_several
@pytest.mark.one_node
def test_a_tree_finds_a_mismatch_and_needs_no_rank_to_wait(with_tree, rng, rank, size, comm):
    for odd in (0, size - 1):
        with pytest.raises(mpicoll.CollectiveMismatch):
            mpicoll.all_reduce(np.ones(1 + (rank == odd)), "sum", with_tree).wait()
    check_one_rank_at_a_time(with_tree, 1, rng, mpicoll.Config(), comm)


@pytest.mark.parametrize("ranks", [9, 64, 128, 384])
def test_a_ranks_work_is_logarithmic_and_domains_meet_last(ranks):
    domains = [rank % 4 for rank in range(ranks)]
    root = tree.grow(domains, keeps_order=False)
    assert sorted(root.ranks) == list(range(ranks))
    assert [{domains[rank] for rank in x.ranks} for x in root.children] == [{0}, {1}, {2}, {3}]
    read = [sum(len(x.children) for x, _ in tree._path(root, rank)) for rank in range(ranks)]
    assert max(read) <= 3 * np.log2(ranks)


@on_several
@pytest.mark.parametrize("operands", [False, True])
def test_a_wide_exchange(operands, monkeypatch, rng, rank, size, config):
    monkeypatch.setattr(_tuning, "WIDE_GROUP", 2)
    monkeypatch.setattr(_tuning, "FIXED_VARIANTS", 0 if operands else 10**6)
    group = mpicoll.new_group(range(size), name=f"wide {operands}")
    for scale in (1,) * 12 + (40, 3000):
        trial = definitions.exchange(rng, Ranks(rank, size, scale))
        assert_same(trial.call(trial.own, group, config=config), trial.expected)
    with pytest.raises(mpicoll.CollectiveMismatch):
        mpicoll.exchange(np.ones(1, "f8" if rank else "i8"), [0], group, config=config)
    (ids, places), counts = mpicoll.exchange(
        [np.array([rank]), np.ones((1, 2))], [0], group, config=config
    )
    assert ids.tolist() == list(range(size)) * (rank == 0)
    assert places.shape == (len(ids), 2)
    assert counts.tolist() == [int(rank == 0)] * size
