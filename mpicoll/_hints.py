"""Stand-ins for the names in _hints.pyi, which type checkers read in place of this file."""

from typing import Any, TypeVar

ArrayT = TypeVar("ArrayT")
ArrayT_co = TypeVar("ArrayT_co", covariant=True)
ObjectT = TypeVar("ObjectT")
PlainT = TypeVar("PlainT")
ResultT_co = TypeVar("ResultT_co", covariant=True)

Input = InputOfAnyDtype = ArrayOfAnyDtype = ArrayT | Any
Array = Integers = LazyTensor = TorchGroup = TorchMesh = TorchOp = TorchTensor = Any


class ArrayMembers:
    def __class_getitem__(cls, _: object) -> type:
        """As a base class it vanishes, since each base would add to the time to free a result."""
        return object
