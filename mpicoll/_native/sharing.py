"""Making a class whose fields both Python and the kernels read and write.

A field that is annotated `int`, `Address` or `Object` is a raw 64-bit word, which a kernel may
touch without the GIL. Such an `Object` is borrowed, so something else must keep it alive.

A `Reference[T]` owns its object. Python sees a T there, or None while it is unset. A kernel sees
an `Object`, or NULL, and must itself retain what it stores and release what it replaces.
"""

from __future__ import annotations

import ctypes
import functools
from typing import TYPE_CHECKING, Any, Generic, Never, SupportsAbs, TypeVar, overload

from mpicoll._native import capi
from mpicoll._native.layout import WORD
from mpicoll._native.word_types import Object

Value = TypeVar("Value")
Outline = TypeVar("Outline", bound=type)

#: The words with which every object begins. The last is its type.
OBJECT_HEAD = tuple(f"head{index}" for index in range(object.__basicsize__ // WORD))
_RAW = ("int", "Address", "Object")


class InPython:
    """To mypy, a `PlanRecord` is short for a `PlanRecord[InPython]`."""


class InKernel:
    """To mypy, a `PlanRecord[InKernel]` is a plan as a kernel sees it."""


if TYPE_CHECKING:
    import typing_extensions  # which mypy brings along. Python's TypeVar has defaults from 3.13.

    Side = typing_extensions.TypeVar("Side", default=InPython)
else:
    Side = TypeVar("Side")


class Record(Generic[Side]):
    """The base of an outline, which `shared` replaces."""


class Reference(Generic[Value]):
    """It only ever stands in annotations."""

    if TYPE_CHECKING:

        @overload
        def __get__(self, record: Record[InPython], owner: type, /) -> Value: ...
        @overload
        def __get__(self, record: Record[InKernel], owner: type, /) -> Object: ...
        def __get__(self, record: Any, owner: type, /) -> Any: ...

        # No value is a `SupportsAbs[Never]`, but a number resembles one. That makes mypy hold a
        # kernel's number against this overload, where a `Reference[Any]` would pass the next.
        @overload
        def __set__(
            self, record: Record[InKernel], value: Object | SupportsAbs[Never], /
        ) -> None: ...
        @overload
        def __set__(self, record: Record[InPython], value: Value, /) -> None: ...
        def __set__(self, record: Any, value: Any, /) -> None: ...


def shared(outline: Outline) -> Outline:
    """The class that has the annotated fields of `outline`, each at a known offset."""
    kinds = outline.__annotations__
    numbers = [name for name in kinds if kinds[name] in _RAW]
    references = sorted(kinds.keys() - numbers)  # as Python lays out slots
    fields = (*OBJECT_HEAD, *numbers, *references)
    base = capi.type_with_room(len(numbers) * WORD)
    record: Any = type(outline.__name__, (base,), {"__slots__": references, "_fields": fields})
    for name in kinds:
        kind = ctypes.c_int64 if name in numbers else ctypes.py_object
        capi.add_member(record, name, kind, fields.index(name) * WORD)
    return record  # type: ignore[no-any-return]


def copy_record(source: Any, target: Any) -> None:
    """A shallow copy of the fields and other attributes, into an object of the same class."""
    offset, words, references = _layout_of(source.__class__)
    words.from_address(id(target) + offset).raw = words.from_address(id(source) + offset).raw
    for name in references:
        if (value := getattr(source, name)) is not None:  # to a kernel, None is not unset
            setattr(target, name, value)
    target.__dict__ = source.__dict__.copy()


@functools.cache
def _layout_of(kind: Any) -> tuple[int, Any, list[str]]:
    """Where its raw words begin, a ctypes array that covers them, and its other fields."""
    (record,) = (base for base in kind.__mro__ if "_fields" in vars(base))
    count = len(record._fields) - len(OBJECT_HEAD) - len(record.__slots__)
    return len(OBJECT_HEAD) * WORD, ctypes.c_char * (count * WORD), record.__slots__
