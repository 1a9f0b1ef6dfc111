"""The one loop in which mpicoll blocks."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable

from mpicoll import _environment, _tuning
from mpicoll._diagnosis import history, history_requests, quota, reports
from mpicoll._diagnosis.views import Subject
from mpicoll._errors import CollectiveTimeout
from mpicoll._mpi import MPI

#: Each raises if it finds that some other rank can never go on.
lookouts: list[Callable[[], None]] = []


@functools.cache
def warn_after_seconds() -> float:
    chosen = _environment.positive_number("MPICOLL_WARN_AFTER", "seconds")
    return chosen or _tuning.WARN_AFTER_SECONDS


def block(
    is_ready: Callable[[], bool],
    subject: Subject,
    timeout: float | None,
    deserves_warning: Callable[[], bool] = lambda: True,
) -> None:
    """Call `is_ready`, which should spin or nap briefly, until it is true."""
    start = time.monotonic()
    # Nearly all waits end within this time, and pay for nothing that follows.
    brief = min(_tuning.PEER_CHECK_SECONDS, float("inf") if timeout is None else timeout)
    while time.monotonic() - start < brief:
        if is_ready():
            return
        subject.keep_mpi_moving()

    history.long_waits.append(subject)
    try:
        with history_requests.answering_sigterm(), quota.Tickets() as tickets:
            next_look = 0.0
            warn_at = warn_after_seconds() if timeout is None else None
            while not is_ready():
                subject.keep_mpi_moving()
                waited = time.monotonic() - start
                if waited >= next_look:
                    next_look = waited + _tuning.PEER_CHECK_SECONDS
                    history_requests.relay_alarm()
                    for look in (*lookouts, subject.check_peers):
                        look()
                if timeout is not None and waited >= timeout:
                    state = f"timed out after {float(timeout):g} s"
                    note = history.write_on_timeout(subject)
                    raise CollectiveTimeout(_report(subject, state, note))
                if warn_at is not None and waited >= warn_at:
                    if deserves_warning():
                        report = _report(subject, f"is still waiting after {warn_at:g} s")
                        tickets.say(f"warning on rank {MPI.COMM_WORLD.rank}: {report}", "warning")
                    warn_at = None
    finally:
        history.long_waits.remove(subject)


def _report(subject: Subject, state: str, note: str = "") -> str:
    details = map(reports.abridged, subject.details())
    return "\n  ".join(filter(None, (f"{subject.headline()} {state}", *details, note)))
