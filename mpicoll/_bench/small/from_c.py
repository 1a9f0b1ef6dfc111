"""MPI called from C: a loop over a table of functions and their arguments, which needs no mpi.h."""

from __future__ import annotations

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mpicoll._bench.case import Unavailable
from mpicoll._mpi import MPI, function_address

# On 64-bit Linux an int, a handle and a pointer each take one word, and a function ignores the
# words that it does not expect. MPI_Sendrecv has the most: twelve.
_ARGUMENTS = 12
_SOURCE = """
typedef unsigned long w;
typedef int function(w, w, w, w, w, w, w, w, w, w, w, w);

int repeat(const w (*calls)[13], long count, long repeats) {
    int errors = 0;
    while (repeats--)
        for (const w (*call)[13] = calls; call < calls + count; call++) {
            const w *a = *call + 1;
            errors |= ((function *)**call)(
                a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11]);
        }
    return errors;
}
"""

#: Room for an MPI_Status of any library.
STATUS = np.zeros(16, np.int64)
#: The name of an MPI function without its prefix, and then its arguments.
Call = tuple[object, ...]


def word(argument: Any) -> int:
    """An array stands for its address, and an mpi4py object for its handle."""
    if isinstance(argument, np.ndarray):
        return int(argument.ctypes.data)
    return int(getattr(argument, "handle", argument)) % 2**64


def loop_of(calls: Sequence[Call]) -> Callable[[int], None]:
    """A function that makes those calls so many times. Collective, since it may compile."""
    repeat, table = _library().repeat, np.zeros((len(calls), 1 + _ARGUMENTS), np.uint64)
    for row, (name, *arguments) in zip(table, calls, strict=True):
        row[: 1 + len(arguments)] = [function_address(f"MPI_{name}"), *map(word, arguments)]
    repeat.argtypes = ctypes.c_void_p, ctypes.c_long, ctypes.c_long
    pointer = table.ctypes.data_as(ctypes.c_void_p)  # which keeps the table alive

    def loop(repeats: int) -> None:
        """Holds on to `calls`, and so to the arrays whose addresses are in the table."""
        if repeat(pointer, len(calls), repeats):
            raise RuntimeError(f"MPI failed in one of {[call[0] for call in calls]}")

    return loop


@functools.cache
def _library() -> ctypes.CDLL:
    """Each rank compiles its own, since the ranks may share no file system."""
    compiler, problem = os.environ.get("CC") or "cc", None
    with tempfile.TemporaryDirectory(prefix="mpicoll-bench-") as folder:
        path = Path(folder, "repeat.so")
        command = [*shlex.split(compiler), "-O2", "-shared", "-fPIC", "-xc", "-", "-o", str(path)]
        try:
            subprocess.run(command, input=_SOURCE, text=True, check=True)
            library = ctypes.CDLL(str(path))
        except (OSError, subprocess.CalledProcessError) as error:
            problem = f"it needs a C compiler, as `cc` or in the variable CC: {error}"
    if problems := list(filter(None, MPI.COMM_WORLD.allgather(problem))):
        raise Unavailable(problems[0])
    return library
