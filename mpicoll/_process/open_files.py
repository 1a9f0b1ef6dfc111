"""Flushing the program's files, on a rank that may be killed before Python can close them."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import io

#: The class that io.IOBase stands for. Testing against that one would run other people's code.
_FILE = io.IOBase.__base__ or io.IOBase


def flush() -> None:
    for file in [value for value in gc.get_objects() if issubclass(type(value), _FILE)]:
        with contextlib.suppress(Exception):  # it may be closed, or its disk full
            file.flush()
    ctypes.CDLL(None).fflush(None)
