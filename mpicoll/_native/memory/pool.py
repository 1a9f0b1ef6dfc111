"""Private arrays on recycled pages: results, and the buffers of the MPI transport."""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mpicoll._model.lengths import round_up
from mpicoll._native.memory.free_list import FreeList, making_room, size_class
from mpicoll._tuning import HUGE_PAGE_BYTES, POOLED_BYTES


class _ResultBlock(np.ndarray):
    """The base of a pooled array, and so of all its views. It dies with the last of them."""

    give_back: Callable[[], object] = object  # a user's view of `.base` has nothing to return
    # No Python code runs in this finaliser, since it would swallow a Ctrl-C that arrived then.
    __del__ = property(operator.attrgetter("give_back"))


class _Block:
    __slots__ = ("offset", "pages")

    def __init__(self, size: int) -> None:
        slack = HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else 0
        try:
            self.pages = mmap.mmap(-1, size + slack, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise MemoryError(f"cannot allocate {size} bytes for a collective: {error}") from None
        address = np.frombuffer(self.pages, np.uint8).ctypes.data
        self.offset = round_up(address, slack) - address if slack else 0
        if slack:
            with contextlib.suppress(AttributeError, OSError):  # huge pages are optional
                self.pages.madvise(mmap.MADV_HUGEPAGE)


@functools.cache
def idle_blocks() -> FreeList[_Block]:
    return FreeList()  # dropping the last reference unmaps it


def take_result_block(nbytes: int) -> np.ndarray:
    """At least so many bytes, which return to the pool with the last array based on them."""
    idle, size = idle_blocks(), size_class(nbytes)
    block = idle.take(size) or making_room(_Block, size)
    owner = _ResultBlock(size, np.uint8, block.pages, block.offset)
    owner.give_back = functools.partial(idle.shelf(size).append, block)
    return owner


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < POOLED_BYTES:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, take_result_block(nbytes))
