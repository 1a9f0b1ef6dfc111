"""The CUDA context for threads that call MPI. It needs no CuPy, and loads no driver.

Any MPI call may advance a transfer of device memory. In a thread without a context, Open MPI
then crashes (its issue 627), or turns CUDA IPC off for the whole process.
"""

from __future__ import annotations

import ctypes
import os

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED

#: That of the GPU which the rank has bound, or on which it last planned a call.
chosen = 0


def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)


def of_rank() -> int:
    """The chosen one, or else this thread's. 0 if there is none."""
    context = ctypes.c_void_p(chosen)
    if not chosen:
        try:
            _driver().cuCtxGetCurrent(ctypes.byref(context))
        except OSError:  # nothing in the process uses CUDA
            return 0
    return context.value or 0


def primary(device: int) -> int:
    """The one that CuPy and PyTorch use on that GPU."""
    context = ctypes.c_void_p()
    if error := _driver().cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        raise RuntimeError(f"GPU {device} cannot be used: CUDA's driver gives error {error}")
    return context.value or 0


def adopt(context: int) -> None:
    """For a thread of ours, before its first MPI call."""
    if context:
        _driver().cuCtxSetCurrent(ctypes.c_void_p(context))
        # Or its test of an event would spoil a CUDA graph that another thread is capturing.
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_RELAXED)))


def function_address(name: str) -> int:
    return ctypes.cast(getattr(_driver(), name), ctypes.c_void_p).value or 0


def error_name(error: int) -> str:
    name = ctypes.c_char_p()
    _driver().cuGetErrorName(error, ctypes.byref(name))
    return name.value.decode() if name.value else f"error {error}"
