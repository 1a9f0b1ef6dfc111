"""An array in host memory is an ordinary input, even if its class can live on a GPU."""

import numpy as np
import pytest

import mpicoll
from mpicoll._arrays.adapters import library_of

pytestmark = pytest.mark.mpi


class OnEitherDevice:
    """What one of JAX's arrays shows on the CPU."""

    def __array__(self, dtype=None, copy=None):
        return np.arange(4, dtype=np.float32)

    def __dlpack_device__(self):
        return 1, 0

    @property
    def __cuda_array_interface__(self):
        raise AttributeError("only for arrays on a GPU")


class OnSeveralProcessors(OnEitherDevice):
    def __dlpack_device__(self):
        raise BufferError("only for arrays on one device")


@pytest.mark.parametrize("kind", [OnEitherDevice, OnSeveralProcessors])
def test_it_is_read_like_any_array(kind, size):
    assert library_of(kind()) is None
    total = mpicoll.all_reduce(kind(), "sum", mpicoll.WORLD).wait()
    assert (total.dtype, total.tolist()) == (np.float32, [size * x for x in range(4)])
