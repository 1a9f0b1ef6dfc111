"""What a caller's function computes, as far as its code and the values that it reads tell."""

from __future__ import annotations

import functools
import hashlib
import itertools
import numbers
import sys
import types
import zlib
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

_LIBRARIES = {"numpy", "numba", *sys.stdlib_module_names}


def frozen(function: Any) -> types.FunctionType:
    """A copy that keeps the globals that it reads, and its closure, as they are now."""
    plain = getattr(function, "py_func", function)
    names, cells = _names_in(plain.__code__), plain.__closure__ or ()
    copies = tuple(types.CellType(_snapshot(cell.cell_contents, names, ())) for cell in cells)
    read = _snapshots(plain.__globals__, names, ())
    return types.FunctionType(plain.__code__, read, plain.__name__, plain.__defaults__, copies)


def _snapshots(scope: dict[str, Any], names: list[str], within: tuple[Any, ...]) -> dict[str, Any]:
    kept = [name for name in ("__builtins__", "__name__", *names) if name in scope]
    return {name: _snapshot(scope[name], names, within) for name in kept}


def _snapshot(value: Any, names: list[str], within: tuple[Any, ...]) -> Any:
    """Numba reads arrays and the attributes of modules only when it compiles, which is later."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if _is_programs_module(value) and value not in within:
        twin = types.ModuleType(value.__name__)
        vars(twin).update(_snapshots(vars(value), names, (*within, value)))
        if "__getattr__" in vars(value):
            vars(twin)["__getattr__"] = functools.partial(getattr, value)
        return twin
    return value


def _is_programs_module(value: Any) -> bool:
    """As opposed to those that Numba knows by their identity, and whose values stay the same."""
    return type(value) is types.ModuleType and value.__name__.partition(".")[0] not in _LIBRARIES


def _names_in(code: types.CodeType) -> list[str]:
    """Of the globals and attributes that it or its inner functions use."""
    inner = (_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return [*code.co_names, *itertools.chain.from_iterable(inner)]


def identity(function: Any) -> Hashable:
    """Equal for two functions of this process only if Numba would compile them alike."""
    plain = getattr(function, "py_func", function)
    cells = [cell.cell_contents for cell in plain.__closure__ or ()]
    names = _names_in(plain.__code__)
    read = (*map(plain.__globals__.get, names), *cells, plain.__defaults__)
    return plain.__name__, plain.__code__, _state(read, names, ())


def _state(value: Any, names: list[str], within: tuple[Any, ...]) -> Hashable:
    if isinstance(value, tuple):
        return _Same(type(value)), tuple([_state(entry, names, within) for entry in value])
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, hashlib.sha256(value.tobytes()).digest()
    if type(value) in (bool, int, str, bytes, type(None)):
        return type(value).__name__, value
    if type(value) in (float, complex):
        return repr(value)  # which tells the zeros apart, and takes NaN for itself
    if _is_programs_module(value) and value not in within:
        attributes = tuple(map(vars(value).get, names))
        return value, _state(attributes, names, (*within, value))
    return _Same(value)


class _Same:
    """A key that stands for one object, and keeps its address from being reused."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other._value is self._value

    def __hash__(self) -> int:
        return id(self._value)


def digest(function: Any) -> str:
    """Equal on ranks that have the same function, wherever its source lies."""
    return f"{zlib.crc32(b' '.join(_pieces(function, set()))):08x}"


def _pieces(value: Any, seen: set[int]) -> Iterator[bytes]:
    value = getattr(value, "py_func", value)
    parts: Any = ()
    if isinstance(value, types.FunctionType) and id(value) not in seen:
        seen.add(id(value))
        code, cells = value.__code__, value.__closure__ or ()
        read = [value.__globals__.get(name) for name in _names_in(code)]
        parts = code, *read, *(cell.cell_contents for cell in cells), value.__defaults__
    elif isinstance(value, types.CodeType):
        parts = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, tuple):
        parts = value
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield value.tobytes()
    elif isinstance(value, numbers.Number | np.generic | str | bytes):
        yield repr(value).encode()
    for part in parts:
        yield from _pieces(part, seen)
