"""Python objects, for the kernels that run with the GIL.

Fields are read in place, at the offsets that `_native.structs` lists and checks. Those of our own
records are read by name: a function that takes an operation calls the Object its `handle`, and
gets its fields from `operation_at(handle)`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from numba import types

from mpicoll._native import records, structs
from mpicoll._native.cache import ASSERTS
from mpicoll._native.kernels.intrinsics import (
    addresses,
    c_function,
    c_ints,
    c_object,
    fields_of,
    helper,
    objects,
    require,
    stack_bytes,
    words,
)
from mpicoll._native.layout import WORD
from mpicoll._native.sharing import InKernel
from mpicoll._native.upcalls import UPCALLS_SYMBOL, Upcalls
from mpicoll._native.word_types import NULL, Address, Object, Pointer


def _api(name: str, count: int, result: Any = types.int64) -> Any:
    return c_function(name, result, *[types.int64] * count)


# References, the GIL and exceptions
_retain: Callable[[Object], None] = _api("Py_IncRef", 1, types.void)
_release: Callable[[Object], None] = _api("Py_DecRef", 1, types.void)
release_gil: Callable[[], Address] = _api("PyEval_SaveThread", 0)
take_gil: Callable[[Address], None] = _api("PyEval_RestoreThread", 1, types.void)
ensure_gil: Callable[[], int] = c_function("PyGILState_Ensure", types.int32)
restore_gil: Callable[[int], None] = c_function("PyGILState_Release", types.void, types.int32)
_has_gil: Callable[[], int] = c_function("PyGILState_Check", types.int32)
thread_id: Callable[[], int] = _api("PyThread_get_thread_ident", 0)
error_type: Callable[[], Object] = _api("PyErr_Occurred", 0)
set_error: Callable[[Object], None] = _api("PyErr_SetNone", 1, types.void)
clear_error: Callable[[], None] = _api("PyErr_Clear", 0, types.void)
fetch_error: Callable[[Address, Address, Address], None] = _api("PyErr_Fetch", 3, types.void)
normalize_error: Callable[[Address, Address, Address], None] = _api(
    "PyErr_NormalizeException", 3, types.void
)
restore_error: Callable[[Object, Object, Object], None] = _api("PyErr_Restore", 3, types.void)

# These give a new reference, or NULL.
new_tuple: Callable[[int], Object] = _api("PyTuple_New", 1)
new_list: Callable[[int], Object] = _api("PyList_New", 1)
new_bytes: Callable[[Address, int], Object] = _api("PyBytes_FromStringAndSize", 2)
new_int: Callable[[int], Object] = _api("PyLong_FromLongLong", 1)
new_float: Callable[[float], Object] = c_function("PyFloat_FromDouble", types.int64, types.float64)
new_instance: Callable[[Object, int], Object] = _api("PyType_GenericAlloc", 2)
new_method: Callable[[Object, Object], Object] = _api("PyMethod_New", 2)
as_tuple: Callable[[Object], Object] = _api("PySequence_Tuple", 1)
sequence_item: Callable[[Object, int], Object] = _api("PySequence_GetItem", 2)
item_of: Callable[[Object, Object], Object] = _api("PyObject_GetItem", 2)
call: Callable[[Object, Address, int, Object], Object] = _api("PyObject_Vectorcall", 4)
call_method: Callable[[Object, Address, int, Object], Object] = _api("PyObject_VectorcallMethod", 4)
frame_before: Callable[[Object], Object] = _api("PyFrame_GetBack", 1)
frame_code: Callable[[Object], Object] = _api("PyFrame_GetCode", 1)
frame_globals: Callable[[Object], Object] = _api("PyFrame_GetGlobals", 1)

# These give a borrowed reference, or NULL.
dict_item: Callable[[Object, Object], Object] = _api("PyDict_GetItem", 2)
set_default: Callable[[Object, Object, Object], Object] = _api("PyDict_SetDefault", 3)
current_frame: Callable[[], Object] = _api("PyEval_GetFrame", 0)

# Of the rest, only `set_list_item` takes over a reference.
set_list_item: Callable[[Object, int, Object], int] = _api("PyList_SetItem", 3, types.int32)
append: Callable[[Object, Object], int] = _api("PyList_Append", 2, types.int32)
dict_size: Callable[[Object], int] = _api("PyDict_Size", 1)
utf8_of: Callable[[Object, Address], Address] = _api("PyUnicode_AsUTF8AndSize", 2)
int_value: Callable[[Object, Address], int] = _api("PyLong_AsLongLongAndOverflow", 2)
hash_of: Callable[[Object], int] = _api("PyObject_Hash", 1)
is_subtype: Callable[[Object, Object], int] = _api("PyType_IsSubtype", 2, types.int32)
frame_instruction: Callable[[Object], int] = _api("PyFrame_GetLasti", 1, types.int32)

none, true, false = map(c_object, ("_Py_NoneStruct", "_Py_TrueStruct", "_Py_FalseStruct"))
int_type, float_type, str_type = map(c_object, ("PyLong_Type", "PyFloat_Type", "PyUnicode_Type"))
tuple_type, list_type = c_object("PyTuple_Type"), c_object("PyList_Type")

_runtime_at, _runtime_object = fields_of(records.Runtime), c_object(records.RUNTIME_SYMBOL)
_upcalls_at, _upcalls_object = fields_of(Upcalls), c_object(UPCALLS_SYMBOL)
channel_at: Callable[[Object], records.ChannelRecord[InKernel]] = fields_of(records.ChannelRecord)
plan_at: Callable[[Object], records.PlanRecord[InKernel]] = fields_of(records.PlanRecord)
operation_at: Callable[[Object], records.OperationRecord[InKernel]] = fields_of(
    records.OperationRecord
)
payload_block_at: Callable[[Object], records.PayloadBlock[InKernel]] = fields_of(
    records.PayloadBlock
)

#: Whether references are counted here as `Py_INCREF` counts them, which spares a small call some
#: thirty calls into Python. The low half of an immortal object's count is negative.
_COUNTS_IN_PLACE = not (structs.IS_FREE_THREADED_BUILD or hasattr(sys, "gettotalrefcount"))
_HAS_IMMORTALS = sys.version_info >= (3, 12)


@helper
def runtime() -> records.Runtime[InKernel]:
    return _runtime_at(_runtime_object())


@helper
def upcalls() -> Upcalls[Any, Any, InKernel]:
    return _upcalls_at(_upcalls_object())


@helper
def type_of(value: Object) -> Object:
    return objects(value + structs.TYPE)[0]


@helper
def float_bits(number: Object) -> int:
    return words(number + structs.FLOAT_VALUE)[0]


@helper
def size_of(container: Object) -> int:
    return words(container + structs.LENGTH)[0]


@helper
def items_of(values: Object) -> Pointer[Object]:
    """Those of a tuple."""
    return objects(values + structs.TUPLE_ITEMS)


@helper
def list_item(values: Object, index: int) -> Object:
    """A borrowed reference. As with `PyList_GET_ITEM`, the index must be in range."""
    if ASSERTS:
        require(0 <= index < size_of(values), "an index is beyond its list")
    return objects(addresses(values + structs.LIST_ITEMS)[0])[index]


@helper
def swap_list_item(values: Object, index: int, item: Object) -> Object:
    """It takes over the reference to `item`, and gives that to the item which was there."""
    earlier = list_item(values, index)
    objects(addresses(values + structs.LIST_ITEMS)[0])[index] = item
    return earlier


@helper
def content_of(string: Object) -> Address:
    """The address of the content of a `bytes`."""
    return string + structs.BYTES_CONTENT


@helper
def _may_count(value: Object) -> None:
    require(_has_gil() != 0, "a reference is counted without the GIL")
    if value and not structs.IS_FREE_THREADED_BUILD:
        # Python's allocator links a freed block into a list through its first word.
        count = words(value + structs.REFERENCE_COUNT)[0]
        is_immortal = c_ints(value + structs.REFERENCE_COUNT)[0] < 0 and _HAS_IMMORTALS
        require(0 < count < 1 << 32 or is_immortal, "a reference outlives its object")


@helper
def retained(value: Object) -> Object:
    if ASSERTS:
        _may_count(value)
    if _COUNTS_IN_PLACE and value and c_ints(value + structs.REFERENCE_COUNT)[0] > 0:
        words(value + structs.REFERENCE_COUNT)[0] += 1
    elif value:
        _retain(value)
    return value


@helper
def release(value: Object) -> None:
    if ASSERTS:
        _may_count(value)
    if _COUNTS_IN_PLACE and value and c_ints(value + structs.REFERENCE_COUNT)[0] > 1:
        words(value + structs.REFERENCE_COUNT)[0] -= 1
    elif value:
        _release(value)


@helper
def call_with(function: Object, count: int, first: Object, second: Object) -> Object:
    arguments = stack_bytes(2 * WORD)
    objects(arguments)[0], objects(arguments)[1] = first, second
    return call(function, arguments, count, NULL)


# The slots of our own classes, whose offsets the Runtime has taken from them


@helper
def array_slot(lazy: Object) -> Pointer[Object]:
    """A pointer to the `_array` of a lazy result."""
    return objects(lazy + runtime().lazy_array_offset)


@helper
def pending_slot(lazy: Object) -> Pointer[Object]:
    """A pointer to the `_pending` of a lazy result."""
    return objects(lazy + runtime().lazy_pending_offset)


@helper
def mesh_key(mesh: Object) -> Object:
    return objects(mesh + runtime().mesh_key_offset)[0]


# The fields of NumPy's PyArrayObject


@helper
def array_data(array: Object) -> Address:
    return addresses(array + structs.ARRAY_DATA)[0]


@helper
def array_ndim(array: Object) -> int:
    return c_ints(array + structs.ARRAY_NDIM)[0]


@helper
def shape_of(array: Object) -> Address:
    return addresses(array + structs.ARRAY_SHAPE)[0]


@helper
def array_shape(array: Object) -> Pointer[int]:
    return words(shape_of(array))


@helper
def array_strides(array: Object) -> Pointer[int]:
    return words(addresses(array + structs.ARRAY_STRIDES)[0])


@helper
def array_dtype(array: Object) -> Object:
    return objects(array + structs.ARRAY_DTYPE)[0]


@helper
def item_bytes(array: Object) -> int:
    return words(array_dtype(array) + structs.DTYPE_ITEM_BYTES)[0]


@helper
def bounds_of(array: Object) -> tuple[int, int]:
    """The range of addresses that it spans."""
    low = array_data(array)
    high = low + item_bytes(array)
    for axis in range(array_ndim(array)):
        if not array_shape(array)[axis]:
            return 0, 0
        reach = (array_shape(array)[axis] - 1) * array_strides(array)[axis]
        low, high = low + min(reach, 0), high + max(reach, 0)
    return low, high


@helper
def array_flags(array: Object) -> int:
    return c_ints(array + structs.ARRAY_FLAGS)[0]


@helper
def is_writable(array: Object) -> bool:
    return array_flags(array) & structs.WRITEABLE != 0


@helper
def is_c_ordered(array: Object) -> bool:
    return array_flags(array) & structs.C_CONTIGUOUS != 0


@helper
def data_of(arrays: Object, index: int) -> Address:
    """The address of the first element of `arrays[index]`, given a tuple of ndarrays."""
    if ASSERTS:
        require(0 <= index < size_of(arrays), "an index is beyond its tuple")
    return array_data(items_of(arrays)[index])


@helper
def length_of(arrays: Object, index: int) -> int:
    return array_shape(items_of(arrays)[index])[0]


@helper
def is_unshared(value: Object) -> bool:
    """Whether there is just one reference to it."""
    if structs.IS_FREE_THREADED_BUILD:
        shared = words(value + structs.SHARED_COUNT)[0] >> structs.SHARED_COUNT_SHIFT
        return c_ints(value + structs.OWNERS_COUNT)[0] + shared == 1
    return words(value + structs.REFERENCE_COUNT)[0] == 1


@helper
def is_text(value: Object) -> bool:
    return type_of(value) == str_type() or is_subtype(type_of(value), str_type()) != 0
