"""The calls into CuPy. Whatever touches device memory is queued on the current stream."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from mpicoll._model.pattern import Box, Shape
from mpicoll._mpi import MPI

try:
    import cupy
    import cupyx
except ImportError as error:
    raise ImportError(
        f"collectives on device arrays need CuPy, which cannot be imported ({error}); "
        "install mpicoll[cuda12] or mpicoll[cuda13]"
    ) from error

DeviceArray: TypeAlias = Any
Buffers = tuple[Any, ...]


def is_array(value: Any) -> bool:
    return isinstance(value, cupy.ndarray)


def as_array(value: Any) -> DeviceArray:
    """Both protocols order the current stream after the one that the producer names."""
    if is_array(value):
        return value
    if hasattr(value, "__cuda_array_interface__"):
        return cupy.asarray(value)
    return cupy.from_dlpack(value)


def empty(shape: Shape, dtype: np.dtype[Any]) -> DeviceArray:
    return cupy.empty(shape, dtype)


def pinned(shape: Shape, dtype: np.dtype[Any]) -> np.ndarray:
    """From CuPy's pool, to which it returns at once when dropped, even under a pending copy."""
    array: np.ndarray = np.empty(shape, dtype) if 0 in shape else cupyx.empty_pinned(shape, dtype)
    return array


def window(array: DeviceArray, box: Box) -> DeviceArray:
    return array[(*box.slices, ...)]


def copy(target: DeviceArray, source: DeviceArray) -> None:
    """The source may be broadcast."""
    cupy.copyto(target, source)


def expanded(array: DeviceArray, shape: Shape) -> DeviceArray:
    """`array` in C order and broadcast to `shape`, copied only if it is not so already."""
    if array.shape == shape and array.flags.c_contiguous:
        return array
    result = empty(shape, array.dtype)
    copy(result, array)
    return result


def download(array: DeviceArray) -> np.ndarray:
    """A pinned array in C order, which has the values once the stream gets there."""
    host = pinned(array.shape, array.dtype)
    if host.size:
        array.get(out=host, blocking=False)
    return host


def upload(target: DeviceArray, host: np.ndarray) -> None:
    """Both are in C order. Keep `host` until the stream gets there."""
    if host.size:
        target.set(host)


def uploaded(host: np.ndarray) -> DeviceArray:
    target = empty(host.shape, host.dtype)
    upload(target, host)
    return target


def mpi_buffer(contiguous: DeviceArray) -> np.ndarray:
    """The bare addresses, which only MPI may read. It does not keep the array alive."""
    addresses: Any = MPI.buffer.fromaddress(contiguous.data.ptr, contiguous.nbytes)
    return np.frombuffer(addresses, np.uint8)


def stream_pointer() -> int:
    return int(cupy.cuda.get_current_stream().ptr)


def synchronize() -> None:
    cupy.cuda.get_current_stream().synchronize()


def record_event() -> Any:
    """Its `done` tells, without blocking, whether the current stream has come this far."""
    return cupy.cuda.get_current_stream().record(cupy.cuda.Event(disable_timing=True))


@contextlib.contextmanager
def selected(device: Any) -> Iterator[None]:
    """Make it current. A CUDA-aware MPI needs its context, which a new thread does not have."""
    with cupy.cuda.Device(device.id) as current:
        current.use()  # entering may skip this for device 0, where every thread starts
        yield


@contextlib.contextmanager
def drained(device: Any) -> Iterator[None]:
    """Work on the caller's stream of a device, and block until that stream has done it.

    The pool hands out blocks on which this stream may still have work queued. So memory
    allocated up to here may be touched by MPI, or by another stream, only afterwards.
    """
    with selected(device):
        try:
            yield
        finally:
            synchronize()


@contextlib.contextmanager
def on_own_stream(device: Any) -> Iterator[None]:
    """Work on a stream of ours, which does not queue behind anything of the caller's."""
    with selected(device), _own_stream(device.id):
        yield


@functools.cache
def _own_stream(device_id: int) -> Any:
    return cupy.cuda.Stream(non_blocking=True)  # it belongs to the current device
