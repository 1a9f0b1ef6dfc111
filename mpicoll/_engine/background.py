"""The progress thread, seen from Python. `kernels.background` holds its loop."""

from __future__ import annotations

import functools
import os
import signal
import threading

from mpicoll import _environment
from mpicoll._diagnosis import threads
from mpicoll._engine import cuda_context
from mpicoll._native import capi
from mpicoll._native.loader import load
from mpicoll._native.records import JobBoard, runtime
from mpicoll._native.word_types import Object


class ProgressThread:
    """An operation whose plan uses the thread is its job, from its start until it is retired."""

    def __init__(self) -> None:
        board = self._board = JobBoard()
        board.read_fd, board.write_fd = os.pipe()
        board.advance = load("steps.advance").address
        runtime.submit, runtime.withdraw = (
            load(f"background.{x}").address for x in ("submit", "withdraw")
        )
        runtime.board, self._loop = Object(id(board)), load("background.run").call
        self.start()

    def start(self) -> None:
        """After a `stop`, it goes on with the jobs that it had."""
        self._board.stop, self._context = 0, cuda_context.of_rank()
        self._thread = threading.Thread(target=self._run, name="mpicoll-progress", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        cuda_context.adopt(self._context)
        faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
        # A signal delivered here would not interrupt whatever the main thread is blocked in.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        self._loop(id(self._board))

    def stop(self) -> None:
        self._board.stop = 1
        os.write(self._board.write_fd, b"\0")
        self._thread.join()


_lock = threading.Lock()
_thread: ProgressThread | None = None
_stopped = False


@functools.cache
def is_enabled() -> bool:
    return _environment.flag("MPICOLL_PROGRESS", True) and threads.any_thread_may_call_mpi()


def thread() -> ProgressThread | None:
    """The thread, which starts with the first plan that needs it."""
    global _thread
    with _lock:
        if _thread is None and not _stopped and is_enabled():
            _thread = capi.keep_forever(ProgressThread())
        return _thread


def use_cuda_context(context: int) -> None:
    """From now on, in every thread of ours."""
    with _lock:
        is_new, cuda_context.chosen = cuda_context.chosen != context, context
        if is_new and _thread and not _stopped:  # its loop is native, and so must begin anew
            try:
                _thread.stop()
            finally:
                _thread.start()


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
