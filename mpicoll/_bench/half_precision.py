"""Cases that sum float16 and bfloat16."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from mpicoll import WORLD, all_reduce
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
from mpicoll._bench.collectives import all_reduce_bus_bytes
from mpicoll._bench.ramp import Ramp
from mpicoll._mpi import MPI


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
