"""The memory calls that Python's `mmap` module cannot make at a chosen address."""

from __future__ import annotations

import ctypes
import mmap
import os

from mpicoll._model.lengths import round_up
from mpicoll._tuning import HUGE_PAGE_BYTES

# Linux's values; the window exists on no other system.
MADV_REMOVE = 9
MADV_DONTDUMP = 16
MADV_POPULATE_WRITE = 23
MADV_COLLAPSE = 25
_MAP_FIXED = 0x10
_MAP_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _mmap(address: int, nbytes: int, protection: int, flags: int, descriptor: int) -> int:
    result: int = _libc.mmap(address, nbytes, protection, flags, descriptor, 0)
    if result == _MAP_FAILED:
        raise OSError(ctypes.get_errno(), f"mmap: {os.strerror(ctypes.get_errno())}")
    return result


def map_shared(descriptor: int, nbytes: int) -> int:
    """Map a file for the life of the process, aligned so that it can use huge pages."""
    space = _mmap(0, nbytes + HUGE_PAGE_BYTES, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    start, protection = round_up(space, HUGE_PAGE_BYTES), mmap.PROT_READ | mmap.PROT_WRITE
    address = _mmap(start, nbytes, protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor)
    advise(address, nbytes, MADV_DONTDUMP)  # a core dump would fill in every unused page
    return address


def advise(address: int, nbytes: int, advice: int) -> bool:
    return bool(_libc.madvise(address, nbytes, advice) == 0)
