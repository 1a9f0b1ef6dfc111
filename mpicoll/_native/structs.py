"""Where the kernels find the fields of CPython's and NumPy's objects, in bytes from their start.

C code would get these offsets from header files. Here they are written out, and so `check` compares
each with live objects before the first kernel is loaded. No other module may hold such an offset.
"""

from __future__ import annotations

import os
import struct
import sys
import sysconfig
from collections.abc import Iterator
from ctypes import c_int32, c_int64, py_object, pythonapi
from typing import Any

import numpy as np

from mpicoll._errors import CollectiveError
from mpicoll._native.layout import WORD

_HEAD = object.__basicsize__
_BF_GETBUFFER = 1  # the number of that slot of a type

# Any object
TYPE = _HEAD - WORD
REFERENCE_COUNT = 0
#: A free-threaded build has two counts in its place: a C int for the thread that made the object,
#: and a word for all other threads, whose lowest bits are flags.
OWNERS_COUNT, SHARED_COUNT, SHARED_COUNT_SHIFT = 12, 16, 2
IS_FREE_THREADED_BUILD = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))

# Built-in types
LENGTH = _HEAD  # of a tuple, a list, a bytes or a str
TUPLE_ITEMS = tuple.__basicsize__
LIST_ITEMS = _HEAD + WORD  # a pointer to them
BYTES_CONTENT = bytes.__basicsize__ - 1
FLOAT_VALUE = _HEAD  # of a float or a numpy.float64

# Python 3.11 alone needs these. `tp_as_buffer` of a type points to its `bf_getbuffer`.
TYPE_AS_BUFFER = _HEAD + 18 * WORD
BUILTIN_DEFINITION, BUILTIN_OWNER, BUILTIN_VECTORCALL = (_HEAD + at * WORD for at in (0, 1, 4))

# NumPy's PyArrayObject and PyArray_Descr
ARRAY_DATA = _HEAD
ARRAY_NDIM = _HEAD + WORD  # a C int
ARRAY_SHAPE = _HEAD + 2 * WORD  # a pointer to it
ARRAY_STRIDES = _HEAD + 3 * WORD  # likewise
ARRAY_DTYPE = _HEAD + 5 * WORD
ARRAY_FLAGS = _HEAD + 6 * WORD  # a C int, with the next two among its bits
C_CONTIGUOUS, WRITEABLE = 0x1, 0x400
DTYPE_ITEM_BYTES = _HEAD + 3 * WORD


def check() -> None:
    """Raise unless every offset above is right for this Python and this NumPy."""
    findings = (*_check_counts(), *_check_builtins(), *_check_arrays())
    if wrong := dict.fromkeys(name for name, is_right in findings if not is_right):
        raise CollectiveError(
            f"mpicoll cannot run on Python {sys.version.split()[0]} with NumPy {np.__version__}, "
            f"whose objects are not laid out as its kernels expect ({', '.join(wrong)} in "
            "mpicoll/_native/structs.py); upgrade mpicoll, or use CPython 3.11 to 3.14 with "
            "NumPy 2.0 to 2.5"
        )


def slot_offset(kind: type, name: str) -> int:
    """Where the instances of one of our classes hold that entry of its `__slots__`."""
    slot, marker = getattr(kind, name), object()
    probe: Any = object.__new__(slot.__objclass__)
    slot.__set__(probe, marker)
    offsets = range(_HEAD, type(probe).__basicsize__, WORD)
    return next(offset for offset in offsets if _word(probe, offset) == id(marker))


def _check_counts() -> Iterator[tuple[str, bool]]:
    for count in (1, 3):
        holder = [object()] * count
        address = id(holder[0])
        if IS_FREE_THREADED_BUILD:
            own = c_int32.from_address(address + OWNERS_COUNT).value
            shared = c_int64.from_address(address + SHARED_COUNT).value >> SHARED_COUNT_SHIFT
            yield "OWNERS_COUNT or SHARED_COUNT", (own, shared) == (count, 0)
        else:
            yield "REFERENCE_COUNT", c_int64.from_address(address + REFERENCE_COUNT).value == count
    if sys.version_info >= (3, 12) and not IS_FREE_THREADED_BUILD:
        # The kernels know an immortal object by the sign of the low half of its count.
        yield "REFERENCE_COUNT", _c_int(None, REFERENCE_COUNT) < 0


