"""Counts and offsets beyond a C int: with a lowered limit, and once for real."""

import os

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, _tuning
from mpicoll._transports import mpi_calls
from tests.collectives.definitions import DEFINITIONS, Ranks
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi

LIMIT = 1000


class SmallCountsOnly:
    """A communicator that fails a call with a count or an offset above the limit."""

    def __init__(self, comm):
        self._comm = comm

    def __getattr__(self, name):
        member = getattr(self._comm, name)
        if not name.startswith("I") or name == "Iprobe":
            return member

        def checked(*arguments):
            for message in arguments:
                if isinstance(message, list) and isinstance(message[0], np.ndarray):
                    buffer, *counts, datatype = message
                    numbers = counts or [buffer.nbytes // datatype.size]
                    assert max(np.max(entry) for entry in numbers) <= LIMIT, name
            return member(*arguments)

        return checked


@pytest.fixture
def limited_group(monkeypatch, size):
    group = mpicoll.new_group(range(size), name="small counts")
    monkeypatch.setattr(_tuning, "MAX_COUNT", LIMIT)
    monkeypatch.setattr(group._channel, "comm", SmallCountsOnly(group._channel.comm))
    return group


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


def test_the_stand_in_rejects_a_large_count(limited_group):
    message = [np.zeros(LIMIT + 1, np.uint8), mpi_calls.MPI.BYTE]
    with pytest.raises(AssertionError, match="Ibcast"):
        limited_group._channel.comm.Ibcast(message, 0)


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
    half = len(mine) // 2 + 1
    gathered = mpicoll.all_gather_single(mine[:half], 0, WORLD, config=config)
    assert_tiled(gathered[half:], first + np.uint8(1))
