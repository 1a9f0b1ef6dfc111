"""`mpi4py.MPI`, imported on first use because importing it starts MPI."""

from __future__ import annotations

import ctypes
import functools
import importlib
import sys
from typing import TYPE_CHECKING, Any

__all__ = ["MPI", "function_address", "is_imported", "is_running", "library"]


class _LazyModule:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not is_imported():
            raise AttributeError(name)  # introspection must not start MPI
        value = getattr(importlib.import_module("mpi4py.MPI"), name)
        setattr(self, name, value)
        return value


if TYPE_CHECKING:
    from mpi4py import MPI
else:
    MPI = _LazyModule()


def is_imported() -> bool:
    return "mpi4py.MPI" in sys.modules


def is_running() -> bool:
    """Whether MPI calls are allowed now. Asking does not start MPI."""
    return is_imported() and MPI.Is_initialized() and not MPI.Is_finalized()


@functools.cache
def library() -> ctypes.CDLL:
    """The C library that mpi4py is linked to."""
    return ctypes.CDLL(importlib.import_module("mpi4py.MPI").__file__)


@functools.cache
def function_address(name: str) -> int:
    """As the loader finds it for mpi4py, where a profiler that is preloaded comes first."""
    own = getattr(library(), name)
    return ctypes.cast(getattr(ctypes.CDLL(None), name, own), ctypes.c_void_p).value or 0
