"""With copy_input=False, the ranks of a node read a large input where it lies."""

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, Config
from tests.collectives.definitions import DEFINITIONS, Ranks
from tests.support.arrays import assert_same

pytestmark = [pytest.mark.mpi, pytest.mark.one_node, pytest.mark.ranks(2, 3, 4)]

LENDING = Config(copy_input=False)


@pytest.mark.parametrize("lenders", ["all", "odd"])
@pytest.mark.parametrize("draw", DEFINITIONS, ids=lambda draw: draw.__name__)
def test_ranks_that_lend_meet_those_that_capture(draw, lenders, rng, rank, size):
    config = LENDING if lenders == "all" or rank % 2 else Config()
    for _ in range(2):
        trial = draw(rng, Ranks(rank, size, 40_000))
        own = trial.own.copy()
        result = trial.call(own, WORLD, config=config)
        result.wait()
        own.reshape(-1).view("u1")[:] = 0x5A  # the wait has given it back
        assert_same(result, trial.expected)


@pytest.mark.parametrize("lenders", ["all", "odd"])
def test_a_reduction_in_place(lenders, rank, size):
    x = np.arange(200_001.0) + rank
    config = LENDING if lenders == "all" or rank % 2 else Config()
    mpicoll.all_reduce(x, "sum", WORLD, out=x, config=config)
    assert (x == size * np.arange(200_001.0) + sum(range(size))).all()


@pytest.mark.parametrize("waiter", [0, 1])
def test_a_lender_needs_no_peer_to_wait(waiter, rank, size, comm):
    x = np.full(200_000, rank)
    results = [
        mpicoll.all_reduce(x, "sum", WORLD, config=LENDING),
        mpicoll.broadcast(x, 1, WORLD, config=LENDING),
    ]
    if rank != waiter:
        comm.Barrier()
    assert [int(result.wait(30)[-1]) for result in results] == [sum(range(size)), 1]
    if rank == waiter:
        comm.Barrier()
