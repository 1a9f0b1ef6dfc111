import contextlib
import functools
import types

import cupy
import numpy as np
import pytest

import mpicoll
from gpu import stand_in
from tests.support import arrays
from tests.support.arrays import FLOATS, HALVES, NUMBERS, assert_same, values

needs_stand_in = pytest.mark.skipif(not stand_in.IS_ACTIVE, reason="it looks inside the stand-in")
RECORD = np.dtype([("id", "i4"), ("at", "f8"), ("alive", "?")])
#: CuPy has no arrays of strings, times or another byte order.
MOVABLE = [*NUMBERS, RECORD]

_SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}"""


@functools.cache
def _spin_kernel():
    return cupy.RawKernel(_SPIN, "spin")


def delay(cupy, seconds, stream=None):
    """Hold up a stream, by default the current one, for about this long."""
    stream = stream or cupy.cuda.get_current_stream()
    if stand_in.IS_ACTIVE:
        stand_in.delay(stream.ptr, seconds)
    else:
        _spin_kernel()((1,), (1,), (np.int64(seconds * 1.5e9),), stream=stream)


def kept_busy(stream):
    """A scope in which a stream runs nothing. On the stand-in that holds on the slowest machine."""
    if stand_in.IS_ACTIVE:
        return stand_in.holding(stream.ptr)
    delay(cupy, 1, stream)
    return contextlib.nullcontext()


@contextlib.contextmanager
def counting():
    """Gives the stand-in's counters for the scope, once that has ended."""
    cupy.cuda.Device().synchronize()
    counters, done = stand_in.counters(), types.SimpleNamespace()
    before = {name: getattr(counters, name) for name, _ in counters._fields_}
    yield done
    vars(done).update({name: getattr(counters, name) - value for name, value in before.items()})


def on_device(rng, host):
    """An equal array in a random layout. Like `on_host`, it has CuPy compile no kernel."""
    layouts = [way for name, way in arrays.LAYOUTS.items() if name != "unaligned"]
    own = arrays.pick(rng, layouts)(host)
    whole = own if own.base is None else own.base
    memory = cupy.asarray(np.frombuffer(whole.tobytes("A"), np.uint8)).data
    offset = own.ctypes.data - whole.ctypes.data if own.size else 0
    return cupy.ndarray(own.shape, own.dtype, memory + offset, own.strides)


def assign(array, host):
    """CuPy's `set` returns while CUDA may still have to read `host`."""
    array.set(host)
    cupy.cuda.get_current_stream().synchronize()


def on_host(array):
    if not array.size:
        return np.empty(array.shape, array.dtype)
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    before, nbytes = -sum(min(x, 0) for x in reaches), sum(map(abs, reaches)) + array.itemsize
    with array.device:
        raw = cupy.ndarray(nbytes, np.uint8, array.data - before).get()
    return np.ndarray(array.shape, array.dtype, raw, before, array.strides)


def last_transport(group=mpicoll.WORLD):
    return group._channel.history[-1].plan.transport


def assert_equal(result, expected):
    array = mpicoll.wait_tensor(result)
    assert type(array) is cupy.ndarray
    assert_same(on_host(array), np.asarray(expected))


def samples(rng, dtype, shape):
    """Values on which the order of the operands has no bearing, with NaNs and an infinity."""
    drawn = values(rng, shape, dtype)
    if dtype in FLOATS:
        drawn.flat[[0, -1, -2]] = np.nan, np.nan, np.inf
    return drawn


def widened(array):
    return array.astype(np.float32) if array.dtype in HALVES else array
