"""For the calls that do their work on host arrays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mpicoll._arrays.lazy import AsyncCollectiveTensor, lazy_result
from mpicoll._model.pattern import c_strides
from mpicoll._transports.placement import Grid
from mpicoll.cuda import _pinned, _work
from mpicoll.cuda._device import DeviceArray, Gpu, callers_stream, cupy, gpus, runtime
from mpicoll.cuda._tensor import AsyncCudaTensor
from mpicoll.cuda._transfer import Transfer
from mpicoll.cuda._work import Task


def grid_of(array: DeviceArray, rows: int = 0) -> Grid:
    """With the bases (0,), at its own address."""
    return Grid(0, array.data.ptr, array.strides, rows)


def host_grid(array: np.ndarray) -> Grid:
    """Of one in C order."""
    return Grid(0, array.ctypes.data, c_strides(array.shape, array.itemsize))


def to_host(call: str, array: DeviceArray) -> np.ndarray:
    with (gpu := gpus[array.data.device_id]):
        stream, host = callers_stream(call).ptr, _pinned.empty(array.shape, array.dtype)
        copy_now(gpu, [Task(host.shape, host.itemsize, (host_grid(host), grid_of(array)))], stream)
    return host


def copy_now(gpu: Gpu, tasks: Sequence[Task], stream: int) -> None:
    try:
        _work.run(_work.copies(gpu, tasks), (0,), stream)
    finally:
        runtime.streamSynchronize(stream)


def from_host(result: AsyncCollectiveTensor, like: DeviceArray) -> AsyncCollectiveTensor:
    with (gpu := gpus[like.data.device_id]):
        stream, output = callers_stream("mpicoll"), cupy.ndarray(result.shape, result.dtype)
        stream.synchronize()
        return delivered(gpu, result, output, [(output, result._array)])


def delivered(
    gpu: Gpu,
    result: AsyncCollectiveTensor,
    output: DeviceArray,
    pieces: Sequence[tuple[DeviceArray, np.ndarray]],
) -> AsyncCollectiveTensor:
    """A lazy `output`. Each piece is a part of it and one of `result`, both in C order."""
    tasks = [Task((), host.nbytes, (grid_of(own), host_grid(host))) for own, host in pieces]
    # One at a time, which leaves each to CUDA's copy: no kernel can read pageable memory.
    works = [work for task in tasks for work in _work.copies(gpu, [task])]
    transfer = Transfer(gpu, [(works, [0], None, None)], (output, result))
    transfer.sources = [result._pending] if result._pending else []
    return lazy_result(output, transfer, AsyncCudaTensor)
