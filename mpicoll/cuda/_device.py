"""A GPU, and its memory. No stream is ever made current: each call into CUDA names its own."""

from __future__ import annotations

import collections
import ctypes
import threading
from typing import Any, TypeAlias

import numpy as np

from mpicoll._calls.collective import ForeignPlans
from mpicoll._engine import cuda_context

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
_NOT_READY = 600  # cudaErrorNotReady
_FIRST_ADDRESS = 8  # NumPy would take 0 for no memory
_ADDRESSES: Any = (ctypes.c_char * (1 << 60)).from_address(_FIRST_ADDRESS)
_BYTE = np.dtype(np.uint8)


class Gpu(ForeignPlans):
    """`with gpu:` makes it current, and then gives the thread back just what it had."""

    def __init__(self, device: int) -> None:
        self.context = cuda_context.primary(device)
        self._earlier: dict[int, list[int]] = collections.defaultdict(list)
        with self:
            # It does not queue behind the caller's work, and its kernels go before theirs.
            self._stream = cupy.cuda.Stream(non_blocking=True, priority=-1)
        #: The stream of whatever follows the communication.
        self.stream: int = self._stream.ptr
        self.idle_events: list[Any] = []
        #: The transfers whose last copy the host has not seen end, oldest first.
        self.unwatched: collections.deque[Any] = collections.deque()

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


def has_fired(event: int, polls: int) -> bool:
    while (status := runtime.eventQuery(event)) == _NOT_READY and polls > 1:
        polls -= 1
    if status and status != _NOT_READY:
        runtime.eventSynchronize(event)  # which raises it
    return not status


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
    """Its layout, for the key of a plan. Even printing it would crash, so keep it nowhere."""
    return np.ndarray(array.shape, array.dtype, _ADDRESSES, array.data.ptr, array.strides)


class Address(np.ndarray):
    """An empty array at a device address, for an operation. That keeps `owner` alive."""

    owner: Any


def address_for_mpi(address: int, kind: type[np.ndarray] = np.ndarray) -> Any:
    return kind(0, _BYTE, _ADDRESSES, address - _FIRST_ADDRESS)
