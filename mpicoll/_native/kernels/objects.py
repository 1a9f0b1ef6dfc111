"""Python objects, for the kernels that run with the GIL. An object is its address, and 0 an error.

Fields are read in place, at the offsets that `_native.structs` lists and checks.
"""

from __future__ import annotations

import sys
from typing import Any

from numba import types

from mpicoll._native import records, structs
from mpicoll._native.kernels.intrinsics import (
    c_function,
    c_ints,
    helper,
    record_at,
    stack_bytes,
    symbol_address,
    words,
)
from mpicoll._native.layout import WORD


def _api(name: str, count: int, result: Any = types.int64) -> Any:
    return c_function(name, result, *[types.int64] * count)


_retain, _release = _api("Py_IncRef", 1, types.void), _api("Py_DecRef", 1, types.void)
release_gil, take_gil = _api("PyEval_SaveThread", 0), _api("PyEval_RestoreThread", 1, types.void)
ensure_gil = c_function("PyGILState_Ensure", types.int32)
restore_gil = c_function("PyGILState_Release", types.void, types.int32)
error_type, set_error = _api("PyErr_Occurred", 0), _api("PyErr_SetNone", 1, types.void)
fetch_error = _api("PyErr_Fetch", 3, types.void)
restore_error = _api("PyErr_Restore", 3, types.void)
normalize_error = _api("PyErr_NormalizeException", 3, types.void)
new_tuple, new_list = _api("PyTuple_New", 1), _api("PyList_New", 1)
new_bytes, new_int = _api("PyBytes_FromStringAndSize", 2), _api("PyLong_FromLongLong", 1)
new_instance, call = _api("PyType_GenericAlloc", 2), _api("PyObject_Vectorcall", 4)
set_list_item, utf8_of = _api("PyList_SetItem", 3, types.int32), _api("PyUnicode_AsUTF8AndSize", 2)
sequence_item, item_of = _api("PySequence_GetItem", 2), _api("PyObject_GetItem", 2)
dict_item, dict_size = _api("PyDict_GetItem", 2), _api("PyDict_Size", 1)
clear_error, as_float = _api("PyErr_Clear", 0, types.void), _api("PyNumber_Float", 1)
new_float = c_function("PyFloat_FromDouble", types.int64, types.float64)
append, thread_id = _api("PyList_Append", 2, types.int32), _api("PyThread_get_thread_ident", 0)
set_default, as_tuple = _api("PyDict_SetDefault", 3), _api("PySequence_Tuple", 1)
call_method = _api("PyObject_VectorcallMethod", 4)
int_value, hash_of = _api("PyLong_AsLongLongAndOverflow", 2), _api("PyObject_Hash", 1)
is_subtype = _api("PyType_IsSubtype", 2, types.int32)
current_frame, frame_before = _api("PyEval_GetFrame", 0), _api("PyFrame_GetBack", 1)
frame_code, frame_globals = _api("PyFrame_GetCode", 1), _api("PyFrame_GetGlobals", 1)
frame_instruction = _api("PyFrame_GetLasti", 1, types.int32)

none, true, false = map(symbol_address, ("_Py_NoneStruct", "_Py_TrueStruct", "_Py_FalseStruct"))
int_type, float_type, str_type = map(
    symbol_address, ("PyLong_Type", "PyFloat_Type", "PyUnicode_Type")
)
tuple_type, list_type = symbol_address("PyTuple_Type"), symbol_address("PyList_Type")

_runtime_at, _runtime_address = record_at(records.Runtime), symbol_address(records.RUNTIME_SYMBOL)
channel_at = record_at(records.ChannelRecord)
plan_at, operation_at = record_at(records.PlanRecord), record_at(records.OperationRecord)

#: Whether references are counted here as `Py_INCREF` counts them, which spares a small call some
#: thirty calls into Python. The low half of an immortal object's count is negative.
_COUNTS_IN_PLACE = not (structs.IS_FREE_THREADED_BUILD or hasattr(sys, "gettotalrefcount"))


