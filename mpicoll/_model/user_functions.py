"""What a caller's function computes, as far as its code and the values that it reads tell."""

from __future__ import annotations

import numbers
import types
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np


def frozen(function: Any) -> types.FunctionType:
    """A copy that keeps its globals and closure as they are now, whenever it is compiled."""
    plain = getattr(function, "py_func", function)
    cells = tuple(types.CellType(cell.cell_contents) for cell in plain.__closure__ or ())
    return types.FunctionType(
        plain.__code__, dict(plain.__globals__), plain.__name__, plain.__defaults__, cells
    )


def digest(function: Any) -> str:
    """Equal on ranks that have the same function, wherever its source lies."""
    return f"{zlib.crc32(b' '.join(_pieces(function, set()))):08x}"


def _pieces(value: Any, seen: set[int]) -> Iterator[bytes]:
    value = getattr(value, "py_func", value)
    parts: Any = ()
    if isinstance(value, types.FunctionType) and id(value) not in seen:
        seen.add(id(value))
        code, cells = value.__code__, value.__closure__ or ()
        read = [value.__globals__.get(name) for name in code.co_names]
        parts = code, *read, *(cell.cell_contents for cell in cells), value.__defaults__
    elif isinstance(value, types.CodeType):
        parts = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, tuple):
        parts = value
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, numbers.Number | np.generic | str | bytes):
        yield repr(value).encode()
    for part in parts:
        yield from _pieces(part, seen)
