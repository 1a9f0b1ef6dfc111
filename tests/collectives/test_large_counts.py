"""Counts and offsets beyond a C int: with a lowered limit, and once for real."""

import os

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, _tuning
from mpicoll._transports import mpi_calls
from mpicoll._transports.mpi_calls import MpiCalls
from tests.collectives.definitions import DEFINITIONS, Ranks
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi

LIMIT = 1000


@pytest.fixture
def limited_group(monkeypatch, size):
    """A group that fails a call with a count or an offset above the limit."""
    call, ints = MpiCalls.call, MpiCalls._ints

    def checked_call(self, name, *arguments):
        numbers = [x for x in arguments if type(x) is int and x != int(mpi_calls.MPI.IN_PLACE)]
        assert max(numbers, default=0) <= LIMIT, name
        call(self, name, *arguments)

    def checked_ints(self, numbers):
        assert all(x <= LIMIT or x > 2**28 for x in numbers)  # the latter are MPICH's handles
        return ints(self, numbers)

    monkeypatch.setattr(_tuning, "MAX_COUNT", LIMIT)
    monkeypatch.setattr(_tuning, "FIXED_VARIANTS", _tuning.MAX_VARIANTS + 1)
    monkeypatch.setattr(MpiCalls, "call", checked_call)
    monkeypatch.setattr(MpiCalls, "_ints", checked_ints)
    return mpicoll.new_group(range(size), name="small counts")


@pytest.mark.parametrize("draw", DEFINITIONS, ids=lambda draw: draw.__name__)
def test_every_collective_with_a_limit_of_1000(draw, limited_group, rng, rank, size):
    for scale in (11, 11, 11, 257, 257, 257):
        trial = draw(rng, Ranks(rank, size, scale))
        result = trial.call(trial.own, limited_group, config=mpicoll.Config("mpi"))
        assert_same(result, trial.expected)


def test_only_one_rank_has_offsets_over_the_limit(limited_group, rank, size):
    piece, config = np.full(LIMIT - 100, rank, np.uint8), mpicoll.Config("mpi")
    sent = [len(piece)] + [0] * (size - 1)
    received = [len(piece) * (rank == 0)] * size
    result = mpicoll.all_to_all_single(piece, received, sent, limited_group, config=config)
    assert_same(result, np.repeat(np.arange(size, dtype=np.uint8), received))


def test_the_stand_in_rejects_a_large_count(limited_group, monkeypatch):
    monkeypatch.setattr(_tuning, "MAX_COUNT", 2 * LIMIT)
    message = np.zeros(LIMIT + 1, np.uint8)
    with pytest.raises(AssertionError, match="Ibcast"):
        mpicoll.broadcast(message, 0, limited_group, config=mpicoll.Config("mpi"))


@pytest.mark.ranks(2)
@pytest.mark.skipif(not os.environ.get("TEST_HUGE"), reason="needs 16 GB; set TEST_HUGE=1")
def test_more_than_two_gibibytes(rank, config):
    length = 2**31 + 8
    row = np.arange(8, dtype=np.uint8) * 7 + np.uint8(rank)

    def tiled(pattern):
        return np.broadcast_to(pattern, (length // 8, 8))

    def assert_tiled(result, pattern):
        words = result.wait().reshape(-1).view(np.uint64)
        assert len(words) >= length // 16
        assert words.min() == words.max() == pattern.view(np.uint64)[0]

    mine, first, other = tiled(row), row - np.uint8(rank), row + np.uint8(1) - np.uint8(2 * rank)
    assert_tiled(mpicoll.broadcast(mine, 0, WORLD, config=config), first)
    assert_tiled(mpicoll.all_reduce(mine, "sum", WORLD, config=config), row + other)
    swap = [len(mine) * rank, len(mine) * (1 - rank)]
    assert_tiled(mpicoll.all_to_all_single(mine, swap, swap, WORLD, config=config), other)
    state = mpicoll.broadcast_object(None if rank else {"x": mine.copy()}, 0, WORLD, config=config)
    assert_tiled(mpicoll.AsyncCollectiveTensor(state.pop("x")), first)
    half = len(mine) // 2 + 1
    gathered = mpicoll.all_gather_single(mine[:half], 0, WORLD, config=config)
    assert_tiled(gathered[half:], first + np.uint8(1))
