"""Timing the two versions of a program, and checking that they agree."""

from __future__ import annotations

import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mpicoll._bench import harness, part
from mpicoll._bench.case import SUBJECT, Contender, Settings, Trial, Unavailable
from mpicoll._bench.part import Effort, Part
from mpicoll._bench.programs.program import Program, Run
from mpicoll._bench.results import Record
from mpicoll._config import Config
from mpicoll._mpi import MPI

_SCALES = (1, 10)
_CROWDED_STEPS = 3
_SHARE_RUNS = 5
#: A row here weighs as much in its part as ten small calls, so it gets more time.
_SECONDS_FACTOR = 5


def load(name: str) -> Program:
    program: Program = importlib.import_module(f"mpicoll._bench.programs.{name}").PROGRAM
    return program


def why_not(program: Program) -> str | None:
    """What keeps its baseline from running on some rank. All ranks get the same answer."""
    reason = None
    try:
        if program.needs:
            importlib.import_module(program.needs)
    except ModuleNotFoundError:
        reason = f"it needs {program.baseline}; run `pip install {program.baseline}`"
    except (ImportError, OSError, RuntimeError) as error:  # as when it finds no MPI library
        reason = f"{program.baseline} cannot be imported: {error}"
    return next(filter(None, MPI.COMM_WORLD.allgather(reason)), None)


def agree(program: Program, size: int, steps: int, seed: int, config: Config | None) -> bool:
    """Whether both versions end in the same state on all ranks."""
    comm = MPI.COMM_WORLD
    ours = program.answer(program.with_mpicoll(size, seed, config)(steps))
    theirs = program.answer(program.with_baseline(size, seed, comm)(steps))
    here = all(
        got.shape == wanted.shape
        and bool(np.all(abs(got - wanted) <= program.tolerance * abs(wanted).max(initial=0)))
        for got, wanted in zip(ours, theirs, strict=True)
    )
    return all(comm.allgather(here))


class _TimedComm:
    """Stands in for the world, and adds up the time inside its calls."""

    def __init__(self) -> None:
        self.rank, self.size, self.seconds = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, 0.0
        # Set here, since a `__getattr__` would slow the loop and so lower the share.
        for name in ("Allgather", "Allreduce", "Alltoall", "Alltoallv", "Sendrecv"):
            setattr(self, name, self._timed(getattr(MPI.COMM_WORLD, name)))

    def _timed(self, method: Callable[..., None]) -> Callable[..., None]:
        now = time.perf_counter

        def call(*arguments: Any) -> None:
            began = now()
            method(*arguments)
            self.seconds += now() - began

        return call


def _seconds_in(run: Run, steps: int) -> float:
    """Summed over the ranks."""
    MPI.COMM_WORLD.Barrier()
    began = time.perf_counter()
    run(steps)
    return float(MPI.COMM_WORLD.allreduce(time.perf_counter() - began))


def _communication_share(program: Program, size: int, steps: int) -> float:
    """From runs of their own, because reading the clock would slow the baseline."""
    comm, shares = MPI.COMM_WORLD, []
    for seed in range(_SHARE_RUNS):
        timed = _TimedComm()
        elapsed = _seconds_in(program.with_baseline(size, seed, timed), steps)
        if program.without_calls:
            computing = _seconds_in(program.without_calls(size, seed, comm), steps)
            shares.append(max(1 - computing / elapsed, 0))
        else:
            shares.append(comm.allreduce(timed.seconds) / elapsed)
    return float(statistics.median(shares))


def _contender(name: str, set_up: Callable[[int], Run], steps: int) -> Contender:
    # Both versions get the same seeds, and none twice, so a run never replays another's counts.
    seeds = itertools.count(2)
    ready: list[Run] = []

    def prepare(version: int) -> None:
        ready[:] = [set_up(next(seeds))]

    return Contender(name, lambda: ready[0](steps), prepare)


def _measure_size(name: str, scale: int, config: Config | None, effort: Effort) -> Record:
    program, comm = load(name), MPI.COMM_WORLD
    size, steps = scale * program.size, _CROWDED_STEPS if effort.crowded else program.steps
    agreed = agree(program, size, steps, 0, config)
    contenders = [
        _contender(SUBJECT, lambda seed: program.with_mpicoll(size, seed, config), steps),
        _contender(program.baseline, lambda seed: program.with_baseline(size, seed, comm), steps),
    ]
    trial = Trial(contenders, rewrite=int, is_right=lambda result, version: True)
    measured = harness.measure(trial, _SECONDS_FACTOR * effort.seconds, longest_turn=1)
    if not (agreed and agree(program, size, steps, 1, config)):
        measured = measured._replace(wrong=[SUBJECT])
    details = {
        "size": f"{size:,} {program.unit} each",
        "communication_share": _communication_share(program, size, steps),
    }
    label = name if scale == 1 else f"{name} x{scale}"
    return part.row(name, label, measured, steps, details=details)


def _measure(name: str, settings: Settings, effort: Effort) -> Iterator[Record]:
    if reason := why_not(load(name)):
        raise Unavailable(reason)
    for scale in _SCALES:
        yield _measure_size(name, scale, settings.config, effort)


PROGRAMS = Part(
    "programs",
    "time for a step of a whole program, against careful mpi4py",
    (
        "krylov",
        "conservation_law",
        "particles",
        "jacobi",
        "lattice_boltzmann",
        "particle_in_cell",
        "unstructured",
        "compiled_loop",
    ),
    _measure,
)
