"""The progress thread, seen from Python. `_kernels.background` holds its loop."""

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


class ProgressThread:
    """`submit(poll, first, second)` returns a ticket for `withdraw` and `is_finished`."""

    def __init__(self) -> None:
        read_fd, self._write_fd = os.pipe()
        head = layout.JobBoard(0, 0, 0, 0, read_fd, self._write_fd)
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
    """One operation's job. Any thread may hand it over, take it back or close it, at any time."""

    __slots__ = ("_buffers", "_finished_at", "_hold", "_job", "_lock", "_thread", "_ticket")

    def __init__(self, thread: ProgressThread, job: tuple[int, int, int], buffers: object) -> None:
        """`buffers` refers to everything that the job points to."""
        self._thread, self._job, self._lock = thread, job, threading.RLock()
        self._buffers: object | None = buffers
        self._ticket = self._finished_at = 0
        self._hold: object = None

    def hand_over(self) -> None:
        with self._lock:
            if self._buffers is not None and not self._ticket:
                # Held first, so that losing the ticket to Ctrl-C is a leak and not a crash.
                self._hold = object()
                _held[self._hold] = self._buffers
                self._ticket = self._thread.submit(*self._job)
                if not self._ticket:
                    del _held[self._hold]

    def take_back(self) -> None:
        with self._lock:
            if self._ticket:
                self._finished_at = self._thread.withdraw(self._ticket) or self._finished_at
                self._ticket = 0
                del _held[self._hold]

    def close(self) -> int:
        """Take it back for good. Returns when the thread finished it, or 0 if it did not."""
        with self._lock:
            self._buffers = None
            self.take_back()
            return self._finished_at

    def is_finished(self) -> bool:
        return bool((ticket := self._ticket) and self._thread.is_finished(ticket))


_held: dict[object, object] = {}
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
