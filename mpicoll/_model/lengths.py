"""Lengths that are operands of a plan, so that one plan serves calls of any size.

Code that describes or lowers a call is written for plain integers. Given Lengths in their place,
it leaves a record of its arithmetic, which native code repeats for each call. Wherever it lets a
Length decide something, the record requires later calls to decide alike. So a plan is never
wrong, but the fewer such decisions, the more calls it serves.
"""

from __future__ import annotations

import enum
import operator
import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np


class Operator(enum.IntEnum):
    ADD = 0
    SUBTRACT = 1
    MULTIPLY = 2
    DIVIDE = 3
    XOR = 4
    LESS = 5
    EQUAL = 6
    NARROW = 7  # from the bits of a float64 to those of the nearest float32
    REQUIRE = 8  # the plan serves a call only if the two values are equal


def _narrowed(bits: int, _: int) -> int:
    return int(np.int64(bits).view(np.float64).astype(np.float32).view(np.uint32))


_FUNCTIONS: tuple[Callable[[int, int], int], ...] = (
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.xor),
    *(operator.lt, operator.eq, _narrowed, operator.eq),
)
_HIGH_HALF_OF_FLOAT32_MAX = 0x47EFFFFF
# How a Length appears in a text: the number of its Formulas, and its own.
_MARKER = re.compile("\0(\\d+) (\\d+)\0")
_by_id: weakref.WeakValueDictionary[int, Formulas] = weakref.WeakValueDictionary()


def wrapped(number: Any) -> Any:
    """As 64-bit arithmetic gives it. Digests overflow, and must do so alike everywhere."""
    return number if isinstance(number, Length) else (number + 2**63) % 2**64 - 2**63


class Formulas:
    """Straight-line arithmetic on numbered values, of which the first are the operands."""

    def __init__(self, operands: Sequence[int], is_fixed: bool = False) -> None:
        #: If so, only these very operands meet them.
        self.is_fixed = is_fixed
        self.values = list(operands)  # those of the call that is being planned
        self.operands = [Length(self, index) for index in range(len(operands))]
        self.lines: list[tuple[int, int, int, int]] = []  # operator, result, left, right
        self._known: dict[object, Length] = {}
        _by_id[id(self)] = self

    def apply(self, kind: Operator, left: Any, right: Any) -> Length:
        key = (kind, self._index_of(left), self._index_of(right))
        if key not in self._known:
            value = _FUNCTIONS[kind](self.values[key[1]], self.values[key[2]])
            self._known[key] = self._add(value)
            self.lines.append((kind, self._known[key].index, *key[1:]))
        return self._known[key]

    def evaluate(self, operands: Sequence[int]) -> list[int]:
        """All values, for another call that the plan serves."""
        values = [*operands, *self.values[len(operands) :]]
        for kind, result, left, right in self.lines:
            values[result] = wrapped(_FUNCTIONS[kind](values[left], values[right]))
        return values

    def _index_of(self, value: Any) -> int:
        if isinstance(value, Length):
            return value.index
        if value not in self._known:
            self._known[value] = self._add(value)
        return self._known[value].index

    def _add(self, value: int) -> Length:
        self.values.append(wrapped(value))
        return Length(self, len(self.values) - 1)


def _method(kind: Operator, reflected: bool = False, neutral: int | None = None) -> Any:
    def method(self: Length, other: Any) -> Any:
        if not isinstance(other, int | Length):
            return NotImplemented
        if type(other) is int and other == neutral:
            return self
        if type(other) is int and other == 0 and kind is Operator.MULTIPLY:
            return 0
        if other is self and kind is Operator.EQUAL:
            return True
        left, right = (other, self) if reflected else (self, other)
        if kind is Operator.DIVIDE and not right:
            raise ZeroDivisionError
        return self.formulas.apply(kind, left, right)

    return method


class Length:
    """An integer that may differ from call to call. A comparison gives a Length of 0 or 1."""

    __slots__ = ("formulas", "index")

    def __init__(self, formulas: Formulas, index: int) -> None:
        self.formulas, self.index = formulas, index

    __add__ = __radd__ = _method(Operator.ADD, neutral=0)
    __mul__ = __rmul__ = _method(Operator.MULTIPLY, neutral=1)
    __xor__ = __rxor__ = _method(Operator.XOR, neutral=0)
    __sub__, __rsub__ = _method(Operator.SUBTRACT, neutral=0), _method(Operator.SUBTRACT, True)
    __floordiv__ = _method(Operator.DIVIDE, neutral=1)
    __rfloordiv__ = _method(Operator.DIVIDE, True)
    __lt__, __gt__ = _method(Operator.LESS), _method(Operator.LESS, True)
    __eq__ = _method(Operator.EQUAL)

    def __ne__(self, other: Any) -> Any:
        return 1 - (self == other)

    def __le__(self, other: Any) -> Any:
        return 1 - (self > other)

    def __ge__(self, other: Any) -> Any:
        return 1 - (self < other)

    def __neg__(self) -> Any:
        return 0 - self

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __index__(self) -> int:
        """The plan then serves only calls in which it has this value."""
        value = self.formulas.values[self.index]
        self.formulas.apply(Operator.REQUIRE, self, value)
        return value

    def __bool__(self) -> bool:
        return not operator.index(self == 0)

    def __hash__(self) -> int:
        return hash(operator.index(self))

    def __repr__(self) -> str:
        return f"\0{id(self.formulas)} {self.index}\0"


class Float(NamedTuple):
    """A float that may differ from call to call, as the two halves of its bits."""

    high: Any
    low: Any

    def pinned(self) -> float:
        return float(np.int64(int(self.high) * 2**32 + int(self.low)).view(np.float64))

    def bits(self, dtype: np.dtype[Any]) -> Any:
        """None unless the dtype is sure to hold it."""
        whole = self.high * 2**32 + self.low
        if dtype == np.float32 and self.high % 2**31 < _HIGH_HALF_OF_FLOAT32_MAX:
            return whole.formulas.apply(Operator.NARROW, whole, 0)
        return whole if dtype == np.float64 else None


def is_always(condition: Any) -> bool:
    """Whether it holds for every call. For shortcuts, which a plan may as well do without."""
    return not isinstance(condition, Length) and bool(condition)


def current(value: Any) -> int:
    """As it is in the call that is being planned. Nothing then requires that of later calls."""
    return value.formulas.values[value.index] if isinstance(value, Length) else int(value)


def any_of(conditions: Iterable[Any]) -> bool:
    """Like `any`, as one decision."""
    return bool(sum(conditions))


def all_equal(lengths: Sequence[int]) -> bool:
    return not any_of(length != lengths[0] for length in lengths)


def larger(first: int, second: int) -> int:
    """Like `max`, with no decision."""
    return first + (second - first) * (second > first)


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def pieces_of(text: str) -> list[Any]:
    """The plain texts, with the Lengths that were printed between them."""
    parts: list[Any] = _MARKER.split(text)
    for at in range(1, len(parts), 3):
        parts[at + 1] = Length(_by_id[int(parts[at])], int(parts[at + 1]))
    del parts[1::3]
    return parts


def resolved(value: Any, values: Sequence[int]) -> Any:
    """A number, text or tuple as it is in the call whose Formulas have these values."""
    if type(value) is str:
        return _MARKER.sub(lambda marker: str(values[int(marker[2])]), value)
    if type(value) is Float:
        return Float(*resolved(tuple(value), values)).pinned()
    if type(value) is tuple:
        return tuple([resolved(entry, values) for entry in value])
    if hasattr(value, "resolved"):
        return value.resolved(values)
    return values[value.index] if isinstance(value, Length) else value
