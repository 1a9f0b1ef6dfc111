"""Pinned host memory, of which idle blocks are kept up to MPICOLL_POOL_MB.

CuPy's own pool would round each block up to a power of two, and never give one back.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mpicoll._model.pattern import Spec
from mpicoll._native.memory.free_list import FreeList, making_room, size_class
from mpicoll.cuda._device import cupy, runtime

_PORTABLE = 1  # cudaHostAllocPortable: every GPU may use it
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation

_idle: FreeList[Any] = FreeList()  # dropping the last reference frees it


class _Lease(np.ndarray):
    """The base of all arrays in a block, which it gives back as it dies. See `memory.pool`."""

    give_back: Callable[[], object] = object
    __del__ = property(operator.attrgetter("give_back"))


def _allocate(nbytes: int) -> Any:
    try:
        return cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes, _PORTABLE), 0)
    except runtime.CUDARuntimeError as error:
        if error.status != _OUT_OF_MEMORY:
            raise
        raise MemoryError(f"cannot pin {nbytes} bytes for a collective") from None


def take(nbytes: int) -> np.ndarray:
    """At least so many bytes. They are free again once dropped, even under a pending copy."""
    size = size_class(nbytes)
    block = _idle.take(size) or making_room(_allocate, size)
    lease = _Lease(size, np.uint8, block)
    lease.give_back = functools.partial(_idle.shelf(size).append, block)
    return lease


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    return np.ndarray(shape, dtype, take(Spec(shape, dtype).nbytes))
