"""Every kind of store gives the same bytes, whichever one this processor would choose."""

import numpy as np
import pytest

import mpicoll
from mpicoll import _tuning
from mpicoll._kernels.layout import CACHED, PREFETCHED, STREAMED
from mpicoll._kernels.loader import load
from mpicoll._transports import stores
from tests.collectives.definitions import DEFINITIONS, Ranks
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


@pytest.mark.parametrize("faster", [STREAMED, PREFETCHED])
def test_the_trial_is_believed_only_where_streaming_is_in_doubt(faster, monkeypatch):
    clock = [0]

    def copy(target, source, nbytes, kind):
        clock[0] += 1 if kind == faster else 2

    kernel = load("copying.plain_copy")._replace(call=copy)
    monkeypatch.setattr(stores, "load", lambda name: kernel)
    monkeypatch.setattr(stores, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(stores, "faster_stores", stores.faster_stores.__wrapped__)
    for processor, expected in (("znver4", STREAMED), ("cascadelake", faster)):
        monkeypatch.setattr(stores, "processor_name", lambda name=processor: name)
        assert stores.stores_for(_tuning.STREAMING_BYTES - 1) == CACHED
        assert stores.stores_for(_tuning.STREAMING_BYTES) == expected


@pytest.mark.mpi
@pytest.mark.ranks(2)
@pytest.mark.parametrize("draw", DEFINITIONS, ids=lambda draw: draw.__name__)
def test_ranks_that_chose_differently(draw, config, monkeypatch, rng, rank, size):
    group = mpicoll.new_group(range(size), name="mixed stores")
    monkeypatch.setattr(_tuning, "STREAMING_BYTES", 1024)
    monkeypatch.setattr(_tuning, "PRIVATE_COPY_BYTES", range(0))
    monkeypatch.setattr(_tuning, "SLOW_STREAMING_PROCESSORS", (stores.processor_name(),))
    monkeypatch.setattr(stores, "faster_stores", lambda: (STREAMED, PREFETCHED)[rank])
    for _ in range(10):
        trial = draw(rng, Ranks(rank, size, 2000))
        assert_same(trial.call(trial.own, group, config=config), trial.expected)
