"""The one loop in which mpicoll blocks."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable
from typing import Protocol

from mpicoll import _environment, _tuning
from mpicoll._errors import CollectiveTimeout
from mpicoll._mpi import MPI


class Subject(Protocol):
    """What is being waited for."""

    def headline(self) -> str:
        """One line that names it."""

    def details(self) -> list[str]:
        """What else is known, a line each."""

    def keep_mpi_moving(self) -> None:
        """Peers may be blocked on the caller's own messages, which advance only inside MPI."""

    def check_peers(self) -> None:
        """Raise CollectiveError if a rank that it needs has left."""


@functools.cache
def warn_after_seconds() -> float:
    chosen = _environment.positive_number("MPICOLL_WARN_AFTER", "seconds")
    return chosen or _tuning.WARN_AFTER_SECONDS


def block(is_ready: Callable[[], bool], subject: Subject, timeout: float | None) -> None:
    """Call `is_ready`, which should spin or nap briefly, until it is true."""
    start = time.monotonic()
    next_look = _tuning.PEER_CHECK_SECONDS
    warn_at = warn_after_seconds() if timeout is None else None
    while not is_ready():
        subject.keep_mpi_moving()
        waited = time.monotonic() - start
        if waited >= next_look:
            next_look = waited + _tuning.PEER_CHECK_SECONDS
            subject.check_peers()
        if timeout is not None and waited >= timeout:
            raise CollectiveTimeout(_report(f"timed out after {timeout:g} s", subject))
        if warn_at is not None and waited >= warn_at:
            report = _report(f"is still waiting after {warn_at:g} s", subject)
            sys.stderr.write(f"mpicoll: warning on rank {MPI.COMM_WORLD.rank}: {report}\n")
            sys.stderr.flush()
            warn_at = None


def _report(state: str, subject: Subject) -> str:
    return "\n  ".join((f"{subject.headline()} {state}", *subject.details()))
