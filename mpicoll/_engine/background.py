"""The progress thread, seen from Python. `kernels.background` holds its loop."""

from __future__ import annotations

import functools
import os
import signal
import threading

from mpicoll import _environment
from mpicoll._diagnosis import threads
from mpicoll._native import layout
from mpicoll._native.loader import load

_STOP = layout.JobBoard._fields.index("stop")
_UNKNOWN_TICKET = -1


class ProgressThread:
    """`submit(operation)` returns a ticket for `withdraw` and `is_finished`."""

    def __init__(self) -> None:
        read_fd, self._write_fd = os.pipe()
        head = layout.JobBoard(0, 0, 0, 0, read_fd, self._write_fd, load("steps.advance").address)
        self._board = layout.Words([*head, *[0] * (layout.JOB_CAPACITY * len(layout.Job._fields))])
        self.submit, self.withdraw, self.is_finished, self._loop = (
            functools.partial(load(f"background.{name}").call, self._board.address)
            for name in ("submit", "withdraw", "is_finished", "run")
        )
        self._thread = threading.Thread(target=self._run, name="mpicoll-progress", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
        # A signal delivered here would not interrupt whatever the main thread is blocked in.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        self._loop()

    def stop(self) -> None:
        self._board.values[_STOP] = 1
        os.write(self._write_fd, b"\0")
        self._thread.join()


class Errand:
    """One operation's job. Any thread may hand it over, take it back or close it, at any time.

    The operation's channel keeps it alive until it is over, and by then this has been closed.
    """

    __slots__ = ("_address", "_finished_at", "_lock", "_thread", "_ticket")

    def __init__(self, thread: ProgressThread, operation: object) -> None:
        self._thread, self._address, self._lock = thread, id(operation), threading.RLock()
        self._ticket = self._finished_at = 0

    def hand_over(self) -> None:
        with self._lock:
            if self._address and not self._ticket:
                self._ticket = _UNKNOWN_TICKET  # in case Ctrl-C makes us lose the real one
                self._ticket = self._thread.submit(self._address)

    def take_back(self) -> None:
        with self._lock:
            if self._ticket:
                finished_at = self._thread.withdraw(self._ticket, self._address)
                self._ticket, self._finished_at = 0, finished_at or self._finished_at

    def close(self) -> int:
        """Take it back for good. Returns when the thread finished it, or 0 if it did not."""
        with self._lock:
            self.take_back()
            self._address = 0
            return self._finished_at

    def is_finished(self) -> bool:
        return bool((ticket := self._ticket) > 0 and self._thread.is_finished(ticket))


_lock = threading.Lock()
_thread: ProgressThread | None = None
_stopped = False


@functools.cache
def is_enabled() -> bool:
    return _environment.flag("MPICOLL_PROGRESS", True) and threads.any_thread_may_call_mpi()


def thread() -> ProgressThread | None:
    """The thread, which starts with the first operation that is large enough to need it."""
    global _thread
    with _lock:
        if _thread is None and not _stopped and is_enabled():
            _thread = ProgressThread()
        return _thread


def was_stopped() -> bool:
    """If so, no other thread of ours should call MPI either."""
    return _stopped


def stop() -> None:
    """Jobs may still be submitted afterwards. They are left to whoever waits for them."""
    global _stopped
    with _lock:
        if _thread and not _stopped:
            _thread.stop()
        _stopped = True
