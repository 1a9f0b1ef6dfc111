"""Keeping a rank's resident size near its own memory.

A shared page counts for every process that has touched it, and Slurm may add those up and kill the
job. Unmapping a peer's pages loses nothing, even while they are being read.
"""

from __future__ import annotations

import functools
import mmap
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

from mpicoll import _tuning
from mpicoll._native.memory import libc, mapping, share

_SIZES = re.compile(rb"RssAnon:\s*(\d+) kB.*RssShmem:\s*(\d+) kB", re.DOTALL)
_SLOWEST_BYTES_PER_SECOND = 2**30
_least_shared = 0  # since the last unmapping; it has this rank's own arena, and MPI's memory
_next_look = 0.0


@functools.cache
def _most_allowed() -> int:
    return int(share.bytes_per_rank() * _tuning.BORROWED_SHARE_FRACTION)


def allowance(private_bytes: int = 0) -> int:
    """How much of its peers' memory a rank may keep resident."""
    in_proportion = int(private_bytes * _tuning.BORROWED_RESIDENT_FRACTION)
    return min(max(_tuning.BORROWED_RESIDENT_BYTES, in_proportion), _most_allowed())


def trim() -> None:
    """For calls that are too small to be watched, whose pages add up in time."""
    global _next_look
    if mapping.of_peers and time.monotonic() >= _next_look:
        _next_look = time.monotonic() + 10 * _tuning.RESIDENT_POLL_SECONDS
        _look()


def _look() -> int:
    """Unmap the peers' pages if they are too many. Returns the shared bytes that were resident."""
    global _least_shared
    private, shared = _resident_bytes()
    _least_shared = min(_least_shared, shared)
    if shared - _least_shared > allowance(private):
        for peer in list(mapping.of_peers.values()):
            libc.advise(peer.address, peer.mapped_bytes, mmap.MADV_DONTNEED)
        _least_shared = _resident_bytes()[1]
    return shared


def _resident_bytes() -> tuple[int, int]:
    """Private and shared. Both are 0 where Linux does not tell."""
    try:
        found = _SIZES.search(Path("/proc/self/status").read_bytes())
    except OSError:
        found = None
    return (int(found[1]) * _tuning.KIB, int(found[2]) * _tuning.KIB) if found else (0, 0)


@functools.cache
def watcher() -> tuple[int, int]:
    """A C function and its first argument. Its second is how many bytes are about to be read."""
    counter, add = libc.new_counter()
    threading.Thread(target=_watch, args=(counter,), name="mpicoll-memory", daemon=True).start()
    return add, counter


def watch(nbytes: int) -> None:
    """For a call whose plan cannot know that it is about to read so much."""
    if nbytes >= allowance() // 2:
        os.eventfd_write(watcher()[1], nbytes)


def _watch(counter: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are the main thread's
    while announced := int.from_bytes(os.read(counter, 8), sys.byteorder):
        patience = announced / _SLOWEST_BYTES_PER_SECOND
        seen, end = 0, time.monotonic() + patience
        while time.monotonic() < end:
            time.sleep(_tuning.RESIDENT_POLL_SECONDS)
            if seen != (seen := _look()):
                end = time.monotonic() + patience
