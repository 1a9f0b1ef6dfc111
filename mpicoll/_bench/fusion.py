"""Many small arrays: the coalesced calls and batch(), against one mpi4py call for each."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mpicoll import (
    WORLD,
    all_gather_single_coalesced,
    all_reduce,
    all_reduce_coalesced,
    batch,
    reduce_scatter_single_coalesced,
    wait_tensors,
)
from mpicoll._bench.case import (
    BLOCKING,
    HAND_WRITTEN,
    SUBJECT,
    Case,
    Contender,
    Settings,
    Trial,
    equal_to,
)
from mpicoll._bench.ramp import Ramp
from mpicoll._bench.units import size_text
from mpicoll._mpi import MPI

_ARRAYS = 200
_SIZES = (_ARRAYS * 64,)


def _inputs(settings: Settings, nbytes: int, pieces: int = 1) -> tuple[Ramp, list[np.ndarray]]:
    length = pieces * math.ceil(nbytes / (_ARRAYS * pieces * settings.dtype.itemsize))
    ramp = Ramp((_ARRAYS, length), settings.dtype)
    return ramp, list(ramp.array)


def _trial(
    ramp: Ramp,
    expected: Callable[[int], np.ndarray],
    ours: Callable[[], Any],
    start: Callable[[np.ndarray, np.ndarray], MPI.Request],
    block: Callable[[np.ndarray, np.ndarray], None],
    *more: Contender,
) -> Trial:
    arrays, dtype, wait_all = list(ramp.array), ramp.array.dtype, MPI.Request.Waitall
    n = expected(0).shape[1]
    reused = [np.empty(n, dtype) for _ in arrays]
    pairs = list(zip(arrays, reused, strict=True))

    def hand_written() -> list[np.ndarray]:
        outputs = []
        for x in arrays:
            out = np.empty(n, dtype)
            start(x, out).Wait()
            outputs.append(out)
        return outputs

    def all_at_once() -> list[np.ndarray]:
        outputs = [np.empty(n, dtype) for _ in arrays]
        wait_all(list(map(start, arrays, outputs)))
        return outputs

    def blocking() -> list[np.ndarray]:
        for x, out in pairs:
            block(x, out)
        return reused

    contenders = [
        Contender(SUBJECT, ours),
        Contender(HAND_WRITTEN, hand_written),
        Contender("Waitall", all_at_once),
        Contender(BLOCKING, blocking),
        *more,
    ]
    label = f"{_ARRAYS} x {size_text(arrays[0].nbytes)}"
    return Trial(contenders, ramp.rewrite, equal_to(expected), label=label)


def _summed(ramp: Ramp, ours: Callable[[], Any]) -> Trial:
    comm, arrays = MPI.COMM_WORLD, list(ramp.array)
    shape, dtype = ramp.array.shape, ramp.array.dtype

    def packed() -> list[np.ndarray]:
        joined, out = np.concatenate(arrays), np.empty(shape, dtype)
        comm.Iallreduce(joined, out).Wait()
        return list(out)

    by_hand = Contender("packed", packed)
    return _trial(ramp, ramp.total, ours, comm.Iallreduce, comm.Allreduce, by_hand)


def _all_reduce(settings: Settings, nbytes: int) -> Trial:
    (ramp, arrays), config = _inputs(settings, nbytes), settings.config
    return _summed(
        ramp, lambda: wait_tensors(all_reduce_coalesced(arrays, "sum", WORLD, config=config))
    )


def _batch(settings: Settings, nbytes: int) -> Trial:
    (ramp, arrays), config = _inputs(settings, nbytes), settings.config

    def ours() -> list[Any]:
        with batch():
            results = [all_reduce(x, "sum", WORLD, config=config) for x in arrays]
        return wait_tensors(results)

    return _summed(ramp, ours)


def _all_gather(settings: Settings, nbytes: int) -> Trial:
    (ramp, arrays), comm, config = _inputs(settings, nbytes), MPI.COMM_WORLD, settings.config

    def ours() -> list[Any]:
        return wait_tensors(all_gather_single_coalesced(arrays, WORLD, config=config))

    def expected(version: int) -> np.ndarray:
        return np.hstack([ramp.on_rank(rank, version) for rank in range(comm.size)])

    return _trial(ramp, expected, ours, comm.Iallgather, comm.Allgather)


def _reduce_scatter(settings: Settings, nbytes: int) -> Trial:
    comm, config, dims = MPI.COMM_WORLD, settings.config, [0] * _ARRAYS
    ramp, arrays = _inputs(settings, nbytes, pieces=comm.size)

    def ours() -> list[Any]:
        results = reduce_scatter_single_coalesced(arrays, "sum", dims, WORLD, config=config)
        return wait_tensors(results)

    def expected(version: int) -> np.ndarray:
        return np.hsplit(ramp.total(version), comm.size)[comm.rank]

    return _trial(ramp, expected, ours, comm.Ireduce_scatter_block, comm.Reduce_scatter_block)


_SUMMARY = "against one mpi4py call for each array"
ALL_REDUCE = Case("all_reduce_coalesced", _SUMMARY, _all_reduce, _SIZES)
BATCH = Case("batch", f"all_reduce calls inside batch(), {_SUMMARY}", _batch, _SIZES)
ALL_GATHER = Case("all_gather_single_coalesced", _SUMMARY, _all_gather, _SIZES)
REDUCE_SCATTER = Case("reduce_scatter_single_coalesced", _SUMMARY, _reduce_scatter, _SIZES)
