"""Sends the calls of the CUDA runtime that is linked into CuPy to the stand-in, on x86-64.

Python imports this at its start, from the PYTHONPATH that `gpu.stand_in.environment` sets.
"""

import ctypes
import mmap
import subprocess
import sys
from importlib.machinery import PathFinder
from typing import Any

_MODULE = "cupy_backends.cuda.api.runtime"
_KNOWN_SYMBOL = "PyInit_runtime"


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _redirect(path: str) -> None:
    stand_in, listing = ctypes.CDLL("libcuda.so.1"), subprocess.check_output(["nm", "-p", path])
    lines = (line.split() for line in listing.decode().splitlines())
    offsets = {words[2]: int(words[0], 16) for words in lines if words[1] in ("t", "T")}
    base = _address(ctypes.CDLL(path)[_KNOWN_SYMBOL]) - offsets[_KNOWN_SYMBOL]
    for name, offset in offsets.items():
        if name.startswith("cuda") and hasattr(stand_in, name):
            target = _address(stand_in[name]).to_bytes(8, "little")
            jump = b"\xff\x25\0\0\0\0" + target  # to the address that follows the instruction
            page = ctypes.c_void_p((base + offset) & -mmap.PAGESIZE)
            access = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
            ctypes.CDLL(None).mprotect(page, 2 * mmap.PAGESIZE, access)
            ctypes.memmove(base + offset, jump, len(jump))


class _BeforeImport:
    @staticmethod
    def find_spec(name: str, path: Any, target: Any = None) -> None:
        if name == _MODULE:
            _redirect(PathFinder.find_spec(name, path).origin)


sys.meta_path.insert(0, _BeforeImport)
