"""Every kind of store gives the same bytes."""

import numpy as np
import pytest

import mpicoll
from mpicoll import _tuning
from mpicoll._native.layout import CACHED, PREFETCHED, STREAMED
from mpicoll._native.loader import load
from mpicoll._transports import steps
from tests.collectives.definitions import DEFINITIONS, Ranks
from tests.collectives.turns import check_one_rank_at_a_time
from tests.support.arrays import assert_same


@pytest.mark.parametrize("kind", [CACHED, STREAMED, PREFETCHED])
def test_a_copy_touches_exactly_its_range(kind, rng):
    source = rng.integers(1, 256, 4096, np.uint8)
    for _ in range(500):
        to, start, nbytes = rng.integers([128, 128, 2048]).tolist()
        target, expected = np.zeros((2, 4096), np.uint8)
        expected[to : to + nbytes] = source[start : start + nbytes]
        copy = load("copying.plain_copy").call
        copy(target.ctypes.data + to, source.ctypes.data + start, nbytes, kind)
        assert_same(target, expected)


@pytest.fixture(params=[(STREAMED, PREFETCHED, CACHED), (PREFETCHED, CACHED, STREAMED)], ids=str)
def mixed_group(request, monkeypatch, rank, size):
    """A group whose ranks each chose another kind of store."""
    monkeypatch.setattr(_tuning, "PRIVATE_COPY_BYTES", 0)
    monkeypatch.setattr(steps, "stores_for", lambda nbytes: request.param[rank])
    return mpicoll.new_group(range(size), name=f"stores {request.param}")


@pytest.mark.mpi
@pytest.mark.ranks(2)
@pytest.mark.parametrize("draw", DEFINITIONS, ids=lambda draw: draw.__name__)
def test_ranks_that_chose_differently(draw, mixed_group, config, rng, rank, size):
    for _ in range(6):
        trial = draw(rng, Ranks(rank, size, 2000))
        assert_same(trial.call(trial.own, mixed_group, config=config), trial.expected)


@pytest.mark.mpi
@pytest.mark.ranks(2, 3)
def test_late_peers_that_chose_differently(mixed_group, config, rng, comm):
    scale = _tuning.SHARED_REDUCTION_BYTES  # so that three ranks divide an all-reduce of any dtype
    check_one_rank_at_a_time(mixed_group, scale, rng, config, comm)
