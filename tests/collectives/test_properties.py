"""Each collective against its NumPy definition, over random shapes, dtypes, splits and layouts."""

import numpy as np
import pytest

import mpicoll
from mpicoll import _tuning
from tests.collectives.definitions import DEFINITIONS, Ranks
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("copy_input", [True, False])
@pytest.mark.parametrize("draw", DEFINITIONS, ids=lambda draw: draw.__name__)
def test_result_equals_the_definition(draw, copy_input, rng, rank, size, transport):
    config = mpicoll.Config(transport, copy_input)
    for _ in range(25 if size <= 4 else 8):
        trial = draw(rng, Ranks(rank, size))
        before = trial.own.copy()
        result = trial.call(trial.own, mpicoll.WORLD, config=config)
        assert_same(result, trial.expected)
        assert_same(trial.own, before)


@pytest.mark.parametrize("draw", DEFINITIONS, ids=lambda draw: draw.__name__)
def test_input_is_captured_by_the_call(draw, rng, rank, size, config):
    for scale in (1, 3000):
        trial = draw(rng, Ranks(rank, size, scale))
        own = trial.own.copy()
        result = trial.call(own, mpicoll.WORLD, config=config)
        own.reshape(-1).view("u1")[:] = 0x5A
        assert_same(result, trial.expected)


def test_any_mixture_inside_a_batch(rng, rank, size, config):
    for _ in range(3):
        trials = [draw(rng, Ranks(rank, size)) for draw in DEFINITIONS * 6]
        with mpicoll.batch():
            results = [trial.call(trial.own, mpicoll.WORLD, config=config) for trial in trials]
        for trial, result in zip(trials, results, strict=True):
            assert_same(result, trial.expected)


def test_check_mode_passes_matching_calls(rng, rank, size, transport):
    config = mpicoll.Config(transport, check=True)
    for draw in DEFINITIONS * 2:
        trial = draw(rng, Ranks(rank, size))
        assert_same(trial.call(trial.own, mpicoll.WORLD, config=config), trial.expected)


@pytest.mark.parametrize("draw", DEFINITIONS, ids=lambda draw: draw.__name__)
def test_plans_with_operands_meet_fixed_ones(draw, monkeypatch, rng, rank, size, transport):
    """Odd ranks fix every plan, and even ranks none."""
    monkeypatch.setattr(_tuning, "FIXED_VARIANTS", rank % 2 * 10**6)
    group = mpicoll.new_group(range(size), name="operands")
    for seed in rng.integers(2**32, size=10 if size <= 4 else 3):
        config = mpicoll.Config(transport, copy_input=bool(seed % 2))
        for scale in (1, 2, 3, 40, 41, 3000):  # the same draws, so that plans are used again
            trial = draw(np.random.default_rng(seed), Ranks(rank, size, scale))
            assert_same(trial.call(trial.own, group, config=config), trial.expected)
