"""A stand-in for NVIDIA's driver, on which real CuPy and a CUDA-aware MPI run without a GPU.

It has two GPUs. The host cannot touch their memory, their streams run as late as CUDA allows,
and their kernels are interpreted. It says nothing about speed.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

_SOURCES = Path(__file__).parent
_VARIABLE = "MPICOLL_TEST_GPU"
IS_ACTIVE = os.environ.get(_VARIABLE) == "stand-in"


def environment(folder: Path) -> dict[str, str]:
    """Build it in `folder`, and give the settings with which a new process uses it."""
    folder.mkdir(parents=True, exist_ok=True)
    library, sources = folder / "libcuda.so.1", sorted(_SOURCES.glob("*.cpp"))
    changed = max(path.stat().st_mtime for path in (*sources, _SOURCES / "device.h"))
    if not library.exists() or library.stat().st_mtime < changed:
        whole = "".join(f'#include "{path}"\n#undef IN_CONTEXT\n' for path in sources)  # for speed
        options = ["-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-Wall"]
        command = ["g++", *options, f"-Wl,-soname,{library.name}", "-o", library, "-xc++", "-"]
        subprocess.run(command, input=whole, text=True, check=True)
    return {
        _VARIABLE: "stand-in",
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", folder),
        "PYTHONPATH": before("PYTHONPATH", _SOURCES / "site"),
        "CUPY_COMPILE_WITH_PTX": "1",
        "CUPY_ACCELERATORS": "",  # CUB has a CUDA runtime of its own
        "CUPY_CACHE_DIR": str(folder / "kernels"),
    }


def preloading(folder: Path) -> list[str]:
    """The start of a command in which PyTorch's own CUDA runtime gives way to the stand-in."""
    return ["env", f"LD_PRELOAD={folder / 'libcuda.so.1'}"]


def before(variable: str, folder: Path) -> str:
    return os.pathsep.join(filter(None, (str(folder), os.environ.get(variable))))


class Counters(ctypes.Structure):
    """What this process has done. Tests may reset them."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("synchronisations", "queries", "launches", "copies"),
            *("to_host", "to_device", "on_device"),  # bytes, by copies and by kernels
            "without_context",  # calls of the driver that failed for want of one
            "ipc_mappings",
            "contexts",  # a bit for each GPU that has one
            "allocated",  # bytes of device memory, whether freed since or not
            *("pinned", "most_pinned"),  # bytes from cudaHostAlloc: now, and at the peak
        )
    )


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def counters() -> Counters:
    pointer = ctypes.POINTER(Counters)()
    _library().standInCounters(ctypes.byref(pointer))
    return pointer.contents


def delay(stream: int, seconds: float) -> None:
    """Hold a stream up, as a long kernel would."""
    _library().standInDelay(ctypes.c_void_p(stream), ctypes.c_double(seconds))


@contextlib.contextmanager
def holding(stream: int) -> Iterator[None]:
    """Hold a stream up until the scope ends, or until the host blocks on it."""
    _library().standInHold(ctypes.c_void_p(stream))
    try:
        yield
    finally:
        _library().standInRelease()


def refuse_next_copy() -> None:
    _library().standInRefuseNextCopy()


def expose(is_exposed: bool) -> None:
    """Let the host touch device memory, so that any MPI can play one that always takes it."""
    _library().standInExpose(is_exposed)
