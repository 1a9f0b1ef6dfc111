"""What this rank knows of a failure in its job."""

from __future__ import annotations

import time
from typing import NamedTuple


class Failure(NamedTuple):
    rank: int  # in the world
    cause: str  # one line
    status: int
    #: How many calls that rank had started on each of its groups, by name, if the news says so.
    calls_started: dict[str, int] | None = None

    def __str__(self) -> str:
        return f"rank {self.rank} failed with {self.cause}"


#: The first that this rank had or heard of.
first: Failure | None = None
#: When that was.
known_since = 0.0
#: Whether this rank has failed too, be it first or later.
has_failed = False
#: How often the watcher has found every rank stuck. The waits that go on at that time end.
deadlocks = 0


def note(failure: Failure) -> None:
    global first, known_since
    known_since = known_since or time.monotonic()
    if first is None or (first.rank == failure.rank and first.calls_started is None):
        first = failure
