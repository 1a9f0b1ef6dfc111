"""Each collective against its NumPy definition, over random shapes, dtypes and splits."""

import pytest

from mpicoll import WORLD
from tests.collectives.definitions import DEFINITIONS, Ranks
from tests.cuda.support import assert_equal
from tests.support.arrays import NUMBERS


@pytest.mark.mpi
@pytest.mark.ranks(1, 3, 4)
def test_results_equal_the_definitions(cupy, route, rng, rank, size):
    trials = [draw(rng, Ranks(rank, size)) for draw in DEFINITIONS * 12]
    trials = [trial for trial in trials if trial.own.dtype in NUMBERS]
    results = [trial.call(cupy.asarray(trial.own), WORLD, config=route) for trial in trials]
    for trial, result in zip(trials[::-1], results[::-1], strict=True):
        assert_equal(result, trial.expected)
