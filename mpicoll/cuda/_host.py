"""Copies that belong to no operation, for the calls that do their work on host arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpicoll import _tuning
from mpicoll._arrays.lazy import Afterwards, AsyncCollectiveTensor, lazy_result
from mpicoll._model.pattern import Shape, Spec, c_strides
from mpicoll._native.layout import NOWHERE
from mpicoll._transports.placement import Grid
from mpicoll.cuda import _pinned, _work
from mpicoll.cuda._device import DeviceArray, Gpu, callers_stream, cupy, gpus, runtime
from mpicoll.cuda._tensor import AsyncCudaTensor
from mpicoll.cuda._work import Task, Work


def grid_of(array: DeviceArray, rows: int = 0) -> Grid:
    return Grid(NOWHERE, array.data.ptr, array.strides, rows)


def _host_grid(array: np.ndarray) -> Grid:
    """Of one in C order."""
    return Grid(NOWHERE, array.ctypes.data, c_strides(array.shape, array.itemsize))


def run_and_wait(works: Sequence[Work], stream: int) -> None:
    try:
        _work.run(works, stream)
    finally:
        runtime.streamSynchronize(stream)


def copy_of(gpu: Gpu, array: DeviceArray, stream: int) -> DeviceArray:
    """A new array, which has the values once `stream`, the current one, gets there."""
    copy = cupy.ndarray(array.shape, array.dtype)
    task = Task(array.shape, array.itemsize, (grid_of(copy), grid_of(array)))
    _work.run(_work.copies(gpu, [task]), stream)
    return copy


def downloading(
    gpu: Gpu, source: Grid, shape: Shape, dtype: np.dtype[Any], kept: list[Any]
) -> tuple[np.ndarray, list[Work]]:
    """A host array, and the work that fills it. `kept` gets what must outlast that work."""
    if Spec(shape, dtype).nbytes <= _tuning.PINNED_WHOLE_BYTES:
        host = _pinned.empty(gpu, shape, dtype)
        return host, _work.copies(gpu, [Task(shape, dtype.itemsize, (_host_grid(host), source))])
    # No kernel can write pageable memory, so the elements are first put in order on the device.
    host, packed = np.empty(shape, dtype), cupy.ndarray(shape, dtype)
    kept.append(packed)
    works = _work.copies(gpu, [Task(shape, dtype.itemsize, (grid_of(packed), source))])
    return host, works + _plain_copy(gpu, _host_grid(host), grid_of(packed), host.nbytes)


def uploading(gpu: Gpu, array: DeviceArray, host: np.ndarray) -> list[Work]:
    """Both are in C order, and `host` may be pageable."""
    return _plain_copy(gpu, grid_of(array), _host_grid(host), host.nbytes)


def _plain_copy(gpu: Gpu, target: Grid, source: Grid, nbytes: int) -> list[Work]:
    return _work.copies(gpu, [Task((), nbytes, (target, source))])


def to_host(call: str, array: DeviceArray) -> np.ndarray:
    with (gpu := gpus[array.data.device_id]):
        stream, kept = callers_stream(call).ptr, list[Any]()
        host, works = downloading(gpu, grid_of(array), array.shape, array.dtype, kept)
        run_and_wait(works, stream)
    return host


class _Upload(Afterwards):
    __slots__ = ()

    def order(self, stream: Any, timeout: float | None) -> None:
        self.wait(timeout)


def delivered(
    gpu: Gpu,
    result: AsyncCollectiveTensor,
    output: DeviceArray,
    works_for: Callable[[np.ndarray], list[Work]],
) -> AsyncCollectiveTensor:
    """A lazy `output`, into which its wait uploads a host result. No stream may have work on it."""

    def upload(values: np.ndarray) -> None:
        with gpu:
            run_and_wait(works_for(values), gpu.stream)

    return lazy_result(output, _Upload(result, upload), AsyncCudaTensor)


def from_host(result: AsyncCollectiveTensor, like: DeviceArray) -> AsyncCollectiveTensor:
    with (gpu := gpus[like.data.device_id]):
        stream, output = callers_stream("mpicoll"), cupy.ndarray(result.shape, result.dtype)
        stream.synchronize()  # it may still have work on the block that the pool gave
    return delivered(gpu, result, output, functools.partial(uploading, gpu, output))
