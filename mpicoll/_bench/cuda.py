"""Cases on CuPy arrays, against staging by hand, and against a CUDA-aware MPI if there is one."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

import mpicoll
from mpicoll import WORLD
from mpicoll._bench.case import (
    HAND_WRITTEN,
    MIB,
    SUBJECT,
    Case,
    Contender,
    Settings,
    Trial,
    Unavailable,
    equal_to,
)
from mpicoll._bench.collectives import all_reduce_bus_bytes
from mpicoll._bench.ramp import Ramp
from mpicoll._mpi import MPI
from mpicoll._transports import cuda_support, device_routes
from mpicoll.cuda import bind_device

#: The blocking mpi4py call on the device arrays themselves, into a reused output.
CUDA_AWARE = "CUDA-aware"
#: mpicoll's own calls, in their simplest form.
PLAIN = "plain"
_BATCHED_CALLS = 16


def hardware() -> dict[str, Any]:
    """Binds each rank to a GPU, too."""
    problem = ""
    try:
        device_routes.own_policy()
        device = bind_device()
    except (ImportError, RuntimeError, ValueError) as error:
        problem = str(error)
    if problems := list(filter(None, MPI.COMM_WORLD.allgather(problem))):
        raise Unavailable(problems[0])
    cupy = importlib.import_module("cupy")
    return {
        "gpu": cupy.cuda.runtime.getDeviceProperties(device)["name"].decode(),
        "gpus": cupy.cuda.runtime.getDeviceCount(),
        "cupy": cupy.__version__,
        "cuda_routes": device_routes.report(),
    }


def _trial(
    ramp: Ramp,
    ours: Callable[[Any], Any],
    blocking: Callable[[Any, Any], object],
    expected: Callable[[int], np.ndarray],
    bus_bytes: float,
) -> Trial:
    cupy = importlib.import_module("cupy")
    stream, x = cupy.cuda.get_current_stream(), cupy.empty(ramp.array.shape, ramp.array.dtype)
    reused, is_right = np.empty_like(expected(0)), equal_to(expected)

    def rewrite(version: int) -> None:
        ramp.rewrite(version)
        x.set(ramp.array)
        stream.synchronize()

    def hand_written() -> Any:
        blocking(cupy.asnumpy(x), reused)
        result = cupy.asarray(reused)
        stream.synchronize()
        return result

    def cuda_aware() -> Any:
        stream.synchronize()  # MPI knows nothing of streams
        blocking(x, on_device)
        return on_device

    contenders = [
        Contender(SUBJECT, functools.partial(ours, x)),
        Contender(HAND_WRITTEN, hand_written),
    ]
    if MPI.COMM_WORLD.allreduce(bool(cuda_support.library().is_cuda_aware), MPI.LAND):
        on_device = cupy.empty(reused.shape, reused.dtype)
        contenders.append(Contender(CUDA_AWARE, cuda_aware))
    return Trial(contenders, rewrite, lambda got, version: is_right(got.get(), version), bus_bytes)


def _all_reduce(settings: Settings, nbytes: int) -> Trial:
    ramp = Ramp.of_bytes(nbytes, settings.dtype)
    return _trial(
        ramp,
        lambda x: mpicoll.all_reduce(x, "sum", WORLD, config=settings.config).wait(),
        MPI.COMM_WORLD.Allreduce,
        ramp.total,
        all_reduce_bus_bytes(ramp.array.nbytes),
    )


def _reduce_scatter(settings: Settings, nbytes: int) -> Trial:
    comm = MPI.COMM_WORLD
    ramp = Ramp.of_bytes(nbytes, settings.dtype, pieces=comm.size)
    return _trial(
        ramp,
        lambda x: mpicoll.reduce_scatter_single(x, "sum", 0, WORLD, config=settings.config).wait(),
        comm.Reduce_scatter_block,
        lambda version: np.split(ramp.total(version), comm.size)[comm.rank],
        ramp.array.nbytes * (comm.size - 1) / comm.size,
    )


def _all_gather(settings: Settings, nbytes: int) -> Trial:
    comm = MPI.COMM_WORLD
    ramp = Ramp.of_bytes(-(-nbytes // comm.size), settings.dtype)  # the size is the result's
    return _trial(
        ramp,
        lambda x: mpicoll.all_gather_single(x, 0, WORLD, config=settings.config).wait(),
        comm.Allgather,
        lambda version: np.concatenate([ramp.on_rank(r, version) for r in range(comm.size)]),
        ramp.array.nbytes * (comm.size - 1),
    )


def _all_to_all(settings: Settings, nbytes: int) -> Trial:
    comm = MPI.COMM_WORLD
    ramp = Ramp.of_bytes(nbytes, settings.dtype, pieces=comm.size)
    n = ramp.array.size // comm.size
    own = slice(comm.rank * n, (comm.rank + 1) * n)
    return _trial(
        ramp,
        lambda x: mpicoll.all_to_all_single(x, None, None, WORLD, config=settings.config).wait(),
        comm.Alltoall,
        lambda version: np.concatenate([ramp.on_rank(r, version, own) for r in range(comm.size)]),
        ramp.array.nbytes * (comm.size - 1) / comm.size,
    )


def _against_plain(settings: Settings, nbytes: int, is_batched: bool) -> Trial:
    """The baseline makes the same calls one by one, on a plain array."""
    cupy = importlib.import_module("cupy")
    ramp, count = Ramp.of_bytes(nbytes, settings.dtype), _BATCHED_CALLS if is_batched else 1
    x, is_right = cupy.empty(ramp.array.shape, ramp.array.dtype), equal_to(ramp.total)
    sum_of = functools.partial(
        mpicoll.all_reduce, reduceOp="sum", group=WORLD, config=settings.config
    )
    lazy, calls = sum_of(x, out=x), range(min(count, max(MIB // nbytes, 1)))
    lazy.wait()

    def rewrite(version: int) -> None:
        ramp.rewrite(version)
        x.set(ramp.array)
        cupy.cuda.get_current_stream().synchronize()

    def batched() -> Any:
        with mpicoll.batch():
            results = [sum_of(x) for _ in calls]
        return [result.wait() for result in results]

    contenders = [
        Contender(SUBJECT, batched if is_batched else lambda: [sum_of(lazy).wait() for _ in calls]),
        Contender(PLAIN, lambda: [sum_of(x).wait() for _ in calls]),
    ]
    return Trial(contenders, rewrite, lambda got, version: is_right(got[-1].get(), version))


_AGAINST = "against asnumpy, the blocking mpi4py call and asarray; and against that call alone"
CASES = (
    Case("all_reduce", f"sum, {_AGAINST}", _all_reduce),
    Case("reduce_scatter_single", f"sum, {_AGAINST}", _reduce_scatter),
    Case("all_gather_single", _AGAINST, _all_gather),
    Case("all_to_all_single", _AGAINST, _all_to_all),
    Case(
        "lazy_input",
        "a sum of an earlier result, against that of a plain array",
        functools.partial(_against_plain, is_batched=False),
        sizes=(8,),
    ),
    Case(
        "batch",
        f"up to {_BATCHED_CALLS} sums in a batch(), against the same calls one by one",
        functools.partial(_against_plain, is_batched=True),
        sizes=(8,),
    ),
)
