"""The one loop in which mpicoll blocks."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable

from mpicoll import _environment, _tuning
from mpicoll._diagnosis import beacons, failures, history, job, quota, reports, signals
from mpicoll._diagnosis.views import Subject
from mpicoll._errors import CollectiveTimeout

#: Each raises if it finds that some other rank can never go on.
lookouts: list[Callable[[], None]] = []


@functools.cache
def warn_after_seconds() -> float:
    chosen = _environment.amount("MPICOLL_WARN_AFTER", "seconds")
    return _tuning.WARN_AFTER_SECONDS if chosen is None else chosen or float("inf")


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
        with signals.answering_sigterm(), quota.Tickets() as tickets, _InFailedJob() as failed_job:
            next_look = 0.0
            warn_at = warn_after_seconds() if timeout is None else None
            while not is_ready():
                subject.keep_mpi_moving()
                waited = time.monotonic() - start
                if waited >= next_look:
                    next_look = waited + _tuning.PEER_CHECK_SECONDS
                    for look in (*lookouts, subject.check_peers):
                        look()
                    failed_job.check(subject)
                if timeout is not None and waited >= timeout:
                    state = f"timed out after {float(timeout):g} s"
                    note = history.write_on_timeout(subject)
                    raise CollectiveTimeout(_report(subject, state, note))
                if warn_at is not None and waited >= warn_at:
                    if deserves_warning():
                        report = _report(subject, f"is still waiting after {warn_at:g} s")
                        tickets.say(
                            f"warning on rank {job.rank_and_size()[0]}: {report}", "warning"
                        )
                    warn_at = None
    finally:
        history.long_waits.remove(subject)


class _InFailedJob(contextlib.ExitStack):
    """Once a rank has failed, a wait shows itself to the watcher, which may then end it."""

    _deadlocks: int | None = None

    def check(self, subject: Subject) -> None:
        if failures.first and self._deadlocks is None:
            self._deadlocks = failures.deadlocks
            self.enter_context(beacons.light(beacons.WAITING) or contextlib.nullcontext())
        elif self._deadlocks not in (None, failures.deadlocks):
            raise reports.hopeless(subject.headline(), "all ranks are stuck", *subject.details())


def _report(subject: Subject, state: str, note: str = "") -> str:
    details = map(reports.abridged, subject.details())
    return "\n  ".join(filter(None, (f"{subject.headline()} {state}", *details, note)))
