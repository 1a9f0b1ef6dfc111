"""Idle blocks of memory, kept up to a cap."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from mpicoll import _environment, _tuning
from mpicoll._native.memory import share

Block = TypeVar("Block")
_SMALLEST_BLOCK = 4096

#: Each puts on its list the blocks that have fallen idle unnoticed.
sweepers: list[Callable[[], None]] = []
_lists: list[weakref.ref[FreeList[Any]]] = []


def size_class(nbytes: int) -> int:
    """Round up by at most a quarter, so that requests of similar size share their blocks."""
    step = max(1 << max(nbytes.bit_length() - 3, 0), _SMALLEST_BLOCK)
    return max(-(-nbytes // step), 1) * step


@functools.cache
def cap_bytes() -> int:
    chosen = _environment.amount("MPICOLL_POOL_MB", "mebibytes")
    if chosen is not None:
        return int(min(chosen * _tuning.MIB, 2**62))
    own = share.bytes_per_rank()
    if limit := share.address_limit():  # which must hold every peer's idle blocks
        own = min(own, 2 * limit // share.ranks_on_node())
    return min(int(own * _tuning.POOL_CAP_FRACTION), _tuning.POOL_CAP_BYTES)


def making_room(allocate: Callable[[int], Block], nbytes: int) -> Block:
    """If memory is short, try again without the idle blocks of any list."""
    with contextlib.suppress(MemoryError):
        return allocate(nbytes)
    for sweep in sweepers:
        sweep()
    trim_all(0)
    return allocate(nbytes)


def trim_all(limit: int | None = None) -> None:
    """Trim every list, down to `limit` bytes or the cap."""
    for reference in _lists:
        if idle := reference():
            idle.trim(limit)


class FreeList(Generic[Block]):
    """Hands back the block that was used last, which is the likeliest to be in the cache.

    It takes no lock: a block belongs to the thread that popped it.
    """

    def __init__(self, discard: Callable[[Block, int], None] | None = None) -> None:
        """Without `discard`, a block is freed by dropping it."""
        self._cap, self._discard = cap_bytes(), discard
        self._shelves: dict[int, collections.deque[Block]] = {}
        self._last_used: dict[int, int] = {}
        self._clock = itertools.count()
        _lists.append(weakref.ref(self))

    def shelf(self, size: int) -> collections.deque[Block]:
        """The idle blocks of one size. Those added directly are capped by the next `trim`."""
        self._last_used[size] = next(self._clock)
        if size not in self._shelves:
            most = None if self._discard else self._cap // size
            self._shelves.setdefault(size, collections.deque(maxlen=most))
        return self._shelves[size]

    def take(self, size: int) -> Block | None:
        try:
            return self.shelf(size).pop()
        except IndexError:
            self.trim()  # the caller is about to allocate
            return None

    def put(self, block: Block, size: int) -> None:
        if size > self._cap and self._discard:
            self._discard(block, size)
        else:
            self.shelf(size).append(block)

    def trim(self, limit: int | None = None) -> None:
        """Discard blocks of the longest unused sizes, down to `limit` bytes or the cap."""
        shelves = self._shelves.copy()
        excess = sum([size * len(shelf) for size, shelf in shelves.items()])
        excess -= self._cap if limit is None else limit
        for size in sorted(shelves, key=self._last_used.__getitem__) if excess > 0 else ():
            with contextlib.suppress(IndexError):
                while excess > 0:
                    block = shelves[size].popleft()
                    excess -= size
                    if self._discard:
                        self._discard(block, size)