def _check_builtins() -> Iterator[tuple[str, bool]]:
    items = [object() for _ in range(5)]
    items.pop()  # so that its length is not its capacity
    as_tuple, content = tuple(items), b"8 bytes."
    for value in (items, as_tuple, content, "tag", "größe"):
        yield "TYPE", _word(value, TYPE) == id(type(value))
        yield "LENGTH", _word(value, LENGTH) == len(value)
    yield "TUPLE_ITEMS", _word(as_tuple, TUPLE_ITEMS) == id(items[0])
    yield "LIST_ITEMS", _points_to(_word(items, LIST_ITEMS), id(items[0]))
    yield "BYTES_CONTENT", struct.pack("q", _word(content, BYTES_CONTENT)) == content
    if sys.version_info < (3, 12):
        yield from _check_python_3_11()
    for number in (0.1, np.float64(0.1)):
        yield "FLOAT_VALUE", struct.pack("q", _word(number, FLOAT_VALUE)) == struct.pack("d", 0.1)


def _check_python_3_11() -> Iterator[tuple[str, bool]]:
    get_slot, get_function = pythonapi["PyType_GetSlot"], pythonapi["PyCFunction_GetFunction"]
    get_slot.restype = get_function.restype = c_int64
    get_buffer = get_slot(py_object(bytes), _BF_GETBUFFER)
    yield "TYPE_AS_BUFFER", _points_to(_word(bytes, TYPE_AS_BUFFER), get_buffer)
    function = get_function(py_object(len))  # a definition has it after the name
    yield "BUILTIN_DEFINITION", _points_to(_word(len, BUILTIN_DEFINITION) + WORD, function)
    yield "BUILTIN_OWNER", _word(len, BUILTIN_OWNER) == id(sys.modules["builtins"])
    yield "BUILTIN_VECTORCALL", type(len).__basicsize__ == BUILTIN_VECTORCALL + WORD


def _check_arrays() -> Iterator[tuple[str, bool]]:
    plain = np.empty((5, 7, 3), np.complex128)  # whose item size differs from its alignment
    view = plain[1, ::2]
    view.flags.writeable = False
    for array in (plain, view):
        flags = _c_int(array, ARRAY_FLAGS)
        yield "ARRAY_DATA", _word(array, ARRAY_DATA) == array.__array_interface__["data"][0]
        yield "ARRAY_NDIM", _c_int(array, ARRAY_NDIM) == array.ndim
        yield "ARRAY_SHAPE", _points_to(_word(array, ARRAY_SHAPE), array.shape[0])
        yield "ARRAY_STRIDES", _points_to(_word(array, ARRAY_STRIDES), array.strides[0])
        yield "ARRAY_DTYPE", _word(array, ARRAY_DTYPE) == id(array.dtype)
        yield "ARRAY_FLAGS", flags == array.flags.num
        yield "C_CONTIGUOUS", bool(array.flags.num & C_CONTIGUOUS) == array.flags.c_contiguous
        yield "WRITEABLE", bool(array.flags.num & WRITEABLE) == array.flags.writeable
    yield "DTYPE_ITEM_BYTES", _word(plain.dtype, DTYPE_ITEM_BYTES) == plain.itemsize


def _word(value: object, offset: int) -> int:
    return c_int64.from_address(id(value) + offset).value


def _c_int(value: object, offset: int) -> int:
    return c_int32.from_address(id(value) + offset).value


def _points_to(pointer: int, word: int) -> bool:
    """A wrong offset gives a wild pointer. A pipe refuses one, where reading it would crash."""
    reader, writer = os.pipe()
    try:
        written = os.write(writer, c_int64.from_address(pointer))
        return written == WORD and os.read(reader, WORD) == struct.pack("q", word)
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)
