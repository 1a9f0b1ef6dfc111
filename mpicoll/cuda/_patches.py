"""Two parts of CuPy that know only its own arrays, and have no hook for a lazy result."""

from __future__ import annotations

import ctypes
import functools
import types
from typing import Any

from mpicoll._arrays.lazy import wait_tensor
from mpicoll._diagnosis import reports
from mpicoll._native.layout import WORD
from mpicoll.cuda._device import cupy
from mpicoll.cuda._tensor import AsyncCudaTensor

_IMMUTABLE_TYPE = 1 << 8  # among the flags of a type


def apply() -> None:
    """A release of CuPy that one of them does not fit loses only that convenience."""
    for patch, name in (
        (_let_raw_kernels_wait, "RawKernel"),
        (_let_array_module_see_results, "get_array_module"),
    ):
        try:
            patch()
        except Exception as error:
            reports.say(
                f"warning: with CuPy {cupy.__version__}, cupy.{name} takes no lazy results "
                f"({error!r}); pass it result.wait()"
            )


def _let_raw_kernels_wait() -> None:
    kind, launch = cupy.RawKernel, cupy.RawKernel.__call__

    @functools.wraps(launch)
    def launch_with_results(self: Any, grid: Any, block: Any, args: Any, **options: Any) -> Any:
        try:
            return launch(self, grid, block, args, **options)
        except TypeError:  # it looks at all arguments before it launches
            if not any(isinstance(x, AsyncCudaTensor) for x in args):
                raise
        return launch(self, grid, block, tuple(map(wait_tensor, args)), **options)

    # Python lets nobody set an attribute of an immutable type.
    words = (ctypes.c_ulong * (type.__basicsize__ // WORD)).from_address(id(kind))
    place, immutable = list(words).index(kind.__flags__), kind.__flags__ & _IMMUTABLE_TYPE
    words[place] &= ~immutable
    try:
        kind.__call__ = launch_with_results
    finally:
        words[place] |= immutable


def _let_array_module_see_results() -> None:
    """The function is changed in place, since programs may have imported it by name."""
    function = cupy.get_array_module
    original = types.FunctionType(function.__code__, function.__globals__)

    def get_array_module(*args: Any, _original: Any, _lazy: Any) -> Any:
        return _original(*[x._array if isinstance(x, _lazy) else x for x in args])

    function.__code__ = get_array_module.__code__  # which fails, if at all, before any change
    function.__kwdefaults__ = {"_original": original, "_lazy": AsyncCudaTensor}
