"""Running the Numba kernels on CuPy's arrays and streams."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba import cuda

from mpicoll.cuda import _device
from mpicoll.cuda._device import DeviceArray
from mpicoll.cuda._kernels import Kernel

_THREADS = 256
# Numba warns about a grid of fewer blocks. More than the most would only queue up.
_FEWEST_BLOCKS, _MOST_BLOCKS = 128, 4096


class Launcher:
    """Making one compiles the kernel, so that a broken toolkit fails before anything is sent."""

    def __init__(self, kernel: Kernel) -> None:
        self._dtypes = [np.dtype(name) for name in kernel.arrays]
        self._compiled = cuda.jit(kernel.signature)(kernel.function)

    def items_in(self, nbytes: int) -> int:
        """In the kernel's second array. A kernel may see a complex number as two items."""
        return nbytes // self._dtypes[1].itemsize

    def __call__(self, arrays: tuple[DeviceArray, ...], *integers: int) -> None:
        """Queue it on CuPy's current stream. The arrays are in C order, the target first."""
        if items := arrays[0].nbytes // self._dtypes[0].itemsize:
            blocks = min(max(-(-items // _THREADS), _FEWEST_BLOCKS), _MOST_BLOCKS)
            flat = [_flat(*pair) for pair in zip(arrays, self._dtypes, strict=True)]
            stream = cuda.external_stream(_device.stream_pointer())
            self._compiled[blocks, _THREADS, stream](*flat, *integers)


@functools.cache
def launcher(kernel: Kernel, device_id: int) -> Launcher:
    """The device must be the current one, for which Numba compiles."""
    return Launcher(kernel)


def _flat(array: DeviceArray, dtype: np.dtype[Any]) -> Any:
    """CuPy's own description would name a stream, which Numba would synchronise."""
    description = {
        "version": 3,
        "shape": (array.nbytes // dtype.itemsize,),
        "typestr": dtype.str,
        "data": (array.data.ptr, False),
    }
    return cuda.from_cuda_array_interface(description, owner=array, sync=False)
