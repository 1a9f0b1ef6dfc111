"""Pinned host memory, of which idle blocks are kept up to MPICOLL_POOL_MB.

CuPy's own pool would round each block up to a power of two, and never give one back.
"""

from __future__ import annotations

import collections
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from mpicoll._model.pattern import Spec
from mpicoll._native.device_layout import EVENT_COUNT
from mpicoll._native.layout import Words
from mpicoll._native.memory.free_list import cap_bytes, making_room, size_class
from mpicoll._tuning import KEPT_PINNED_BLOCKS
from mpicoll.cuda._device import Gpu, cupy, runtime

_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_SMALL = size_class(0)


def _count_of_unused() -> int:
    """What `take` finds of a lease that nothing else refers to. It depends on Python's release."""
    kept = [object()]
    return sys.getrefcount(lease := kept[0])  # noqa: F841


_UNUSED = _count_of_unused()


class Block:
    """The memory, and the events by which an operation follows its copies."""

    __slots__ = ("_handles", "address", "events", "events_address", "memory")

    def __init__(self, nbytes: int) -> None:
        try:
            self.memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes), 0)
        except runtime.CUDARuntimeError as error:
            if error.status != _OUT_OF_MEMORY:
                raise
            raise MemoryError(f"cannot pin {nbytes} bytes for a collective") from None
        self.events = [cupy.cuda.Event(disable_timing=True) for _ in range(EVENT_COUNT)]
        self._handles = Words(event.ptr for event in self.events)
        self.address, self.events_address = self.memory.ptr, self._handles.address


class Lease(np.ndarray):
    """The base of all arrays in a block, which it gives back as it dies, as in `memory.pool`."""

    block: Block
    give_back: Callable[[], object] = object
    __del__ = property(operator.attrgetter("give_back"))


def take(gpu: Gpu, size: int) -> Lease:
    """For the current GPU, and a `size_class`. Dropping it frees it, even under a pending copy."""
    kept: collections.deque[Lease] = gpu.kept_pinned
    if size == _SMALL and kept:
        kept.rotate()
        if sys.getrefcount(lease := kept[0]) == _UNUSED:
            return lease
    block = gpu.idle_pinned.take(size) or making_room(Block, size)
    lease = Lease(size, np.uint8, block.memory)
    lease.block = block
    lease.give_back = functools.partial(gpu.idle_pinned.shelf(size).append, block)
    if size == _SMALL and len(kept) < min(KEPT_PINNED_BLOCKS, cap_bytes() // _SMALL):
        kept.appendleft(lease)
    return lease


def empty(gpu: Gpu, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    return np.ndarray(shape, dtype, take(gpu, size_class(Spec(shape, dtype).nbytes)))
