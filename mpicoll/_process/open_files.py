"""Flushing the program's files, on a rank that may be killed before Python can close them."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io
import sys

#: The class that io.IOBase stands for. Testing against that one would run other people's code.
_FILE = io.IOBase.__base__ or io.IOBase


def flush() -> None:
    kinds = _FILE, getattr(sys.modules.get("h5py"), "File", _FILE)
    for file in [x for x in gc.get_objects() if issubclass(type(x), kinds)]:
        with contextlib.suppress(Exception):  # it may be closed, or its disk full
            if getattr(file, "driver", "") != "mpio":  # a parallel HDF5 file would wait for peers
                file.flush()
    ctypes.CDLL(None).fflush(None)
