"""Refusing a lazy result as a buffer on Python 3.11, which ignores `__buffer__`.

`bytearray` takes an object without the buffer protocol for a list of numbers, and so would give
other bytes than it does for the plain array.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any

from mpicoll._native import loader, structs


@functools.cache
def refuse_as_buffer(kind: Any) -> None:
    """Classes that derive from it later inherit the refusal."""
    if sys.version_info < (3, 12):
        get_buffer = loader.load("exporting.get_buffer").address  # loading checks the offset
        table = ctypes.c_int64.from_address(id(kind) + structs.TYPE_AS_BUFFER).value
        ctypes.c_int64.from_address(table).value = get_buffer
        derived: list[Any] = kind.__subclasses__()
        for each in derived:
            refuse_as_buffer(each)
