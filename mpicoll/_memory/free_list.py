"""Idle blocks of memory, kept up to a cap."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from mpicoll import _environment, _tuning

Block = TypeVar("Block")
_SMALLEST_BLOCK = 4096


def size_class(nbytes: int) -> int:
    """Round up by at most a quarter, so that requests of similar size share their blocks."""
    step = max(1 << max(nbytes.bit_length() - 3, 0), _SMALLEST_BLOCK)
    return max(-(-nbytes // step), 1) * step


@functools.cache
def cap_bytes() -> int:
    chosen = _environment.positive_number("MPICOLL_POOL_MB", "mebibytes")
    return _tuning.POOL_CAP_BYTES if chosen is None else int(min(chosen * _tuning.MIB, 2**62))


class FreeList(Generic[Block]):
    """Hands back the block that was used last, which is the likeliest to be in the cache."""

    def __init__(self, discard: Callable[[Block, int], None]) -> None:
        self.idle_bytes = 0
        self._cap = cap_bytes()
        self._discard = discard
        self._blocks: dict[int, list[Block]] = {}  # by size, the longest unused size first
        self._lock = threading.RLock()  # the garbage collector may call `put` from within

    def take(self, size: int) -> Block | None:
        with self._lock:
            if blocks := self._blocks.get(size):
                self.idle_bytes -= size
                return blocks.pop()
        return None

    def put(self, block: Block, size: int) -> None:
        with self._lock:
            if size > self._cap:
                self._discard(block, size)
                return
            blocks = self._blocks[size] = self._blocks.pop(size, [])
            blocks.append(block)
            self.idle_bytes += size
            if self.idle_bytes > self._cap:
                self.trim(self._cap)

    def trim(self, limit: int) -> None:
        with self._lock:
            for size, blocks in list(self._blocks.items()):
                while blocks and self.idle_bytes > limit:
                    self.idle_bytes -= size
                    self._discard(blocks.pop(0), size)
