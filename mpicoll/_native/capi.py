"""The calls into Python's and NumPy's C interfaces that turn kernels into Python objects."""

from __future__ import annotations

import ctypes
import importlib
import inspect
import struct
from collections.abc import Callable
from ctypes import c_ssize_t, c_void_p, py_object
from typing import Any

from mpicoll._native.word_types import Address

_METH_FASTCALL, _METH_KEYWORDS = 0x80, 0x2
NB_FLOAT, TP_FINALIZE = 11, 80  # the numbers of those slots
_TPFLAGS_BASETYPE = 1 << 10
_MEMBER_KINDS = {py_object: 6, ctypes.c_int64: 17}  # T_OBJECT and T_LONGLONG


def keep_forever(value: Any) -> Any:
    ctypes.pythonapi.Py_IncRef(py_object(value))
    return value


def lasting_structure(layout: str, *fields: int | str) -> int:
    """The address of a lasting C structure. A text stands for a pointer to it."""
    values = [_address_of_lasting(x.encode()) if isinstance(x, str) else x for x in fields]
    return _address_of_lasting(struct.pack(layout, *values))


def _address_of_lasting(content: bytes) -> int:
    address: int = _call("PyBytes_AsString", id(keep_forever(content)), result=c_void_p)
    return address


def _call(name: str, *arguments: int, result: Any = py_object) -> Any:
    function = ctypes.pythonapi[name]  # unlike the attribute, this is ours alone
    function.restype = result
    return function(*map(c_void_p, arguments))


def _method_definition(name: str, address: int) -> int:
    return lasting_structure("PPiP", name, address, _METH_FASTCALL, 0)


def builtin(name: str, address: int, bound_to: object = None) -> Any:
    """Native `function(bound_to or NULL, arguments, count)`, at a tenth of a ctypes call's cost."""
    first = 0 if bound_to is None else id(bound_to)
    return _call("PyCFunction_NewEx", _method_definition(name, address), first, 0)


def add_method(owner: type, name: str, address: int) -> None:
    setattr(owner, name, _call("PyDescr_NewMethod", id(owner), _method_definition(name, address)))


def replace_method(owner: type, method: Callable[..., Any], address: int) -> None:
    """Native `function(self, arguments, count, keywords)`, with the help of `method`."""
    _, *parameters = inspect.signature(method).parameters.values()
    listed = ", ".join(str(x.replace(annotation=x.empty)) for x in parameters)
    text = f"{method.__name__}($self, /, {listed})\n--\n\n{method.__doc__ or ''}"
    flags = _METH_FASTCALL | _METH_KEYWORDS
    definition = lasting_structure("PPiP", method.__name__, address, flags, text)
    setattr(owner, method.__name__, _call("PyDescr_NewMethod", id(owner), definition))


def slot_of(owner: type, slot: int) -> Address:
    """The C function by which Python calls one of a class's special methods."""
    return Address(_call("PyType_GetSlot", id(owner), slot, result=c_void_p))


def replace_slot(owner: type, slot: int, address: int) -> None:
    """The special method itself stays as it is, since torch.compile must find Python there."""
    words = (c_void_p * (type.__basicsize__ // ctypes.sizeof(c_void_p))).from_address(id(owner))
    words[list(words).index(slot_of(owner, slot))] = address


def type_with_room(nbytes: int) -> type:
    """A base class whose instances have so many bytes that Python does not interpret."""
    size, no_slots = object.__basicsize__ + nbytes, lasting_structure("iP", 0, 0)
    spec = lasting_structure("PiiIP", "mpicoll.Words", size, 0, _TPFLAGS_BASETYPE, no_slots)
    made: type = _call("PyType_FromSpec", spec)
    return made


def add_member(owner: type, name: str, kind: Any, offset: int) -> None:
    definition = lasting_structure("PiniP", name, _MEMBER_KINDS[kind], offset, 0, 0)
    setattr(owner, name, _call("PyDescr_NewMember", id(owner), definition))


def numpy_function(index: int) -> Address:
    """The address of an entry of NumPy's C interface, whose numbering never changes."""
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    table = _call("PyCapsule_GetPointer", id(capsule), 0, result=c_void_p)
    return Address(c_ssize_t.from_address(table + index * ctypes.sizeof(c_void_p)).value)
