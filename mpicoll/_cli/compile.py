"""`python -m mpicoll compile`: fill the kernel cache before a job needs it."""

from __future__ import annotations

import argparse
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import ml_dtypes  # noqa: F401, which teaches NumPy the name bfloat16
import numpy as np

from mpicoll._calls.reduce_op import CANONICAL_NAMES, check_reducible, resolve_op
from mpicoll._model.arithmetic import Arithmetic
from mpicoll._native import cache, catalogue, loader
from mpicoll._transports import mpi_ops

_OPS = (*CANONICAL_NAMES, "premul_sum")
_DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128", "datetime64[s]"),
)
_MOST_JOBS = 8  # each takes 300 MB, and more would only wait for the largest kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Kernels are made for one kind of processor and one Python, so run this on a compute "
        "node, in the job's environment. It needs no MPI and no launcher. The defaults take up "
        "to three minutes of one core."
    )
    parser.add_argument(
        "--ops",
        type=_ops,
        default="sum,min,max",
        help=f"any of {', '.join(_OPS)}, with commas; or `all` (default: %(default)s)",
    )
    parser.add_argument(
        "--dtypes",
        type=_dtypes,
        default="float32,float64,int32,int64",
        help="the NumPy dtypes that they reduce, or `all` (default: %(default)s)",
    )
    parser.add_argument(
        "--jobs",
        type=_count,
        default=min(len(os.sched_getaffinity(0)), _MOST_JOBS),
        help="processes that compile (default: %(default)s)",
    )


def _words(text: str, everything: Sequence[str]) -> Sequence[str]:
    words = text.replace(",", " ").split()
    if not words:
        raise argparse.ArgumentTypeError("name at least one, or `all`")
    return everything if "all" in map(str.lower, words) else words


def _ops(text: str) -> list[str]:
    found = []
    for word in map(str.lower, _words(text, _OPS)):
        try:
            found.append(word if word in _OPS else resolve_op("", word)._name)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{word!r} is none of {', '.join(_OPS)}") from None
    return found


def _dtypes(text: str) -> list[np.dtype[Any]]:
    found = []
    for word in _words(text, _DTYPES):
        try:
            found.append(np.dtype(word if "[" in word else word.lower()))
            check_reducible("", "min" if found[-1].kind in "Mm" else "sum", found[-1])
        except (TypeError, ValueError, SyntaxError):
            raise argparse.ArgumentTypeError(f"{word!r} is none of {', '.join(_DTYPES)}") from None
    return found


def _count(text: str) -> int:
    if not (text.strip().isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return int(text)


def entries(ops: Sequence[str], dtypes: Sequence[np.dtype[Any]]) -> list[catalogue.Entry]:
    """An op is left out for the dtypes that it cannot reduce."""
    return list(dict.fromkeys((*catalogue.for_any_call(), *_for_reducing(ops, dtypes))))


def _for_reducing(ops: Sequence[str], dtypes: Sequence[np.dtype[Any]]) -> Iterator[catalogue.Entry]:
    for dtype in dtypes:
        for op in ops:
            try:
                check_reducible("", op, dtype)
            except TypeError:
                continue
            for name, *kind in catalogue.for_reducing(op, dtype.newbyteorder("=")):
                if name != "reduce.mpi_op" or not mpi_ops.is_built_in(Arithmetic(*kind)):
                    yield name, *kind


def _store(entry: catalogue.Entry) -> None:
    cache.listeners.clear()
    loader.store(*entry)


def _store_all(missing: Sequence[catalogue.Entry], jobs: int) -> None:
    if jobs == 1:
        list(map(_store, missing))
        return
    context, die_quietly = multiprocessing.get_context("spawn"), (signal.SIGINT, signal.SIG_DFL)
    with ProcessPoolExecutor(jobs, context, signal.signal, die_quietly) as workers:
        list(workers.map(_store, missing))


def run(options: argparse.Namespace) -> int:
    folder = cache.folder()
    if problem := cache.problem():
        sys.exit(f"compile: {problem}")
    if not any(_for_reducing(options.ops, options.dtypes)):
        sys.exit("compile: none of these --ops can reduce any of these --dtypes; change either")
    start, wanted = time.monotonic(), entries(options.ops, options.dtypes)
    if missing := [entry for entry in wanted if not loader.is_stored(*entry)]:
        print(f"compiling {len(missing)} of {len(wanted)} kernels", flush=True)
        try:
            _store_all(missing, min(options.jobs, len(missing)))
        except KeyboardInterrupt:
            sys.exit("compile: interrupted; the finished kernels are kept")
    if not all(loader.is_stored(*entry) for entry in missing):
        sys.exit(
            f"compile: cannot write to {folder}; it is full or limited, so set MPICOLL_CACHE_DIR"
        )
    print(f"{len(wanted)} kernels are in {folder} ({time.monotonic() - start:.0f} s)")
    return 0
