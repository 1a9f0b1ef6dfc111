"""The memory calls that Python's `mmap` module cannot make at a chosen address."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal
from collections.abc import Sequence

from mpicoll._model.lengths import round_up
from mpicoll._tuning import HUGE_PAGE_BYTES

# Linux's values; the window exists on no other system.
MADV_REMOVE = 9
MADV_DONTDUMP = 16
MADV_POPULATE_WRITE = 23
MADV_COLLAPSE = 25
_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1
_SIGNALS = signal.valid_signals()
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


def anonymous_file(name: str) -> int:
    """conda-forge's Python is built without `os.memfd_create`."""
    if not hasattr(_libc, "memfd_create"):
        raise OSError("this system has no memfd_create")
    descriptor: int = _libc.memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
    return descriptor


def give_pages(descriptor: int, offset: int, nbytes: int) -> None:
    """Older kernels undo the work at any signal, so under a profiler's timer it might never end."""
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        os.posix_fallocate(descriptor, offset, nbytes)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def map_shared(descriptors: Sequence[int], file_bytes: int) -> int:
    """Map files one after another for the life of the process, aligned for huge pages."""
    nbytes = len(descriptors) * file_bytes
    space = _mmap(0, nbytes + HUGE_PAGE_BYTES, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    start, protection = round_up(space, HUGE_PAGE_BYTES), mmap.PROT_READ | mmap.PROT_WRITE
    for at, descriptor in zip(range(start, start + nbytes, file_bytes), descriptors, strict=True):
        _mmap(at, file_bytes, protection, mmap.MAP_SHARED | _MAP_FIXED, descriptor)
    advise(start, nbytes, MADV_DONTDUMP)  # a core dump would fill in every unused page
    return start


def advise(address: int, nbytes: int, advice: int) -> bool:
    return bool(_libc.madvise(address, nbytes, advice) == 0)
