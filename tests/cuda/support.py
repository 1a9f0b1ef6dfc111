import functools
import importlib
import os
import sys

import numpy as np
import pytest

import mpicoll
from tests.cuda import double
from tests.support.arrays import FLOATS, HALVES, assert_same, values

ON_GPU = os.environ.get("MPICOLL_TEST_GPU") == "1"
needs_double = pytest.mark.skipif(ON_GPU, reason="it looks inside the double")

_SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}"""


def install_double():
    """Import mpicoll's CUDA modules on the double, which the rest of the process does not see."""
    real = {name: sys.modules.get(name) for name in double.MODULES}
    sys.modules.update(double.MODULES)
    try:
        for name in ("_library", "_aware", "_premul"):
            importlib.import_module(f"mpicoll.cuda.{name}")
    finally:
        for name, module in real.items():
            del sys.modules[name]
            if module:
                sys.modules[name] = module
    return double.MODULES["cupy"]


@functools.cache
def _spin_kernel(cupy):
    return cupy.RawKernel(_SPIN, "spin")


def delay(cupy, seconds=0.1):
    """Hold up the current stream for about this long. The double's streams are late as it is."""
    if ON_GPU:
        _spin_kernel(cupy)((1,), (1,), (np.int64(seconds * 1.5e9),))
    else:
        cupy.cuda.get_current_stream()._add(lambda: None)


def last_transport(group=mpicoll.WORLD):
    return group._channel.history[-1].plan.transport


def assert_equal(result, expected):
    assert_same(result.numpy(), np.asarray(expected))


def samples(rng, dtype, shape):
    """Values on which the order of the operands has no bearing, with NaNs and an infinity."""
    drawn = values(rng, shape, dtype)
    if dtype in FLOATS:
        drawn.flat[[0, -1, -2]] = np.nan, np.nan, np.inf
    return drawn


def widened(array):
    return array.astype(np.float32) if array.dtype in HALVES else array
