"""`mpi4py.MPI`, imported on first use because importing it starts MPI."""

from __future__ import annotations

import ctypes
import functools
import importlib
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

__all__ = ["MPI", "NoLibrary", "function_address", "is_imported", "is_running", "library"]

_NOT_NEWS = re.compile(r"cannot load MPI library|(.*/)?libmpi\.so[.\d]*: cannot open shared object")

#: Each is called before mpicoll imports mpi4py.MPI.
before_start: list[Callable[[], None]] = []
#: Of the functions that have been looked up, by address.
function_names: dict[int, str] = {}


class NoLibrary(RuntimeError, ImportError):
    """It is both of the errors that mpi4py gives for that."""


def _module() -> Any:
    for prepare in () if is_imported() else before_start:
        prepare()
    try:
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise NoLibrary(_advice(error)) from None


def _advice(error: Exception) -> str:
    """mpi4py lists every file that it tried, of which only one that exists is worth showing."""
    lines = str(error).splitlines() if isinstance(error, RuntimeError) else [f" {error}"]
    reasons = [line.strip() for line in lines if not _NOT_NEWS.match(line)]
    return "\n  ".join(
        (
            "mpi4py found no MPI library",
            *reasons,
            "on a cluster, load the site's MPI module; elsewhere, `pip install mpich`",
            "the MPICH of Debian and Ubuntu has a name that mpi4py does not try; for that, run",
            "  mkdir -p ~/mpich && ln -s /usr/lib/*/libmpich.so.12 ~/mpich/libmpi.so.12",
            "  export LD_LIBRARY_PATH=~/mpich${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}",
        )
    )


class _LazyModule:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and not is_imported():
            raise AttributeError(name)  # introspection must not start MPI
        value = getattr(_module(), name)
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
    return ctypes.CDLL(_module().__file__)


@functools.cache
def function_address(name: str) -> int:
    """As the loader finds it for mpi4py, where a profiler that is preloaded comes first."""
    own = getattr(library(), name)
    address = ctypes.cast(getattr(ctypes.CDLL(None), name, own), ctypes.c_void_p).value or 0
    function_names[address] = name
    return address
