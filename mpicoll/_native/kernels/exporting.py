"""The buffer protocol of a lazy result, for Python 3.11, where a class cannot define it."""

from __future__ import annotations

from typing import Any

from numba import types
from numba.extending import intrinsic

from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import c_function
from mpicoll._native.word_types import Address, Object

_REFUSAL = "a lazy result is no bytes-like object; pass x.wait()"
_set_error = c_function("PyErr_SetString", types.void, types.int64, types.int64)
_set_type_error = c_function("PyErr_BadArgument", types.int32)


def _type_refusal(typing_context: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        text = context.insert_const_string(builder.module, _REFUSAL)
        return builder.ptrtoint(text, context.get_value_type(types.int64))

    return types.int64(), emit


_address_of_refusal = intrinsic(_type_refusal)


def get_buffer(lazy: Object, view: Address, flags: int) -> int:
    # The symbol PyExc_TypeError would not do: importing Numba gives it another meaning in LLVM.
    _set_type_error()
    _set_error(py.error_type(), _address_of_refusal())
    return -1
