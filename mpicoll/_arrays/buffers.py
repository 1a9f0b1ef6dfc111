"""Refusing a lazy result as a buffer on Python 3.11, which ignores `__buffer__`.

`bytearray` takes an object without the buffer protocol for a list of numbers, and so would give
other bytes than it does for the plain array.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

from mpicoll._native import loader

#: The place of `tp_as_buffer` in CPython 3.11's type object. It points to `bf_getbuffer`.
_AS_BUFFER_OFFSET = 20 * ctypes.sizeof(ctypes.c_void_p)


@functools.cache
def refuse_as_buffer(kind: Any) -> None:
    """Classes that derive from it later inherit the refusal."""
    if sys.version_info < (3, 12):
        table = ctypes.c_void_p.from_address(id(kind) + _AS_BUFFER_OFFSET).value or 0
        # A class that was defined in Python holds that table itself.
        assert id(kind) < table < id(kind) + type.__basicsize__
        ctypes.c_void_p.from_address(table).value = loader.load("exporting.get_buffer").address
        derived: list[Any] = kind.__subclasses__()
        for each in derived:
            refuse_as_buffer(each)
