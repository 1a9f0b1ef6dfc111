"""Timing the versions of a program, and checking that they agree."""

from __future__ import annotations

import contextlib
import functools
import importlib
import itertools
import statistics
import time
from collections.abc import Callable, Iterator

import numpy as np

from mpicoll._bench import harness, part
from mpicoll._bench.baseline import Baseline
from mpicoll._bench.case import SUBJECT, Contender, Settings, Trial
from mpicoll._bench.part import BASELINE, Effort, Part
from mpicoll._bench.programs.program import Program, Run
from mpicoll._bench.results import Record
from mpicoll._config import Config
from mpicoll._mpi import MPI

#: A run lasts about this long, so that a round of all versions sees the machine in one state.
_RUN_SECONDS = 2e-3
_TRIAL_STEPS = 10
_FEWEST_STEPS = 4
_SHARE_RUNS = 3
#: Each run is set up anew, which takes about as long as the run itself.
_SECONDS_FACTOR = 2

#: Sets up a run from a seed.
SetUp = Callable[[int], Run]


def load(name: str) -> Program:
    program: Program = importlib.import_module(f"mpicoll._bench.programs.{name}").PROGRAM
    return program


@contextlib.contextmanager
def versions(program: Program, size: int, config: Config | None) -> Iterator[dict[str, SetUp]]:
    """mpicoll's, and the baseline with each combination of its options."""

    def set_up(baseline: Baseline, seed: int) -> Run:
        baseline.close()  # the requests of its last run
        return program.with_baseline(size, seed, baseline)

    found: dict[str, SetUp] = {SUBJECT: lambda seed: program.with_mpicoll(size, seed, config)}
    with contextlib.ExitStack() as cleanup:
        for count in range(len(program.options) + 1):
            for options in itertools.combinations(program.options, count):
                baseline = cleanup.enter_context(contextlib.closing(Baseline(options)))
                found[" and ".join(options) or BASELINE] = functools.partial(set_up, baseline)
        yield found


def wrong_here(program: Program, set_ups: dict[str, SetUp], steps: int, seed: int) -> set[str]:
    """The versions that end in another state than blocking mpi4py does, on this rank."""
    answers = {name: program.answer(set_up(seed)(steps)) for name, set_up in set_ups.items()}

    def agree(got: np.ndarray, wanted: np.ndarray) -> bool:
        slack = program.tolerance * abs(wanted).max(initial=0)
        return got.shape == wanted.shape and bool(np.all(abs(got - wanted) <= slack))

    return {name for name, got in answers.items() if not all(map(agree, got, answers[BASELINE]))}


def _seconds_in(run: Run, steps: int) -> float:
    """Summed over the ranks."""
    MPI.COMM_WORLD.Barrier()
    began = time.perf_counter()
    run(steps)
    return float(MPI.COMM_WORLD.allreduce(time.perf_counter() - began))


def _communication_share(program: Program, size: int, steps: int) -> float:
    """Of the blocking form. From runs of their own, because reading the clock would slow it."""
    shares = []
    for seed in range(_SHARE_RUNS):
        with contextlib.closing(Baseline(is_timed=True)) as timed:
            elapsed = _seconds_in(program.with_baseline(size, seed, timed), steps)
            if program.without_calls:
                computing = _seconds_in(program.without_calls(size, seed, timed), steps)
                shares.append(max(1 - computing / elapsed, 0))
            else:
                shares.append(MPI.COMM_WORLD.allreduce(timed.seconds) / elapsed)
    return float(statistics.median(shares))


def _steps_in_run(set_up: SetUp, most: int, effort: Effort) -> int:
    if effort.crowded:
        return part.CROWDED_LOOP_LENGTH
    steps = _TRIAL_STEPS
    for _ in range(2):  # a few short steps take less time than entering the loop
        runs = (functools.partial(set_up(seed), steps) for seed in range(2))
        seconds = min(map(harness.seconds_of, runs)) / steps
        steps = min(max(round(_RUN_SECONDS / seconds), _FEWEST_STEPS), most)
    return steps


def _contender(name: str, set_up: SetUp, steps: int) -> Contender:
    # All versions get the same seeds, and none twice, so a run never replays another's counts.
    seeds = itertools.count(2)
    ready: list[Run] = []

    def prepare(version: int) -> None:
        ready[:] = [set_up(next(seeds))]

    return Contender(name, lambda: ready[0](steps), prepare)


def _measure_size(name: str, scale: int, config: Config | None, effort: Effort) -> Record:
    program = load(name)
    size = scale * program.size
    with versions(program, size, config) as set_ups:
        wrong = wrong_here(program, set_ups, _FEWEST_STEPS, 0)
        steps = _steps_in_run(set_ups[SUBJECT], program.most_steps, effort)
        contenders = [_contender(version, set_up, steps) for version, set_up in set_ups.items()]
        trial = Trial(contenders, rewrite=int, is_right=lambda result, version: True)
        measured = harness.measure(trial, _SECONDS_FACTOR * effort.seconds, longest_turn=1)
        wrong |= wrong_here(program, set_ups, steps, 1)
    measured = measured._replace(wrong=harness.on_any_rank(wrong))
    details = {
        "size": f"{size:,} {program.unit}",
        "communication_share": _communication_share(program, size, steps),
    }
    label = name if scale == 1 else f"{name} x{scale}"
    return part.row(name, label, measured, steps, details=details)


def _measure(name: str, settings: Settings, effort: Effort) -> Iterator[Record]:
    for scale in (1, load(name).scale):
        yield _measure_size(name, scale, settings.config, effort)


PROGRAMS = Part(
    "programs",
    "time for a step of a whole program, against blocking and persistent mpi4py",
    (
        "krylov",
        "conservation_law",
        "particles",
        "jacobi",
        "lattice_boltzmann",
        "particle_in_cell",
        "unstructured",
        "compiled_loop",
        "spectral",
        "diffusion",
    ),
    _measure,
)
