"""`exchange` of device arrays. Only the rows that leave go to the host, on every route."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays import adapters
from mpicoll._arrays.lazy import lazy_result
from mpicoll._calls import planning
from mpicoll._collectives import exchange as on_host
from mpicoll._collectives.exchange.arguments import bad_destination, listed, neighbourhood
from mpicoll._config import Config
from mpicoll._engine import background
from mpicoll._groups.process_group import ProcessGroup
from mpicoll.cuda import _kernels, _pinned
from mpicoll.cuda._device import (
    DeviceArray,
    Gpu,
    callers_stream,
    cupy,
    gpus,
    uploaded,
)
from mpicoll.cuda._host import delivered, downloading, grid_of, run_and_wait, to_host, uploading
from mpicoll.cuda._tensor import AsyncCudaTensor
from mpicoll.cuda._work import Task, Work, copies

_CALL = "exchange"
_INT64 = np.dtype(np.int64)
_THREADS = 64


def exchange(
    arrays: Sequence[DeviceArray],
    dest: Any,
    group: ProcessGroup,
    tag: str,
    neighbours: Any,
    config: Config | None,
) -> tuple[list[Any], Any]:
    planning.check_options(_CALL, tag, config)
    device, dest = arrays[0].data.device_id, adapters.as_array(_CALL, dest, "dest")[0]
    if any(rows.data.device_id != device for rows in arrays):
        raise ValueError(f"{_CALL}: the inputs lie on several GPUs; make one call for each GPU")
    if not (is_here := isinstance(dest, cupy.ndarray) and dest.data.device_id == device):
        dest = adapters.on_host(_CALL, dest, "dest")
    on_host.check_dest(list(arrays), dest)
    with (gpu := gpus[device]):
        background.use_cuda_context(gpu.context)
        stream, rank = callers_stream(_CALL), group.rank()
        own_dest = dest if is_here else uploaded(dest.astype(_INT64), stream.ptr)
        leavers, stayers, ranks = _sort(gpu, own_dest, rank, stream)
        leaving, works, kept = [], [], list[Any]()
        for rows in arrays:
            source, shape = grid_of(rows, leavers.data.ptr), (len(ranks), *rows.shape[1:])
            host, own_works = downloading(gpu, source, shape, rows.dtype, kept)
            leaving.append(host)
            works += own_works
        run_and_wait(works, stream.ptr)
        _check_ranks(ranks, leavers, group, neighbours)

        arrived, found = on_host.exchange(
            leaving, ranks, group, tag, neighbours=neighbours, config=config
        )
        counts = found.wait()
        counts[rank] = len(stayers)
        start, total = int(counts[:rank].sum()), int(counts.sum())
        end = start + len(stayers)
        outputs = [cupy.ndarray((total, *x.shape[1:]), x.dtype) for x in arrays]
        own_counts = cupy.ndarray(counts.shape, counts.dtype)
        works = uploading(gpu, own_counts, counts)
        for output, rows in zip(outputs, arrays, strict=True):
            sides = grid_of(output[start:end]), grid_of(rows, stayers.data.ptr)
            works += copies(gpu, [Task(output[start:end].shape, output.itemsize, sides)])
        run_and_wait(works, stream.ptr)
    results = [
        delivered(gpu, rows, output, functools.partial(_around_stayers, gpu, output, start, end))
        for rows, output in zip(arrived, outputs, strict=True)
    ]
    return results, lazy_result(own_counts, None, AsyncCudaTensor)


def _around_stayers(
    gpu: Gpu, output: DeviceArray, start: int, end: int, arrived: np.ndarray
) -> list[Work]:
    """Upload the rows of lower ranks to before `start`, and those of higher ones to from `end`."""
    return uploading(gpu, output, arrived[:start]) + uploading(gpu, output[end:], arrived[start:])


def _sort(
    gpu: Gpu, dest: DeviceArray, rank: int, stream: Any
) -> tuple[DeviceArray, DeviceArray, np.ndarray]:
    """The rows that leave, those that stay, and the ranks of the former, once `stream` is done."""
    rows, chunks = len(dest), -(-len(dest) // _kernels.CHUNK)
    counts = _pinned.empty(gpu, (chunks,), _INT64)

    def launch(*lists: int) -> None:
        if rows:
            numbers = dest.data.ptr, dest.strides[0], rows, rank, counts.ctypes.data, *lists
            kernel = _kernels.loaded(_kernels.sorting(dest.dtype), gpu)
            kernel((-(-chunks // _THREADS),), (_THREADS,), numbers, stream=stream)
            stream.synchronize()

    launch(0, 0, 0)
    total = int(counts.sum())
    counts[:] = counts.cumsum() - counts
    leavers, stayers = cupy.ndarray(total + 1, _INT64), cupy.ndarray(rows - total, _INT64)
    ranks = _pinned.empty(gpu, (total,), _INT64)
    launch(leavers.data.ptr, ranks.ctypes.data, stayers.data.ptr)
    return leavers, stayers, ranks


def _check_ranks(
    ranks: np.ndarray, leavers: DeviceArray, group: ProcessGroup, neighbours: Any
) -> None:
    """The host would find the same, but name a row by its place among those that leave."""
    near = None if neighbours is None else neighbourhood(group, listed(neighbours))
    is_sound = np.isin(ranks, near.as_array) if near else (ranks >= 0) & (ranks < group.size())
    if not is_sound.all():
        at = int(is_sound.argmin())
        row: Any = int(to_host(_CALL, leavers[at]))
        dest: Any = {row: ranks[at]}
        raise bad_destination(dest, row, group.rank(), group.size(), near.text if near else "")
