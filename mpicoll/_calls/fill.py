"""The value with which shift and halo_exchange fill what lies beyond the edge."""

from __future__ import annotations

import numbers
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arrays.adapters import on_host
from mpicoll._calls.reduce_op import exact_cast, number_kind
from mpicoll._model.lengths import Float, Length, resolved
from mpicoll._model.pattern import Bits
from mpicoll._model.quoting import clipped, shown

_WIDEST_INTEGER = 14_000  # in bits; Python refuses to print one that is much wider


class Fill(NamedTuple):
    """A checked fill value, with its text for messages and compiled graphs."""

    value: Any
    text: str

    @property
    def _key(self) -> str:
        """NumPy's print options may shorten a text."""
        return repr(pickle.dumps(self.value))

    @classmethod
    def of(cls, call: str, value: Any) -> Fill:
        if type(value) not in (int, float, complex, bool, Float):
            if getattr(value, "shape", None) == ():
                value = on_host(call, value, "fill")[()]
                value = value.item() if isinstance(value, np.void) else value
            value = _hashable(call, value) if isinstance(value, tuple) else value
            if not isinstance(value, np.generic | numbers.Number | str | bytes | tuple):
                raise TypeError(f"{call}: fill={shown(value)} must be a single value")
        if type(value) is int and value.bit_length() > _WIDEST_INTEGER:
            raise TypeError(f"{call}: fill={shown(value)} must be a value that a dtype can hold")
        return cls(value, exact_text(value))

    def resolved(self, values: Sequence[int]) -> Fill:
        return Fill.of("", resolved(self.value, values)) if type(self.value) is Float else self

    def as_array(self, call: str, dtype: np.dtype[Any]) -> np.ndarray | Bits:
        value = self.value
        if type(value) is Float:
            if (bits := value.bits(dtype)) is not None:
                return Bits(bits, dtype.itemsize)
            value = value.pinned()
        if (fill := _holding(value, dtype)) is None or fill.ndim:
            text = clipped(self.text)
            raise TypeError(f"{call}: fill={text} must be a value that dtype {dtype} can hold")
        return fill


def exact_text(value: Any) -> str:
    return repr(value)


def _hashable(call: str, field: Any) -> Any:
    if isinstance(field, Length):
        return int(field)
    if hasattr(field, "__array__") and not isinstance(field, np.generic):
        field = on_host(call, field, "a field of fill")[()]
    if isinstance(field, tuple | list | np.ndarray):
        return tuple([_hashable(call, entry) for entry in field])
    return field


def _holding(value: Any, dtype: np.dtype[Any]) -> np.ndarray | None:
    """`value` as an array of `dtype`, or None if that would lose something."""
    if number_kind(dtype):
        return exact_cast(value, dtype, dtype)
    if type(value) is int and value == 0:
        return np.zeros((), dtype)
    try:
        held = np.array(value, dtype)
        if dtype.kind in "Mm" and np.isnat(held).all():  # without a unit, NumPy 2.5 would warn
            return held
        if dtype.names:
            fields = value if isinstance(value, tuple) else (value,) * len(dtype.names)
            pairs = zip(fields, dtype.names, strict=True)
            exact = all(_holding(field, dtype[name].base) is not None for field, name in pairs)
        elif dtype.kind == "m" and not isinstance(value, np.timedelta64):  # so many of its units
            exact = int(held.astype(np.int64)) == (int(value) if isinstance(value, str) else value)
        elif dtype.kind in "USMm":
            unlimited = np.array(value, dtype.kind + "8" * (dtype.kind in "Mm"))
            exact = np.array_equal(held, unlimited, equal_nan=dtype.kind in "Mm")
        else:
            exact = True
    except (TypeError, ValueError, OverflowError):
        return None
    return held if exact else None
