"""This process's shared memory, and its peers'.

An arena is an anonymous file (memfd) as large as the machine's memory, of which only the parts
in use have pages. So the window never fills up before memory does, takes nothing from /dev/shm,
and leaves no file behind when a job is killed.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import mmap
import os
import resource
import threading
from collections.abc import Iterator

from mpicoll._model.lengths import round_up
from mpicoll._native.memory import handover, libc, mapping, share
from mpicoll._native.memory.free_list import FreeList, making_room
from mpicoll._native.memory.mapping import ArenaId, Mapping
from mpicoll._tuning import HUGE_PAGE_BYTES, MIB

_ADDRESS_BUDGET = 1 << 45  # for the arenas of a whole node: a quarter of x86-64's user space
_MOST_FILES = 64  # each takes a descriptor here, and a mapping in every peer
_SMALLEST_BYTES = 4096 * MIB  # calls among neighbours take the window at any size


def _files() -> tuple[int, int]:
    """Their number and size. There are several only under a limit on the size of a file."""
    memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    nbytes = round_up(min(memory, _ADDRESS_BUDGET // (os.cpu_count() or 1)), HUGE_PAGE_BYTES)
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    if limit == resource.RLIM_INFINITY or limit >= nbytes:
        return 1, nbytes
    file_bytes = limit - limit % HUGE_PAGE_BYTES
    if _MOST_FILES * file_bytes < min(nbytes, share.bytes_per_rank(), _SMALLEST_BYTES):
        raise OSError(
            f"files are limited to {limit} bytes (ulimit -f), "
            f"where {_SMALLEST_BYTES // _MOST_FILES // MIB} MiB would do"
        )
    return min(-(-nbytes // file_bytes), _MOST_FILES), file_bytes


class Arena:
    def __init__(self) -> None:
        (count, file_bytes), name = _files(), f"mpicoll-{os.urandom(12).hex()}"
        with contextlib.ExitStack() as on_failure:
            descriptors = []
            for _ in range(count):
                descriptors.append(libc.anonymous_file(name))
                on_failure.callback(os.close, descriptors[-1])
                os.ftruncate(descriptors[-1], file_bytes)
            self.id = ArenaId(os.getpid(), tuple(descriptors), file_bytes, name)
            self.mapping = Mapping(self.id, descriptors, self.id.pid)
            on_failure.pop_all()
        self.address = self.mapping.address
        #: Whether a limit on file size leaves it smaller than this rank's share of the memory.
        self.is_cramped = count == _MOST_FILES and self.id.nbytes < share.bytes_per_rank()
        self.idle: FreeList[int] = FreeList(self.release)
        # Sorted, and never adjacent. The first page holds `bytes_in_use`.
        self._holes = [(self.address + mmap.PAGESIZE, self.address + self.id.nbytes)]
        self._lock = threading.Lock()

    def reserve(self, nbytes: int) -> int:
        """The address of a range that reads as zeros and gets its pages when touched."""
        return making_room(self._reserve, nbytes)

    def allocate(self, nbytes: int) -> int:
        """Like `reserve`, with the pages in place, so that a shortage is no SIGBUS."""
        return making_room(self._allocate, nbytes)

    def _reserve(self, nbytes: int) -> int:
        nbytes = round_up(nbytes, mmap.PAGESIZE)
        alignment = HUGE_PAGE_BYTES if nbytes >= HUGE_PAGE_BYTES else mmap.PAGESIZE
        with self._lock:
            for index, (first, end) in enumerate(self._holes):
                start = round_up(first, alignment)
                if start + nbytes <= end:
                    self._use(round_up(start + nbytes - self.address, HUGE_PAGE_BYTES))
                    rest = ((first, start), (start + nbytes, end))
                    self._holes[index : index + 1] = [hole for hole in rest if hole[0] < hole[1]]
                    return start
        raise MemoryError(
            f"cannot capture {nbytes} more bytes: pending collectives fill the shared window; "
            f"wait for some of them first{', or raise ulimit -f' * self.is_cramped}"
        )

    def _use(self, nbytes: int) -> None:
        if not self.mapping.grow(nbytes):
            raise MemoryError(f"cannot capture the input: {mapping.NO_ADDRESSES}")
        self.mapping.bytes_in_use.value = max(self.mapping.bytes_in_use.value, nbytes)

    def _allocate(self, nbytes: int) -> int:
        address = self._reserve(nbytes)
        offset, huge_bytes = address - self.address, nbytes - nbytes % HUGE_PAGE_BYTES
        try:
            # MADV_COLLAPSE (Linux 6.1) builds a huge page around any page that exists, even where
            # the system does not give shared memory huge pages unasked.
            for start in range(0, huge_bytes, HUGE_PAGE_BYTES):
                index, within = divmod(offset + start, self.id.file_bytes)
                os.posix_fallocate(self.id.descriptors[index], within, 1)
                if not libc.advise(address + start, HUGE_PAGE_BYTES, libc.MADV_COLLAPSE):
                    break
            for descriptor, within, _, length in self._in_files(address, nbytes):
                libc.give_pages(descriptor, within, length)
        except OSError as error:
            self.release(address, nbytes)
            raise MemoryError(f"cannot allocate {nbytes} bytes of shared memory: {error}") from None
        return address

    def release(self, address: int, nbytes: int) -> None:
        """Give a range's pages back to the system."""
        if os.getpid() != self.id.pid:
            return  # they are still the parent's
        start, end = address, address + round_up(nbytes, mmap.PAGESIZE)
        if not libc.advise(start, end - start, libc.MADV_REMOVE):
            return  # it would not read as zeros, so it is not handed out again
        with self._lock:
            if not self._map_anew(start, end - start):
                return
            index = bisect.bisect(self._holes, (start, end))
            if index < len(self._holes) and self._holes[index][0] == end:
                end = self._holes.pop(index)[1]
            if index and self._holes[index - 1][1] == start:
                index -= 1
                start = self._holes.pop(index)[0]
            self._holes.insert(index, (start, end))

    def _map_anew(self, address: int, nbytes: int) -> bool:
        """Make MPI forget the pages that it may have registered for a network card.

        MVAPICH2's cache of those hears of `munmap`, but not of `madvise`, and would send the old
        pages. If another thread takes the addresses in between, the range is not used again.
        """
        for descriptor, within, start, length in self._in_files(address, nbytes):
            libc.unmap(start, length)
            try:
                libc.map_shared(descriptor, start, length, is_reserved=False, offset=within)
            except OSError:
                return False
        return True

    def _in_files(self, address: int, nbytes: int) -> Iterator[tuple[int, int, int, int]]:
        """The descriptor, offset, address and length of a range's part in each of its files."""
        for index, descriptor in enumerate(self.id.descriptors):
            file_address = self.address + index * self.id.file_bytes
            start = max(address, file_address)
            end = min(address + nbytes, file_address + self.id.file_bytes)
            if start < end:
                yield descriptor, start - file_address, start, end - start


_setup_lock = threading.Lock()
_create_once = functools.cache(Arena)


def own_arena() -> Arena:
    """Raises OSError, with the reason, where there can be none."""
    with _setup_lock:
        return _create_once()


def attach(arena: ArenaId, ticket: handover.Ticket | None) -> Mapping:
    """A peer's arena, or this process's. Raises OSError if it is out of reach."""
    if arena == (own := own_arena()).id:
        return own.mapping
    with _setup_lock:
        if arena not in mapping.of_peers:
            with handover.opened(arena.pid, arena.descriptors, arena.name, ticket) as opened:
                mapping.of_peers[arena] = Mapping(arena, *opened)
        return mapping.of_peers[arena]
