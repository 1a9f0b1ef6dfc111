"""A GPU, and its memory. No stream is ever made current: each call into CUDA names its own."""

from __future__ import annotations

import collections
import ctypes
import threading
from typing import Any, TypeAlias

import numpy as np

from mpicoll._engine import cuda_context
from mpicoll._native.device_layout import Driver
from mpicoll._native.layout import CUDA_ERRORS, DONE, Words
from mpicoll._native.memory.free_list import FreeList

try:
    import cupy
except ImportError as error:
    raise ImportError(
        f"collectives on device arrays need CuPy, which cannot be imported ({error}); "
        "install mpicoll[cuda12] or mpicoll[cuda13]"
    ) from error

__all__ = ["cupy", "driver", "runtime"]

DeviceArray: TypeAlias = Any
driver, runtime = cupy.cuda.driver, cupy.cuda.runtime
#: The kind of a copy whose direction follows from its addresses.
ANY_DIRECTION = runtime.memcpyDefault
FIRST_ADDRESS = 8  # NumPy would take 0 for no memory
ADDRESSES: Any = (ctypes.c_char * (1 << 60)).from_address(FIRST_ADDRESS)


class Gpu:
    """`with gpu:` makes it current, and then gives the thread back just what it had."""

    def __init__(self, device: int) -> None:
        self.context = cuda_context.primary(device)
        self._earlier: dict[int, list[int]] = collections.defaultdict(list)
        with self:
            # It does not queue behind the caller's work, and its kernels go before theirs.
            self._stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
        #: The stream of whatever follows the capture.
        self.stream: int = self._stream.ptr
        functions = map(cuda_context.function_address, Driver._fields[2:])
        self._driver = Words([self.context, self.stream, *functions])
        #: What the engine's steps know it by.
        self.driver = self._driver.address
        #: The blocks of `_pinned` that no operation has.
        self.idle_pinned: FreeList[Any] = FreeList()
        #: Leases of the smallest blocks, which serve again once nothing else refers to them.
        self.kept_pinned: collections.deque[Any] = collections.deque()

    def __enter__(self) -> None:
        # Unlike CuPy's Device, this makes no context on GPU 0 for a thread that had none.
        self._earlier[threading.get_ident()].append(driver.ctxGetCurrent())
        driver.ctxSetCurrent(self.context)

    def __exit__(self, *_: Any) -> None:
        driver.ctxSetCurrent(self._earlier[threading.get_ident()].pop())


class _Gpus(dict[int, Gpu]):
    def __missing__(self, device: int) -> Gpu:
        return self.setdefault(device, Gpu(device))


gpus = _Gpus()


def as_array(value: Any) -> DeviceArray:
    """Without a copy. Both protocols order the current stream after the producer's."""
    if isinstance(value, cupy.ndarray):
        return value
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is None:
        with gpus[value.__dlpack_device__()[1]]:
            return cupy.from_dlpack(value)
    if not (address := interface["data"][0]):
        return cupy.asarray(value)
    with gpus[runtime.pointerGetAttributes(address).device]:  # or CuPy would copy it to this one
        return cupy.asarray(value)


def callers_stream(call: str) -> Any:
    stream = cupy.cuda.get_current_stream()
    if runtime.streamIsCapturing(stream.ptr):
        raise RuntimeError(
            f"{call}: the current stream is capturing a CUDA graph, which cannot hold a "
            "collective; call it between two graphs"
        )
    return stream


def check(status: int) -> None:
    """Raise the error of a step that was taken outside a started operation."""
    if status != DONE:
        raise driver.CUDADriverError(status - CUDA_ERRORS)


def uploaded(host: np.ndarray, stream: int) -> DeviceArray:
    """A new array with the same values. It blocks until `stream`, the current one, has them."""
    own = np.asarray(host, order="C")
    array = cupy.ndarray(own.shape, own.dtype)
    if own.nbytes:
        try:
            runtime.memcpyAsync(array.data.ptr, own.ctypes.data, own.nbytes, ANY_DIRECTION, stream)
        finally:
            runtime.streamSynchronize(stream)  # CUDA may read even pageable memory this late
    return array


def outline(array: DeviceArray) -> np.ndarray:
    """Its layout and address, for the native look-up. Even printing it would crash."""
    offset = (array.data.ptr or FIRST_ADDRESS) - FIRST_ADDRESS
    return np.ndarray(array.shape, array.dtype, ADDRESSES, offset, array.strides)
