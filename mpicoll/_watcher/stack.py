"""Finding whether a thread of another process is inside MPI.

A rank that waits in MPI keeps its core as busy as one that computes. Only the place where it runs
tells them apart. This reads that place as a sampling profiler does, and changes nothing.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
from collections.abc import Iterator
from pathlib import Path

_PTRACE_DETACH, _PTRACE_SEIZE, _PTRACE_INTERRUPT = 17, 0x4206, 0x4207
_WAIT_FOR_ANY_THREAD = 0x40000000  # __WALL
_SAMPLES = 5
_STACK_BYTES = 2048

#: MPI, and the libraries in which it waits for the network or the launcher.
_OF_MPI = re.compile(
    r"lib(mpi|open-pal|open-rte|pmi|fabric|uc[cmpst]|psm|ibverbs|mlx|cxi|event|hcoll)|mca_|.*-fi\."
)
#: Everybody sleeps and yields through these, so what counts is their caller.
_OF_SYSTEM = re.compile(r"lib(c|pthread)[.-]|\[vdso\]")

_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = (ctypes.c_long,) * 4


def is_in_mpi(thread: int) -> bool:
    """False also if the system does not let us look, so that the rank is given the time."""
    try:
        libraries = _code_of(thread)
        places = [_innermost_library(thread, libraries) for _ in range(_SAMPLES)]
    except (OSError, ValueError):
        return False
    return sum(bool(_OF_MPI.match(place)) for place in places) > _SAMPLES // 2


def _code_of(thread: int) -> list[tuple[range, str]]:
    """The addresses of each library's code, with the name of its file."""
    maps = Path(f"/proc/{thread}/maps").read_text(errors="replace")
    return [
        (range(int(start, 16), int(end, 16)), os.path.basename(path.strip()))
        for start, end, path in re.findall(r"(?m)^(\w+)-(\w+) ..x. \S+ \S+ \S+(.*)$", maps)
    ]


def _innermost_library(thread: int, libraries: list[tuple[range, str]]) -> str:
    names = (name for at in _addresses(thread) for code, name in libraries if at in code)
    return next((name for name in names if not _OF_SYSTEM.match(name)), "")


def _addresses(thread: int) -> list[int]:
    """The program counter, and then the top of the stack, which holds return addresses."""
    with contextlib.ExitStack() as stack:
        # Linux shows these two registers only for a thread that is not running.
        registers = Path(f"/proc/{thread}/syscall")
        if (text := registers.read_text()).startswith("running"):
            stack.enter_context(_paused(thread))
            text = registers.read_text()
        stack_pointer, counter = (int(word, 16) for word in text.split()[-2:])
        memory = stack.enter_context(open(f"/proc/{thread}/mem", "rb", buffering=0))
        top = os.pread(memory.fileno(), _STACK_BYTES, stack_pointer)
    return [counter, *memoryview(top).cast("Q")]


@contextlib.contextmanager
def _paused(thread: int) -> Iterator[None]:
    if _libc.ptrace(_PTRACE_SEIZE, thread, 0, 0):
        raise OSError(ctypes.get_errno(), "the thread cannot be traced")
    _libc.ptrace(_PTRACE_INTERRUPT, thread, 0, 0)
    status = os.waitpid(thread, _WAIT_FOR_ANY_THREAD)[1]
    # It may have stopped for a signal first, which it must still get.
    signum = os.WSTOPSIG(status) if os.WIFSTOPPED(status) and not status >> 16 else 0
    try:
        yield
    finally:
        _libc.ptrace(_PTRACE_DETACH, thread, 0, signum)
