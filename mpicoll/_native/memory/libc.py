"""The memory calls that Python's `mmap` module cannot make at a chosen address."""

from __future__ import annotations

import ctypes
import mmap
import os
import signal

# Linux's values; the window exists on no other system.
MADV_REMOVE = 9
MADV_POPULATE_WRITE = 23
MADV_COLLAPSE = 25
_MADV_DONTDUMP = 16
_MAP_FIXED = 0x10
_MFD_CLOEXEC = 1
_SIGNALS = signal.valid_signals()
_MAP_FAILED = ctypes.c_void_p(-1).value

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def _mmap(
    address: int, nbytes: int, protection: int, flags: int, descriptor: int, offset: int = 0
) -> int:
    result: int = _libc.mmap(address, nbytes, protection, flags, descriptor, offset)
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


def reserve_addresses(nbytes: int) -> int:
    return _mmap(0, nbytes, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)


def map_shared(
    descriptor: int, address: int, nbytes: int, is_reserved: bool, offset: int = 0
) -> None:
    """An address that is not reserved must be free."""
    flags = mmap.MAP_SHARED | _MAP_FIXED * is_reserved
    found = _mmap(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset)
    if found != address:
        unmap(found, nbytes)
        raise OSError(f"the address {address:#x} is taken")
    advise(address, nbytes, _MADV_DONTDUMP)  # a core dump would fill in every unused page


def unmap(address: int, nbytes: int) -> None:
    _libc.munmap(address, nbytes)


def new_counter() -> tuple[int, int]:
    """An eventfd, and the address of the C function `add(descriptor, amount)`."""
    descriptor: int = _libc.eventfd(0, os.O_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), f"eventfd: {os.strerror(ctypes.get_errno())}")
    return descriptor, ctypes.cast(_libc.eventfd_write, ctypes.c_void_p).value or 0


def advise(address: int, nbytes: int, advice: int) -> bool:
    return bool(_libc.madvise(address, nbytes, advice) == 0)
