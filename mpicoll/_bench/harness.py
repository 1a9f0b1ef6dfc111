"""Timing the contenders of a trial under equal conditions."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from mpicoll._bench.case import MIB, Contender, Timing, Trial
from mpicoll._mpi import MPI

MIN_CALLS, MAX_CALLS = 5, 20_000
# A short call is slowed by what its predecessor left in the caches, several times over if that
# was gloo. So when time allows a turn has several calls, and the median is one of the later ones.
_MAX_CALLS_IN_TURN, _ROUNDS_BEFORE_LONGER_TURNS = 10, 6
_WARM_UP_SHARE = 0.1


class Measurement(NamedTuple):
    timings: dict[str, Timing]
    #: Timed calls of each contender.
    calls: int
    #: The contenders that gave a wrong result on some rank.
    wrong: list[str]
    #: The seconds of each call, by contender. Calls at the same index are from the same round.
    samples: Mapping[str, np.ndarray] = {}

    def ratio(self, first: str, second: str) -> float:
        """The first's time over the second's, as the median over the rounds.

        A virtual machine may move its cores between dies, which changes both times at once.
        """
        return float(np.median(self.samples[first] / self.samples[second]))


def settle_allocator() -> None:
    """Put malloc in the state that a long-running program leaves it in.

    glibc hands freed blocks back to the kernel until it has seen a larger one freed, up to
    32 MiB. Without this, baselines would pay for page faults or not according to earlier cases.
    """
    np.empty(31 * MIB, np.uint8)


def measure(trial: Trial, seconds: float, longest_turn: int = _MAX_CALLS_IN_TURN) -> Measurement:
    """Run rounds, in which each contender has a turn, for about `seconds`."""
    comm, rounds = MPI.COMM_WORLD, _Rounds(trial)
    rounds.run(check=True)  # compiles kernels, and opens connections
    warm_up, count = 0.0, 1
    while True:
        began = time.perf_counter()
        for _ in range(count):
            rounds.run()
        elapsed = comm.allreduce(time.perf_counter() - began, MPI.MAX)
        warm_up += elapsed
        if warm_up >= _WARM_UP_SHARE * seconds:
            break
        count *= 2
    calls = int(min(max(seconds * count / elapsed, MIN_CALLS), MAX_CALLS))
    in_turn = min(max(calls // _ROUNDS_BEFORE_LONGER_TURNS, 1), longest_turn)
    samples = np.concatenate([rounds.run(in_turn) for _ in range(calls // in_turn)]) / 1e9
    rounds.run(check=True)  # not among the samples, because checking disturbs the caches
    comm.Allreduce(MPI.IN_PLACE, samples, MPI.MAX)
    timings = {
        contender.name: _summarise(contender, *samples[:, index].T)
        for index, contender in enumerate(trial.contenders)
    }
    by_name = dict(zip(timings, samples[:, :, 1].T, strict=True))
    return Measurement(timings, len(samples), on_any_rank(rounds.wrong), by_name)


def on_any_rank(names: set[str]) -> list[str]:
    return sorted(set().union(*MPI.COMM_WORLD.allgather(names)))


def seconds_of(call: Callable[[], object]) -> float:
    """On the slowest rank."""
    MPI.COMM_WORLD.Barrier()
    began = time.perf_counter()
    call()
    return float(MPI.COMM_WORLD.allreduce(time.perf_counter() - began, MPI.MAX))


def orders(count: int) -> Iterator[list[int]]:
    """Rotations, forwards and then backwards, so that nobody always follows the same rival."""
    forwards = [[(first + step) % count for step in range(count)] for first in range(count)]
    return itertools.cycle(forwards + [order[::-1] for order in forwards])


def _summarise(contender: Contender, starts: np.ndarray, calls: np.ndarray) -> Timing:
    lower, median, upper = np.percentile(calls, (25, 50, 75)).tolist()
    return Timing(median, lower, upper, float(np.median(starts)) if contender.start else None)


class _Rounds:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._orders = trial, orders(len(trial.contenders))
        self._versions = itertools.count()
        self.wrong: set[str] = set()

    def run(self, calls: int = 1, check: bool = False) -> np.ndarray:
        """Nanoseconds by call and contender: those in `start`, and those in `call`."""
        times = np.empty((calls, len(self._trial.contenders), 2))
        for index in next(self._orders):
            times[:, index] = [self._time(self._trial.contenders[index], check) for _ in times]
        return times

    def _time(self, contender: Contender, check: bool) -> tuple[int, int]:
        version, starting = next(self._versions), 0
        call, start = contender.call, contender.start
        barrier, now = MPI.COMM_WORLD.Barrier, time.perf_counter_ns
        (contender.rewrite or self._trial.rewrite)(version)
        barrier()
        barrier()  # ranks leave the first one unevenly, since some had long been waiting in it
        if start:
            began = now()
            start()
            starting = now() - began
            if contender.sleep_seconds:
                time.sleep(contender.sleep_seconds)
        began = now()
        result = call()
        ended = now()
        barrier()  # or a fast rank's next rewrite would take memory bandwidth from a slow one
        if check and not (contender.is_right or self._trial.is_right)(result, version):
            self.wrong.add(contender.name)
        return starting, ended - began
