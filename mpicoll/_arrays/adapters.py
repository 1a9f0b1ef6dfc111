"""Which inputs the collectives take, and which library handles each."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Sequence
from typing import Any, Protocol, cast

import numpy as np

from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls.request import Request
from mpicoll._config import Config

_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged


class ArrayLibrary(Protocol):
    """A module that serves arrays other than NumPy's. It is imported when one is first passed."""

    def as_array(self, value: Any) -> Any:
        """`value` as the library's own array type, without a copy."""

    def launch_all(
        self, name: str, requests: Sequence[Request], group: Any, tag: str, config: Config | None
    ) -> list[Any]:
        """Like `launch.launch_all`, for requests whose arrays are all the library's."""

    def to_host(self, call: str, array: Any) -> np.ndarray:
        """The values of `array`, for the calls that compute on the host first."""

    def from_host(self, result: AsyncCollectiveTensor, like: Any) -> Any:
        """A lazy result of the library's kind, on the device of `like`."""


def library_of(value: Any) -> ArrayLibrary | None:
    """None stands for NumPy."""
    if isinstance(value, np.ndarray | np.generic | int | float | list):
        return None
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return cast(ArrayLibrary, importlib.import_module("mpicoll.torch._library"))
    if hasattr(type(value), "__cuda_array_interface__") or _is_on_gpu(value):
        return cast(ArrayLibrary, importlib.import_module("mpicoll.cuda._library"))
    return None


def _is_on_gpu(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICES
    return hasattr(value, "__cuda_array_interface__")


def as_array(call: str, value: Any, name: str = "the input") -> tuple[Any, ArrayLibrary | None]:
    """An array and its library. A lazy result is awaited."""
    if isinstance(value, AsyncCollectiveTensor):
        value = value.wait()
    if type(value) is not np.ndarray:
        if library := library_of(value):
            return library.as_array(value), library
        if hasattr(value, "mask") and isinstance(value, np.ma.MaskedArray):
            raise TypeError(
                f"{call}: {name} is a masked array, whose mask would be lost; "
                "pass x.filled(value), or x.data and x.mask separately"
            )
        try:
            value = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{call}: {name} is not a rectangular array: {error}") from None
    if value.dtype.hasobject:
        raise TypeError(
            f"{call}: {name} holds Python objects (dtype {value.dtype}), which cannot be sent; "
            "convert it to a numeric, record or fixed-width string dtype"
        )
    return value, None


def on_host(call: str, value: Any, name: str = "the input") -> np.ndarray:
    array, library = as_array(call, value, name)
    return library.to_host(call, array) if library else cast(np.ndarray, array)


def like_input(result: AsyncCollectiveTensor, array: Any) -> Any:
    """A host result in the library of `array`, which came from `as_array`."""
    library = library_of(array)
    return library.from_host(result, array) if library else result


def array_list(call: str, name: str, values: Any) -> Sequence[Any]:
    if not isinstance(values, list | tuple):
        raise TypeError(
            f"{call}: {name} must be a list of arrays, not a {type(values).__name__}; "
            "put a single array in a list"
        )
    return values
