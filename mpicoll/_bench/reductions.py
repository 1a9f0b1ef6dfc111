"""Cases that reduce: sums, pre-multiplied sums, and half precision."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mpicoll import WORLD, ReduceOp, all_reduce, reduce_scatter_single
from mpicoll._bench.case import (
    BLOCKING,
    HAND_WRITTEN,
    SUBJECT,
    SWEEP,
    Case,
    Contender,
    Settings,
    Trial,
    equal_to,
)
from mpicoll._bench.ramp import Ramp
from mpicoll._mpi import MPI

_FACTOR = 2  # whole, so that it suits every dtype and rounds nothing


def all_reduce_bus_bytes(nbytes: int) -> float:
    ranks = MPI.COMM_WORLD.size
    return 2 * nbytes * (ranks - 1) / ranks


def _all_reduce(settings: Settings, nbytes: int) -> Trial:
    ramp, comm, config = Ramp.of_bytes(nbytes, settings.dtype), MPI.COMM_WORLD, settings.config
    x, n, dtype = ramp.array, ramp.array.size, settings.dtype
    reused, ones, added = np.empty_like(x), np.ones_like(x), np.empty_like(x)

    def hand_written() -> np.ndarray:
        out = np.empty(n, dtype)
        comm.Iallreduce(x, out).Wait()
        return out

    def blocking() -> np.ndarray:
        comm.Allreduce(x, reused)
        return reused

    contenders = [
        Contender(SUBJECT, lambda: all_reduce(x, "sum", WORLD, config=config).wait()),
        Contender(HAND_WRITTEN, hand_written),
        Contender(BLOCKING, blocking),
        Contender("np.add", lambda: np.add(x, ones, added), is_right=equal_to(lambda _: x + 1)),
    ]
    return Trial(contenders, ramp.rewrite, equal_to(ramp.total), all_reduce_bus_bytes(x.nbytes))


def _reduce_scatter(settings: Settings, nbytes: int) -> Trial:
    comm, config, dtype = MPI.COMM_WORLD, settings.config, settings.dtype
    ramp = Ramp.of_bytes(nbytes, dtype, pieces=comm.size)
    x, n = ramp.array, ramp.array.size // comm.size
    reused = np.empty(n, dtype)

    def hand_written() -> np.ndarray:
        out = np.empty(n, dtype)
        comm.Ireduce_scatter_block(x, out).Wait()
        return out

    def blocking() -> np.ndarray:
        comm.Reduce_scatter_block(x, reused)
        return reused

    contenders = [
        Contender(SUBJECT, lambda: reduce_scatter_single(x, "sum", 0, WORLD, config=config).wait()),
        Contender(HAND_WRITTEN, hand_written),
        Contender(BLOCKING, blocking),
    ]
    is_right = equal_to(lambda version: ramp.total(version).reshape(-1, n)[comm.rank])
    return Trial(contenders, ramp.rewrite, is_right, x.nbytes - reused.nbytes)


def _premul_sum(settings: Settings, nbytes: int) -> Trial:
    ramp, comm, config = Ramp.of_bytes(nbytes, settings.dtype), MPI.COMM_WORLD, settings.config
    x, n, dtype = ramp.array, ramp.array.size, settings.dtype
    op, factor = ReduceOp.PREMUL_SUM(_FACTOR), np.array(_FACTOR, dtype)
    scratch, reused = np.empty_like(x), np.empty_like(x)

    def hand_written() -> np.ndarray:
        scaled, out = x * factor, np.empty(n, dtype)
        comm.Iallreduce(scaled, out).Wait()
        return out

    def blocking() -> np.ndarray:
        comm.Allreduce(np.multiply(x, factor, scratch), reused)
        return reused

    contenders = [
        Contender(SUBJECT, lambda: all_reduce(x, op, WORLD, config=config).wait()),
        Contender(HAND_WRITTEN, hand_written),
        Contender(BLOCKING, blocking),
    ]
    is_right = equal_to(lambda version: ramp.total(version) * factor)
    return Trial(contenders, ramp.rewrite, is_right, all_reduce_bus_bytes(x.nbytes))


def _half_precision(name: str, settings: Settings, nbytes: int) -> Trial:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    ramp, comm, config = Ramp.of_bytes(nbytes, dtype), MPI.COMM_WORLD, settings.config
    x, n, wide = ramp.array, ramp.array.size, np.dtype(np.float32)
    wide_input, wide_output, reused = np.empty(n, wide), np.empty(n, wide), np.empty_like(x)

    def hand_written() -> np.ndarray:
        widened, out = x.astype(wide), np.empty(n, wide)
        comm.Iallreduce(widened, out).Wait()
        return out.astype(dtype)

    def blocking() -> np.ndarray:
        wide_input[...] = x
        comm.Allreduce(wide_input, wide_output)
        reused[...] = wide_output
        return reused

    contenders = [
        Contender(SUBJECT, lambda: all_reduce(x, "sum", WORLD, config=config).wait()),
        Contender(HAND_WRITTEN, hand_written),
        Contender(BLOCKING, blocking),
    ]
    if name == "float16" and _mpi_sums_float16():
        contenders.append(_native_float16(ramp))
    return Trial(contenders, ramp.rewrite, equal_to(ramp.total), all_reduce_bus_bytes(x.nbytes))


def _mpi_sums_float16() -> bool:
    """Trying is not safe: MPICH 4.0 has the datatype, and aborts when asked to sum it."""
    vendor, version = MPI.get_vendor()
    return vendor in ("MPICH", "Open MPI") and version >= (5,) and bool(MPI.FLOAT16_T)


def _native_float16(ramp: Ramp) -> Contender:
    comm, datatype = MPI.COMM_WORLD, MPI.FLOAT16_T
    x, n, dtype = ramp.array, ramp.array.size, ramp.array.dtype

    def call() -> np.ndarray:
        out = np.empty(n, dtype)
        comm.Iallreduce([x, datatype], [out, datatype]).Wait()
        return out

    # The library rounds after every addition.
    rtol = comm.size * float(np.finfo(dtype).eps)
    return Contender("MPI.FLOAT16_T", call, is_right=equal_to(ramp.total, rtol))


ALL_REDUCE = Case("all_reduce", "sum; np.add is the machine's limit, a local addition", _all_reduce)
REDUCE_SCATTER = Case("reduce_scatter_single", "sum; the size is the input's", _reduce_scatter)
PREMUL_SUM = Case("premul_sum", "all_reduce of a scalar times the input", _premul_sum)
# NumPy converts half precision so slowly that the largest size would double the whole run.
FLOAT16, BFLOAT16 = (
    Case(
        name,
        "all_reduce sum; the baselines convert to float32 and back",
        functools.partial(_half_precision, name),
        SWEEP[:-1],
    )
    for name in ("float16", "bfloat16")
)
