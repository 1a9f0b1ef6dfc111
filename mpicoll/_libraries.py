"""Numba and CuPy. The module that serves each is imported when it is first needed."""

from __future__ import annotations

import importlib
import sys
from typing import Any

from mpicoll._arrays import adapters
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls.bound import BoundCall
from mpicoll._groups.mesh import DeviceMesh
from mpicoll._groups.process_group import ProcessGroup

_COMPILED = "mpicoll._compiled"
_DLPACK_CPU = 1
_DLPACK_CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged


def _is_on_gpu(value: Any) -> bool:
    """It asks the array and not its class, since one of JAX's may lie on either side."""
    try:
        device = value.__dlpack_device__()[0]
    except (AttributeError, BufferError):  # the latter if it is spread over several devices
        device = None
    if device == _DLPACK_CPU:
        return False
    return device in _DLPACK_CUDA_DEVICES or hasattr(value, "__cuda_array_interface__")


def _numba_type(function: str) -> property:
    def get(value: Any) -> Any:
        module = sys.modules.get(_COMPILED) or importlib.import_module(_COMPILED)
        return getattr(module, function)(value)

    return property(get)


def register() -> None:
    for owner, function in (
        (AsyncCollectiveTensor, "type_of_lazy"),
        (BoundCall, "type_of_bound_call"),
        (DeviceMesh, "type_of_group"),
        (ProcessGroup, "type_of_group"),
    ):
        owner._numba_type_ = _numba_type(function)  # type: ignore[union-attr]
    adapters.modules[_is_on_gpu] = "mpicoll.cuda._library"
