"""Each collective against its NumPy definition, over random shapes, dtypes, splits and layouts."""

import contextlib
import dataclasses

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD
from tests.collectives.definitions import DEFINITIONS, Ranks
from tests.cuda.support import MOVABLE, assert_equal, assign, on_device
from tests.support import arrays

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(1, 2, 3)]


def draw_trials(rng, ranks, monkeypatch, definitions):
    monkeypatch.setattr(arrays, "MOVABLE", MOVABLE)
    trials = [draw(rng, ranks) for draw in definitions]
    return [trial for trial in trials if trial.own.dtype in MOVABLE]


@pytest.mark.parametrize("way", ["plain", "batched", "uncopied"])
def test_results_equal_the_definitions(cupy, route, rng, monkeypatch, rank, size, way):
    trials = draw_trials(rng, Ranks(rank, size), monkeypatch, DEFINITIONS * 5)
    config, local = dataclasses.replace(route, copy_input=way != "uncopied"), rng.spawn(size)[rank]
    with mpicoll.batch() if way == "batched" else contextlib.nullcontext():
        results = [x.call(on_device(local, x.own), WORLD, config=config) for x in trials]
    for trial, result in zip(trials[::-1], results[::-1], strict=True):
        assert_equal(result, trial.expected)


def test_out_has_any_strides_and_may_overlap_the_input(cupy, route, rng, monkeypatch, rank, size):
    local, ranks = rng.spawn(size)[rank], Ranks(rank, size, may_block=False)
    for own, call, expected in draw_trials(rng, ranks, monkeypatch, DEFINITIONS[:-1] * 6):
        given, out = on_device(local, own), on_device(local, np.zeros_like(expected))
        if local.random() < 0.6:
            memory, starts = (
                cupy.empty(own.size + out.size + 2, own.dtype),
                local.integers(3, size=2),
            )
            given = memory[starts[0] :][: own.size].reshape(own.shape)
            out = memory[starts[1] :][: out.size].reshape(out.shape)
            assign(given, np.array(own, order="C"))
        assert call(given, WORLD, out=out, config=route).wait() is out
        assert_equal(out, expected)
