"""How much of the wait for an all-reduce is gone after the caller has been away."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mpicoll import WORLD, all_reduce
from mpicoll._bench.case import (
    HAND_WRITTEN,
    MIB,
    SUBJECT,
    Case,
    Contender,
    Settings,
    Timing,
    Trial,
    equal_to,
)
from mpicoll._bench.ramp import Ramp
from mpicoll._mpi import MPI

_SLEEP_SECONDS = 0.2
_AT_ONCE = "{} at once"


def _build(settings: Settings, nbytes: int) -> Trial:
    ramp, comm, config = Ramp.of_bytes(nbytes, settings.dtype), MPI.COMM_WORLD, settings.config
    x, n, dtype = ramp.array, ramp.array.size, settings.dtype
    pending: list[Any] = []

    def start_ours() -> None:
        pending.append(all_reduce(x, "sum", WORLD, config=config))

    def wait_ours() -> Any:
        return pending.pop().wait()

    def start_theirs() -> None:
        out = np.empty(n, dtype)
        pending.extend((out, comm.Iallreduce(x, out)))

    def wait_theirs() -> Any:
        pending.pop().Wait()
        return pending.pop()

    contenders = [
        Contender(SUBJECT, wait_ours, start=start_ours, sleep_seconds=_SLEEP_SECONDS),
        Contender(_AT_ONCE.format(SUBJECT), wait_ours, start=start_ours),
        Contender(HAND_WRITTEN, wait_theirs, start=start_theirs, sleep_seconds=_SLEEP_SECONDS),
        Contender(_AT_ONCE.format(HAND_WRITTEN), wait_theirs, start=start_theirs),
    ]
    return Trial(contenders, ramp.rewrite, equal_to(ramp.total), shares=_wait_gone)


def _wait_gone(timings: Mapping[str, Timing]) -> dict[str, float]:
    return {
        f"{name} wait gone": 1 - timings[name].median / timings[_AT_ONCE.format(name)].median
        for name in (SUBJECT, HAND_WRITTEN)
    }


OVERLAP = Case(
    "overlap", "the wait for an all_reduce after 200 ms asleep, or at once", _build, (32 * MIB,)
)
