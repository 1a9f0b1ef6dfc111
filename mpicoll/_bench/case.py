"""What a benchmark case provides. Every rank builds the same cases, trials and contenders.

A Case is one table of the output, a Trial is one row, and a Contender is one column:

    def build(settings: Settings, nbytes: int) -> Trial:
        ramp = Ramp.of_bytes(nbytes, settings.dtype)
        contenders = [Contender(SUBJECT, ours), Contender(HAND_WRITTEN, theirs)]
        return Trial(contenders, ramp.rewrite, equal_to(ramp.total))

    CASE = Case("name", "what is timed", build)

A module of cases is imported before MPI starts, and must not start it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mpicoll._config import Config

KIB, MIB = 1 << 10, 1 << 20
SWEEP = (8, KIB, 64 * KIB, MIB, 16 * MIB, 64 * MIB)

SUBJECT = "mpicoll"
#: The non-blocking mpi4py call into a new `np.empty` output, then `Wait`.
HAND_WRITTEN = "hand-written"
#: The blocking mpi4py call into a reused output.
BLOCKING = "blocking"

#: Overwrites the input. Consecutive versions hold different values, so a stale result shows.
Rewrite = Callable[[int], object]
#: Whether a result is right for that version of the input. It must not communicate.
IsRight = Callable[[Any, int], bool]


class Unavailable(Exception):
    """Raised on all ranks alike by `Case.setup` or `Part.measure`. Its text says why."""


@dataclass(frozen=True)
class Settings:
    dtype: np.dtype[Any]
    #: For mpicoll's calls. None unless a flag changed it, as in a program that passes none.
    config: Config | None


@dataclass(frozen=True)
class Contender:
    name: str
    #: The timed region. It returns the result, finished (on a GPU: synchronised).
    call: Callable[[], Any]
    #: These two replace the trial's, for a contender with an input or an answer of its own.
    rewrite: Rewrite | None = None
    is_right: IsRight | None = None
    #: To time a wait alone: `start` runs first and is timed apart, then the rank sleeps.
    start: Callable[[], object] | None = None
    sleep_seconds: float = 0.0


class Timing(NamedTuple):
    """Seconds that the slowest rank took, over all calls."""

    median: float
    lower_quartile: float
    upper_quartile: float
    start_median: float | None


@dataclass(frozen=True)
class Trial:
    #: Speed-ups are those of the first over each of the others.
    contenders: Sequence[Contender]
    #: Runs before every call, untimed. On a GPU it ends by synchronising.
    rewrite: Rewrite
    is_right: IsRight
    #: What the busiest link must carry, for the bus bandwidth. 0 leaves that out.
    bus_bytes: float = 0.0
    #: Shown in place of the size, as in "200 x 64 B".
    label: str = ""
    #: Further figures, as fractions of one, from the timings by contender.
    shares: Callable[[Mapping[str, Timing]], dict[str, float]] | None = None


@dataclass(frozen=True)
class Case:
    name: str
    summary: str
    #: Makes the trial for a size in bytes. It may communicate.
    build: Callable[[Settings, int], Trial]
    sizes: tuple[int, ...] = SWEEP
    #: Entered around all of the case's trials. The place to import PyTorch or CuPy.
    setup: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def equal_to(expected: Callable[[int], Any], rtol: float = 0.0) -> IsRight:
    """Compare shape, dtype and values with `expected(version)`. A list counts as its stack."""

    def is_right(result: Any, version: int) -> bool:
        got, wanted = np.asarray(result), np.asarray(expected(version))
        if got.shape != wanted.shape or got.dtype != wanted.dtype:
            return False
        return np.array_equal(got, wanted) or bool(rtol and np.allclose(got, wanted, rtol, 0))

    return is_right
