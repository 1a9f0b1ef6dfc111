"""Which inputs the collectives take, and which library handles each."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import numpy as np

from mpicoll import _mpi
from mpicoll._arrays.lazy import AsyncCollectiveTensor, is_lazy
from mpicoll._arrays.meaning import plain_array
from mpicoll._mpi import MPI


class ArrayLibrary(Protocol):
    """A module that serves arrays other than NumPy's. It is imported when one is first passed.

    One whose memory the host cannot touch has `launch_on_device` in the place of `launch`,
    `writable` and `in_out`, and gets every call. It also has `exchange`.
    """

    def as_array(self, value: Any) -> Any:
        """`value` as the library's own array type, without a copy."""

    def launch(
        self,
        name: str,
        parts: Any,
        arrays: Any,
        premultiplier: Any,
        group: Any,
        tag: str,
        config: Any,
    ) -> list[Any]:
        """Like `entry.launch_parts`, for the library's arrays."""

    def check_startable(self, call: str, array: Any) -> None:
        """Raise what `launch` would for the caller's stream, before a call's first round."""

    def to_host(self, call: str, array: Any) -> np.ndarray:
        """The values of `array`, for the calls that compute on the host first."""

    def from_host(self, result: AsyncCollectiveTensor, like: Any) -> Any:
        """A lazy result of the library's kind, on the device of `like`."""

    def writable(self, call: str, out: Any, name: str) -> np.ndarray:
        """The memory of the caller's `out`, or of a bound input."""

    def in_out(self, result: AsyncCollectiveTensor, out: Any) -> Any:
        """A lazy result of the library's kind, whose wait gives `out`."""


#: The name of each adapter's module, by the function that recognises its arrays.
modules: dict[Callable[[Any], bool], str] = {}
#: By the type of its first input, `shortcut(*arguments of entry.launch)` makes a call that has a
#: plan. It gives None for any other.
shortcuts: dict[type, Callable[..., Any]] = {}
_NUMPYS = (np.ndarray, np.generic, int, float, list)


def library_of(value: Any) -> ArrayLibrary | None:
    """None stands for NumPy."""
    if not isinstance(value, _NUMPYS):
        for recognises, name in modules.items():
            if recognises(value):
                return cast(ArrayLibrary, importlib.import_module(name))
    return None


def as_array(call: str, value: Any, name: str = "the input") -> tuple[Any, ArrayLibrary | None]:
    """An array and its library. A lazy result is awaited."""
    if type(value) is not np.ndarray:
        if is_lazy(value):
            value = value.wait()
        if library := library_of(value):
            return library.as_array(value), library
        if value is None or isinstance(value, set | frozenset) or _is_mpi_marker(value):
            raise TypeError(f"{call}: {name} is {_instead_of(value, call)}")
        value = plain_array(call, value, name)
    if value.dtype.hasobject:
        raise TypeError(
            f"{call}: {name} holds Python objects (dtype {value.dtype}), which cannot be sent; "
            "convert it to a numeric, record or fixed-width string dtype, or use a call on "
            "objects, such as all_gather_object or broadcast_object"
        )
    return value, None


def _is_mpi_marker(value: Any) -> bool:
    """NumPy would take either for an empty buffer."""
    return _mpi.is_imported() and (value is MPI.IN_PLACE or value is MPI.BOTTOM)


def _instead_of(value: Any, call: str) -> str:
    if _is_mpi_marker(value):
        marker = "MPI.IN_PLACE" if value is MPI.IN_PLACE else "MPI.BOTTOM"
        return f"{marker}; pass the array x itself, and out=x to get the result in its place"
    if value is not None:
        return "a set, which has no order; pass sorted() of it"
    fix = "; with shape='auto', only src needs one" * (call in ("broadcast", "scatter"))
    return f"None, but must be an array or a number{fix}"


def on_host(call: str, value: Any, name: str = "the input") -> np.ndarray:
    host = np.asarray(value) if type(value) in (int, float) else value
    if type(host) is np.ndarray and not host.dtype.hasobject:
        return host
    array, library = as_array(call, value, name)
    return library.to_host(call, array) if library else cast(np.ndarray, array)


def like_input(result: AsyncCollectiveTensor, array: Any) -> Any:
    """A host result in the library of `array`, which came from `as_array`."""
    library = None if type(array) is np.ndarray else library_of(array)
    return library.from_host(result, array) if library else result


#: A constant, since building it at each use would show in the time of a small call.
LIST_TYPES = (list, tuple)


def holds_arrays(values: Any) -> bool:
    """Any other list, such as one of numbers or of lists, is itself an array."""
    for value in values:
        if not getattr(value, "ndim", 0):
            return False
    return bool(values)


def array_list(call: str, name: str, values: Any) -> Sequence[Any]:
    if not isinstance(values, (list, tuple)):
        raise TypeError(
            f"{call}: {name} must be a list of arrays, not a {type(values).__name__}; "
            "put a single array in a list"
        )
    return values