@helper
def runtime() -> Any:
    return _runtime_at(_runtime_address())


@helper
def type_of(value: int) -> int:
    return words(value + structs.TYPE)[0]


@helper
def float_bits(number: int) -> int:
    return words(number + structs.FLOAT_VALUE)[0]


@helper
def size_of(container: int) -> int:
    return words(container + structs.LENGTH)[0]


@helper
def items_of(values: int) -> Any:
    """Those of a tuple."""
    return words(values + structs.TUPLE_ITEMS)


@helper
def list_item(values: int, index: int) -> int:
    """A borrowed reference. As with `PyList_GET_ITEM`, the index must be in range."""
    return words(words(values + structs.LIST_ITEMS)[0])[index]


@helper
def content_of(string: int) -> int:
    """The address of the content of a `bytes`."""
    return string + structs.BYTES_CONTENT


@helper
def retained(value: int) -> int:
    if _COUNTS_IN_PLACE and value and c_ints(value + structs.REFERENCE_COUNT)[0] > 0:
        words(value + structs.REFERENCE_COUNT)[0] += 1
    elif value:
        _retain(value)
    return value


@helper
def release(value: int) -> None:
    if _COUNTS_IN_PLACE and value and c_ints(value + structs.REFERENCE_COUNT)[0] > 1:
        words(value + structs.REFERENCE_COUNT)[0] -= 1
    elif value:
        _release(value)


@helper
def call_with(function: int, count: int, first: int, second: int) -> int:
    arguments = stack_bytes(2 * WORD)
    words(arguments)[0], words(arguments)[1] = first, second
    return call(function, arguments, count, 0)


# The slots of our own classes, whose offsets the Runtime has taken from them


@helper
def array_slot(lazy: int) -> Any:
    """A pointer to the `_array` of a lazy result."""
    return words(lazy + runtime().lazy_array_offset)


@helper
def pending_slot(lazy: int) -> Any:
    """A pointer to the `_pending` of a lazy result."""
    return words(lazy + runtime().lazy_pending_offset)


@helper
def mesh_key(mesh: int) -> int:
    return words(mesh + runtime().mesh_key_offset)[0]


# The fields of NumPy's PyArrayObject


@helper
def array_data(array: int) -> int:
    return words(array + structs.ARRAY_DATA)[0]


@helper
def array_ndim(array: int) -> int:
    return c_ints(array + structs.ARRAY_NDIM)[0]


@helper
def array_shape(array: int) -> Any:
    return words(words(array + structs.ARRAY_SHAPE)[0])


@helper
def array_strides(array: int) -> Any:
    return words(words(array + structs.ARRAY_STRIDES)[0])


@helper
def array_dtype(array: int) -> int:
    return words(array + structs.ARRAY_DTYPE)[0]


@helper
def item_bytes(array: int) -> int:
    return words(array_dtype(array) + structs.DTYPE_ITEM_BYTES)[0]


@helper
def array_flags(array: int) -> int:
    return c_ints(array + structs.ARRAY_FLAGS)[0]


@helper
def is_writable(array: int) -> bool:
    return array_flags(array) & structs.WRITEABLE != 0


@helper
def data_of(arrays: int, index: int) -> int:
    """The address of the first element of `arrays[index]`, given a tuple of ndarrays."""
    return array_data(items_of(arrays)[index])


@helper
def length_of(arrays: int, index: int) -> int:
    return array_shape(items_of(arrays)[index])[0]


@helper
def is_unshared(value: int) -> bool:
    """Whether there is just one reference to it."""
    if structs.IS_FREE_THREADED_BUILD:
        shared = words(value + structs.SHARED_COUNT)[0] >> structs.SHARED_COUNT_SHIFT
        return c_ints(value + structs.OWNERS_COUNT)[0] + shared == 1
    return words(value + structs.REFERENCE_COUNT)[0] == 1


@helper
def is_text(value: int) -> bool:
    return type_of(value) == str_type() or is_subtype(type_of(value), str_type()) != 0
