"""What a 64-bit word can stand for. Only mypy tells these apart: to Numba each is an int64.

A plain `int` is a count, an offset, a rank or a status. A kernel gets the other types from what
it reads, such as a field of a record or `addresses(table)[index]`, and so it needs no casts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, dataclass_transform, overload

Item = TypeVar("Item")

if TYPE_CHECKING:

    class Address(int):
        """That of some memory or of a native function. Tables hold it among their integers."""

        def __add__(self, nbytes: int, /) -> Address: ...
        def __sub__(self, nbytes: int, /) -> Address: ...
        def __and__(self, mask: int, /) -> Address: ...

    class Object:
        """A `PyObject *`. It is no `int`, so it cannot be passed as a count or as an Address."""

        def __init__(self, address: int, /) -> None: ...
        def __bool__(self) -> bool: ...
        def __add__(self, offset: int, /) -> Address:
            """The address of the field at that offset."""

    class Arrays(Object):
        """A kernel parameter that Python passes as a tuple of ndarrays, and not as a number."""

    @dataclass_transform()
    class WritableStruct(Sequence[int]):
        """A NamedTuple whose fields a kernel may assign to, where they lie in memory."""

        _fields: tuple[str, ...]

        def __len__(self) -> int: ...
        @overload
        def __getitem__(self, index: int, /) -> int: ...
        @overload
        def __getitem__(self, index: slice, /) -> Sequence[int]: ...
        def __getitem__(self, index: Any, /) -> Any: ...

else:
    Address = Object = Arrays = int
    WritableStruct = NamedTuple

#: No object. As the result of a function that makes one, it says that an exception has been set.
NULL = Object(0)
NO_ADDRESS = Address(0)


class Pointer(Protocol[Item]):
    """An Address that is indexed like an array, and whose bounds nothing checks."""

    def __getitem__(self, index: int, /) -> Item: ...
    def __setitem__(self, index: int, value: Item, /) -> None: ...
