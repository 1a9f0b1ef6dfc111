"""`python -m mpicoll bench`: its flags, its files and its exit status."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import math
import os
import sys
import traceback
from pathlib import Path

import numpy as np

import mpicoll
from mpicoll._bench import registry, runner
from mpicoll._bench.case import Settings, Unavailable
from mpicoll._bench.results import Record
from mpicoll._bench.units import parse_size
from mpicoll._config import TRANSPORTS, Config, default_config
from mpicoll._mpi import MPI

_DTYPES = ("float32", "float64", "int32", "int64", "complex64", "complex128")
_PICTURES = (".png", ".svg", ".pdf")
_FAILED, _BAD_USAGE = 1, 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Start it with a launcher: mpiexec -n 2 python -m mpicoll bench. "
        f"Parts: {', '.join(registry.PART_NAMES)}. The first four together are named headline, "
        "and one member is named like plain_calls.sum or programs.krylov. "
        "The part nodes, for a world that spans nodes, runs only when it is named. "
        f"Cases on the CPU: {', '.join(registry.CPU_NAMES)}."
    )
    add = parser.add_argument
    add("--cases", type=_names, metavar="A,B", help="the parts and cases to time")
    add("--sizes", type=_sizes, metavar="8,64KiB", help="sizes to use in place of each case's own")
    add("--dtype", choices=_DTYPES, default="float32", help="the element type (default: float32)")
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where the arrays are")
    add("--transport", choices=TRANSPORTS, help="mpicoll's transport (default: auto)")
    add("--no-copy-input", action="store_true", help="call mpicoll with copy_input=False")
    add("--seconds", type=_seconds, default=0.2, help="time to spend on each row (default: 0.2)")
    add("--json", type=Path, metavar="FILE", help="write the results to this file")
    add("--plot", type=Path, metavar="FILE", help="draw them, as .png, .svg or .pdf")


def _names(text: str) -> list[str]:
    return registry.expanded([name.strip() for name in text.split(",")])


def _sizes(text: str) -> list[int]:
    try:
        return sorted({parse_size(size) for size in text.split(",")})
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} must be a number of seconds, zero or more")


def run(options: argparse.Namespace) -> int:
    try:
        return _run(options)
    except Exception:
        if MPI.COMM_WORLD.size > 1:  # the other ranks would wait in the harness's barrier for ever
            traceback.print_exc()
            sys.stderr.flush()
            MPI.COMM_WORLD.Abort(_FAILED)
        raise


def _run(options: argparse.Namespace) -> int:
    comm = MPI.COMM_WORLD
    try:
        parts = registry.select_parts(options.device, options.cases)
        cases = registry.select(options.device, options.cases)
        settings = Settings(np.dtype(options.dtype), _config(options))
        mpicoll.barrier(mpicoll.WORLD, config=settings.config)  # a forced transport may refuse
    except ValueError as error:
        return _complain(str(error), _BAD_USAGE)
    if problem := comm.bcast(_output_problem(options) if comm.rank == 0 else None):
        return _complain(problem, _BAD_USAGE)
    try:
        report = runner.run_cases(
            cases,
            settings,
            parts=parts,
            device=options.device,
            sizes=options.sizes,
            seconds=options.seconds,
        )
    except Unavailable as reason:
        return _complain(f"--device {options.device}: {reason}", _FAILED)
    if comm.rank == 0:
        _write_files(report, options)
    if failures := _failures(report, options.cases or []):
        return _complain("; ".join(failures), _FAILED)
    return 0


def _config(options: argparse.Namespace) -> Config | None:
    usual = default_config()
    chosen = dataclasses.replace(
        usual, transport=options.transport or usual.transport, copy_input=not options.no_copy_input
    )
    return None if chosen == usual else chosen


def _output_problem(options: argparse.Namespace) -> str | None:
    """Whatever would keep the results from being saved, found before the time is spent."""
    for flag, path in (("--json", options.json), ("--plot", options.plot)):
        if path and not _is_writable(path):
            return f"{flag}: cannot write {path}; name a file in a directory that you can write to"
    if options.plot and options.plot.suffix.lower() not in _PICTURES:
        return f"--plot: {options.plot} must end in one of {', '.join(_PICTURES)}"
    if options.plot and not importlib.util.find_spec("matplotlib"):
        return "--plot needs matplotlib; run `pip install matplotlib`"
    return None


def _is_writable(path: Path) -> bool:
    if path.exists():
        return not path.is_dir() and os.access(path, os.W_OK)
    return path.parent.is_dir() and os.access(path.parent, os.W_OK)


def _write_files(report: Record, options: argparse.Namespace) -> None:
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    if options.plot:
        from mpicoll._bench import plot  # which imports matplotlib

        plot.save(report, options.plot)


def _failures(report: Record, named: list[str]) -> list[str]:
    failures = [
        f"{name} could not run: {reason}"
        for part in report["parts"]
        for member, reason in part["skipped_members"].items()
        if (name := f"{part['name']}.{member}") in named
    ]
    for case in (*report["parts"], *report["cases"]):
        if case.get("skipped") and named:
            failures.append(f"{case['name']} could not run: {case['skipped']}")
        for row in case["rows"]:
            if row["wrong"]:
                names = ", ".join(row["wrong"])
                failures.append(f"wrong result from {names} in {case['name']} at {row['label']}")
    return failures


def _complain(message: str, status: int) -> int:
    if MPI.COMM_WORLD.rank == 0:
        print(f"mpicoll bench: {message}", file=sys.stderr, flush=True)
    MPI.COMM_WORLD.Barrier()  # a launcher may end rank 0 as soon as another rank has failed
    return status
