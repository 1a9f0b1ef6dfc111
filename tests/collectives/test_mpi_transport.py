"""The paths that the MPI transport chooses by size."""

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, _tuning
from tests.collectives.definitions import DEFINITIONS, Ranks
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi

ON_MPI = mpicoll.Config("mpi")


@pytest.mark.parametrize("copy_input", [True, False])
@pytest.mark.parametrize("draw", DEFINITIONS, ids=lambda draw: draw.__name__)
def test_the_paths_of_large_messages(draw, copy_input, monkeypatch, rng, rank, size):
    group = mpicoll.new_group(range(size), name="low thresholds")
    monkeypatch.setattr(_tuning, "PIECE_BYTES_PER_RANK", 50)
    config = mpicoll.Config("mpi", copy_input)
    for _ in range(20 if size <= 4 else 5):
        trial = draw(rng, Ranks(rank, size))
        before = trial.own.copy()
        assert_same(trial.call(trial.own, group, config=config), trial.expected)
        assert_same(trial.own, before)


def test_calls_that_share_a_plan_never_mix(rank, size):
    own_order, outstanding, finished = np.random.default_rng(rank), [], []
    for step in range(300 if size <= 4 else 60):
        x = np.full(5, step * size + rank)
        everyone = step * size + np.arange(size)
        outstanding += [
            (mpicoll.all_reduce(x, "sum", WORLD, config=ON_MPI), np.full(5, everyone.sum())),
            (mpicoll.all_gather_single(x, 0, WORLD, config=ON_MPI), everyone.repeat(5)),
        ]
        while outstanding and own_order.random() < 0.64:
            result, expected = outstanding.pop(own_order.integers(len(outstanding)))
            if own_order.random() < 0.8:  # the others are dropped
                finished.append((result.wait(), expected))
    for result, expected in finished + outstanding:
        assert_same(result, expected)


@pytest.mark.ranks(2, 3)
def test_pieces_of_the_real_size(rank, size):
    ramp = np.arange(2**20 + 3)
    total = mpicoll.all_reduce(ramp * (rank + 1), "sum", WORLD, config=ON_MPI)
    before = mpicoll.scan(ramp, "sum", WORLD, exclusive=True, config=ON_MPI)
    assert_same(total, ramp * sum(range(size + 1)))
    assert_same(before, ramp * rank)


def test_a_large_message_leaves_the_window_alone(rank, size):
    ring, x = np.roll(np.arange(size), -1), np.arange(20_000.0)
    moved = mpicoll.permute_tensor(x + rank, ring, WORLD, config=ON_MPI)
    assert [float(mpicoll.all_reduce(1, "sum", WORLD)) for _ in range(9)] == [size] * 9
    assert_same(moved, x + (rank - 1) % size)
