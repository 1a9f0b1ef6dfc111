"""Which kind of store writes a message. The choice is local, and never affects a result."""

from __future__ import annotations

import functools
from time import perf_counter

import numpy as np

from mpicoll import _tuning
from mpicoll._native.layout import CACHED, PREFETCHED, STREAMED
from mpicoll._native.loader import load, processor_name


def stores_for(nbytes: int) -> int:
    is_large = nbytes >= _tuning.STREAMING_BYTES
    if nbytes >= _tuning.PREFETCHED_BYTES and processor_name() in _tuning.PREFETCHING_PROCESSORS:
        return faster_stores() if is_large else PREFETCHED
    return STREAMED if is_large else CACHED


@functools.cache
def faster_stores() -> int:
    """A group's ranks get here at about the same time, so they load the memory as it will be."""
    copy, nbytes = load("copying.plain_copy").call, _tuning.STORE_TRIAL_BYTES
    source, target = np.ones((2, nbytes), np.uint8)
    trials = []
    for stores in (STREAMED, PREFETCHED) * _tuning.STORE_TRIAL_ROUNDS:
        start = perf_counter()
        copy(target.ctypes.data, source.ctypes.data, nbytes, stores)
        trials.append((perf_counter() - start, stores))
    return min(trials)[1]
