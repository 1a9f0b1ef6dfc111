"""The buffer protocol of a lazy result, for Python 3.11, where a class cannot define it."""

from __future__ import annotations

from numba import types

from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import c_function, c_text
from mpicoll._native.word_types import Address, Object

_refusal = c_text("a lazy result is no bytes-like object; pass x.wait()")
_set_error = c_function("PyErr_SetString", types.void, types.int64, types.int64)


def get_buffer(lazy: Object, view: Address, flags: int) -> int:
    _set_error(py.runtime().type_error, _refusal())
    return -1
