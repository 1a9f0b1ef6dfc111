"""Cases that move data: gather, all-to-all, broadcast and permutation."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mpicoll import WORLD, all_gather_single, all_to_all_single, broadcast, gather, permute_tensor
from mpicoll._bench.case import (
    BLOCKING,
    HAND_WRITTEN,
    MIB,
    SUBJECT,
    Case,
    Contender,
    Settings,
    Trial,
    equal_to,
)
from mpicoll._bench.ramp import Ramp
from mpicoll._config import default_config
from mpicoll._mpi import MPI


def _all_gather(settings: Settings, nbytes: int, in_place: bool = False) -> Trial:
    comm, config, dtype = MPI.COMM_WORLD, settings.config, settings.dtype
    ramp = Ramp.of_bytes(math.ceil(nbytes / comm.size), dtype)
    x, n = ramp.array, ramp.array.size * comm.size
    reused, own = np.empty(n, dtype), np.empty(n, dtype) if in_place else None

    def hand_written() -> np.ndarray:
        out = np.empty(n, dtype)
        comm.Iallgather(x, out).Wait()
        return out

    def blocking() -> np.ndarray:
        comm.Allgather(x, reused)
        return reused

    def expected(version: int) -> np.ndarray:
        return np.concatenate([ramp.on_rank(rank, version) for rank in range(comm.size)])

    contenders = [
        Contender(SUBJECT, lambda: all_gather_single(x, 0, WORLD, out=own, config=config).wait()),
        Contender(HAND_WRITTEN, hand_written),
        Contender(BLOCKING, blocking),
    ]
    return Trial(contenders, ramp.rewrite, equal_to(expected), reused.nbytes - x.nbytes)


def _all_to_all(settings: Settings, nbytes: int, in_place: bool = False) -> Trial:
    comm, config, dtype = MPI.COMM_WORLD, settings.config, settings.dtype
    ramp = Ramp.of_bytes(nbytes, dtype, pieces=comm.size)
    x, n = ramp.array, ramp.array.size
    reused, piece = np.empty_like(x), n // comm.size
    own = slice(comm.rank * piece, (comm.rank + 1) * piece)
    target = np.empty_like(x) if in_place else None

    def ours() -> Any:
        return all_to_all_single(x, None, None, WORLD, out=target, config=config).wait()

    def hand_written() -> np.ndarray:
        out = np.empty(n, dtype)
        comm.Ialltoall(x, out).Wait()
        return out

    def blocking() -> np.ndarray:
        comm.Alltoall(x, reused)
        return reused

    def expected(version: int) -> np.ndarray:
        return np.concatenate([ramp.on_rank(rank, version, own) for rank in range(comm.size)])

    contenders = [
        Contender(SUBJECT, ours),
        Contender(HAND_WRITTEN, hand_written),
        Contender(BLOCKING, blocking),
    ]
    return Trial(contenders, ramp.rewrite, equal_to(expected), x.nbytes - x[own].nbytes)


def _broadcast(settings: Settings, nbytes: int, in_place: bool = False) -> Trial:
    ramp, comm, config = Ramp.of_bytes(nbytes, settings.dtype), MPI.COMM_WORLD, settings.config
    x, n, dtype, is_root = ramp.array, ramp.array.size, settings.dtype, comm.rank == 0
    reused = x if is_root else np.empty_like(x)
    own = (x if is_root else np.empty_like(x)) if in_place else None

    def hand_written() -> np.ndarray:
        out = x if is_root else np.empty(n, dtype)
        comm.Ibcast(out).Wait()
        return out

    def blocking() -> np.ndarray:
        comm.Bcast(reused)
        return reused

    contenders = [
        Contender(SUBJECT, lambda: broadcast(x, 0, WORLD, out=own, config=config).wait()),
        Contender(HAND_WRITTEN, hand_written),
        Contender(BLOCKING, blocking),
    ]
    is_right = equal_to(lambda version: ramp.on_rank(0, version))
    return Trial(contenders, ramp.rewrite, is_right, x.nbytes * (comm.size > 1))


def _permute(settings: Settings, nbytes: int, in_place: bool = False) -> Trial:
    ramp, comm, config = Ramp.of_bytes(nbytes, settings.dtype), MPI.COMM_WORLD, settings.config
    x, n, dtype = ramp.array, ramp.array.size, settings.dtype
    ring = [(rank + 1) % comm.size for rank in range(comm.size)]
    source, target = ring.index(comm.rank), ring[comm.rank]
    reused, wait_all = np.empty_like(x), MPI.Request.Waitall
    own = np.empty_like(x) if in_place else None

    def hand_written() -> np.ndarray:
        out = np.empty(n, dtype)
        wait_all([comm.Irecv(out, source), comm.Isend(x, target)])
        return out

    def blocking() -> np.ndarray:
        comm.Sendrecv(x, target, 0, reused, source)
        return reused

    contenders = [
        Contender(SUBJECT, lambda: permute_tensor(x, ring, WORLD, out=own, config=config).wait()),
        Contender(HAND_WRITTEN, hand_written),
        Contender(BLOCKING, blocking),
    ]
    is_right = equal_to(lambda version: ramp.on_rank(source, version))
    return Trial(contenders, ramp.rewrite, is_right, x.nbytes * (comm.size > 1))


def _gather(settings: Settings, nbytes: int, in_place: bool) -> Trial:
    comm, config, dtype = MPI.COMM_WORLD, settings.config, settings.dtype
    ramp = Ramp.of_bytes(math.ceil(nbytes / comm.size), dtype)
    x, n = ramp.array, ramp.array.size * comm.size * (comm.rank == 0)
    reused, own = np.empty(n, dtype), np.empty(n, dtype) if in_place else None

    def hand_written() -> np.ndarray:
        out = np.empty(n, dtype)
        comm.Igather(x, out).Wait()
        return out

    def blocking() -> np.ndarray:
        comm.Gather(x, reused)
        return reused

    def expected(version: int) -> np.ndarray:
        return np.concatenate([ramp.on_rank(rank, version) for rank in range(comm.size)])[:n]

    contenders = [
        Contender(SUBJECT, lambda: gather(x, 0, 0, WORLD, out=own, config=config).wait()),
        Contender(HAND_WRITTEN, hand_written),
        Contender(BLOCKING, blocking),
    ]
    return Trial(contenders, ramp.rewrite, equal_to(expected), x.nbytes * (comm.size - 1))


def _without_copies(name: str, build: Callable[[Settings, int, bool], Trial]) -> Case:
    def build_lending(settings: Settings, nbytes: int) -> Trial:
        config = dataclasses.replace(settings.config or default_config(), copy_input=False)
        return build(dataclasses.replace(settings, config=config), nbytes, True)

    summary = "with out= and copy_input=False"
    return Case(f"{name}_out", summary, build_lending, sizes=(MIB, 4 * MIB, 16 * MIB, 64 * MIB))


ALL_GATHER = Case("all_gather_single", "the size is the result's", _all_gather)
ALL_TO_ALL = Case("all_to_all_single", "equal pieces", _all_to_all)
BROADCAST = Case("broadcast", "from rank 0, which in the baselines keeps its input", _broadcast)
PERMUTE = Case("permute_tensor", "one step around a ring", _permute)
WITHOUT_COPIES = (
    _without_copies("all_gather_single", _all_gather),
    _without_copies("gather", _gather),
    _without_copies("all_to_all_single", _all_to_all),
    _without_copies("broadcast", _broadcast),
    _without_copies("permute_tensor", _permute),
)
