"""Where arenas lie in this process: its own, and its peers'.

Each is mapped whole. Under a limit on virtual memory (`ulimit -v`) it gets a range of addresses far
from all else, of which only the part in use is mapped.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import threading
from collections.abc import Sequence
from typing import NamedTuple

from mpicoll._model.lengths import round_up
from mpicoll._native import layout
from mpicoll._native.loader import load
from mpicoll._native.memory import libc, share
from mpicoll._native.word_types import Address
from mpicoll._tuning import HUGE_PAGE_BYTES, MIB

NO_ADDRESSES = (
    "the limit on virtual memory (ulimit -v) leaves the shared window no room; raise it, keep "
    "fewer large calls pending, or set MPICOLL_WINDOW=0"
)
_MAPPED = layout.Mapping._fields.index("mapped_bytes")


class ArenaId(NamedTuple):
    """How another process finds an arena."""

    pid: int
    descriptors: tuple[int, ...]
    file_bytes: int
    name: str  # unique, since an equal pid in another container is somebody else

    @property
    def nbytes(self) -> int:
        return len(self.descriptors) * self.file_bytes


class Mapping:
    """An arena's files one after another, aligned for huge pages."""

    def __init__(self, arena: ArenaId, descriptors: Sequence[int], pid: int) -> None:
        #: Its owner's, as this process numbers them, or 0 if that is out of sight.
        self.pid = pid
        self.is_partial = share.address_limit() is not None
        if self.is_partial:
            self.address = _remote_range(arena.nbytes)
        else:
            space = libc.reserve_addresses(arena.nbytes + HUGE_PAGE_BYTES)
            self.address = round_up(space, HUGE_PAGE_BYTES)
        for index, descriptor in enumerate(descriptors):
            nbytes = mmap.PAGESIZE if self.is_partial else arena.file_bytes
            start = self.address + index * arena.file_bytes
            libc.map_shared(descriptor, start, nbytes, is_reserved=not self.is_partial)
        mapped = mmap.PAGESIZE if self.is_partial else arena.nbytes
        self.record = layout.Words(
            layout.Mapping(Address(self.address), mapped, arena.file_bytes, mmap.PAGESIZE, 0)
        )
        #: Only the owner raises it, before it publishes anything that lies beyond.
        self.bytes_in_use = ctypes.c_int64.from_address(self.address)

    @property
    def mapped_bytes(self) -> int:
        return self.record.values[_MAPPED]

    def grow(self, nbytes: int) -> bool:
        """Whether so many bytes are mapped now."""
        return nbytes <= self.mapped_bytes or bool(
            load("mapping.grow").call(self.record.address, nbytes)
        )


#: They last as long as the process.
of_peers: dict[ArenaId, Mapping] = {}
_lock = threading.Lock()
_ranges: list[int] = []


@functools.cache
def _remote_end() -> int:
    """Halfway down from the libraries, where neither the heap nor another mapping will come."""
    return (ctypes.cast(ctypes.CDLL(None).mmap, ctypes.c_void_p).value or 0) // 2


def _remote_range(nbytes: int) -> int:
    with _lock:
        _ranges.append(nbytes + HUGE_PAGE_BYTES)
        return round_up(_remote_end() - sum(_ranges), HUGE_PAGE_BYTES)


def map_rings(ends: Sequence[tuple[Mapping, int]]) -> None:
    """Map each arena up to the end of a group's ring, unless that would starve the program."""
    limit = share.address_limit()
    more = sum(max(end - mapping.mapped_bytes, 0) for mapping, end in ends)
    taken = sum(mapping.mapped_bytes for mapping in list(of_peers.values()))
    is_modest = limit is None or not more or taken + more <= limit // 4
    if not (is_modest and all(mapping.grow(end) for mapping, end in ends)):
        raise OSError(
            f"virtual memory is limited to {(limit or 0) // MIB} MiB (ulimit -v), "
            f"too little to map {len(ends)} ranks"
        )
