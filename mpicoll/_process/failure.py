"""Ending the whole job when one rank cannot go on."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import io
import os
import signal
import stat
import sys
import termios
import time
import traceback
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from mpicoll import _environment, _mpi
from mpicoll._diagnosis import history, history_requests, quota, reports
from mpicoll._mpi import MPI
from mpicoll._process import early_abort

_Hook = Callable[[type[BaseException], BaseException, TracebackType | None], Any]

_DRAIN_SECONDS = 2.0
# Between a launcher's reading our output and its having passed it on.
_FORWARD_SECONDS = 0.1
# How long, and how often, a rank leaves it to others to print its error and abort.
_DEFERENCE_SECONDS, _DEFERENCES = 10.0, 3

is_forked_from_rank = False
_hook_is_wanted = False
_tickets = quota.Tickets()  # held until the process ends
#: The status with which mpi4py will abort, in place of finalizing, once Python has exited.
status_for_mpi4py = 0


def end_job(error: BaseException, report: str = "") -> NoReturn:
    """Print `error` with this rank's number, and abort all ranks. `report` goes before it."""
    try:
        announce(error, report)
    finally:  # even after a second Ctrl-C
        MPI.COMM_WORLD.Abort(_status_of(error))
        os._exit(_status_of(error))  # MPICH 5 returns once it has told the launcher


def announce(error: BaseException, report: str = "") -> None:
    """All that has to happen before the job is aborted."""
    cause = _Cause(MPI.COMM_WORLD.rank, error, report)
    cause.offer()
    if (note := history.write("error", error)) and cause.is_printed:
        _tickets.say(note, "history")
    history_requests.ask_all_ranks()
    cause.see_printed()


class _Cause:
    """The error of this rank, which many others may have too."""

    def __init__(self, rank: int, error: BaseException, report: str) -> None:
        summary = "".join(traceback.format_exception_only(error)).strip()
        headline = summary.partition("\n")[0] if report else summary
        self._last_words = f"rank {rank} ends the job: {headline}"
        self._text = self._last_words
        if report:
            self._text = f"rank {rank} failed:\n{report.rstrip()}\nmpicoll: {self._last_words}"
        self._kind = type(error).__qualname__
        # Ctrl-C finds each rank somewhere else.
        self._gist = "" if isinstance(error, KeyboardInterrupt) else None
        self.is_printed = False

    def offer(self, turn: int = 0) -> None:
        """Print it, unless enough others do."""
        kind = f"{self._kind} {turn}"
        self.is_printed = _tickets.say(self._text, kind, self._gist)
        # Many programs silence all ranks but the first.
        if self.is_printed and sys.stderr is not sys.__stderr__:
            with contextlib.redirect_stderr(sys.__stderr__):
                self.is_printed = _tickets.say(self._last_words, f"{kind} in short", self._gist)

    def see_printed(self) -> None:
        """Returns only once this rank has printed it: an abort could cut another's copy short."""
        for turn in range(1, _DEFERENCES + 1):
            if not self.is_printed:
                _drain_output()
                time.sleep(_DEFERENCE_SECONDS)  # the job normally ends here
                self.offer(turn)
        if not self.is_printed:
            reports.say(self._text)
        _drain_output()


def _status_of(error: BaseException) -> int:
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _drain_output() -> None:
    """A launcher that learns of an abort drops what is still in the ranks' pipes."""
    for stream in (sys.stdout, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    deadline = time.monotonic() + _DRAIN_SECONDS
    while any(map(_is_unread, (1, 2))) and time.monotonic() < deadline:
        time.sleep(0.001)
    time.sleep(_FORWARD_SECONDS)


def _is_unread(descriptor: int) -> bool:
    try:
        is_pipe = stat.S_ISFIFO(os.fstat(descriptor).st_mode)
        return is_pipe and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def install_hook() -> None:
    """Runs on import, since a rank may fail before its first collective. It starts no MPI."""
    global _hook_is_wanted
    os.register_at_fork(after_in_child=_note_fork)
    _hook_is_wanted = _environment.flag("MPICOLL_EXCEPTHOOK", True)
    if _hook_is_wanted:
        sys.excepthook = functools.partial(_on_uncaught, sys.excepthook)


def _note_fork() -> None:
    global is_forked_from_rank
    is_forked_from_rank = _mpi.is_running()


def is_rank() -> bool:
    """Whether MPI runs in this very process, rather than in one that it was forked from."""
    return not is_forked_from_rank and _mpi.is_running()


def _on_uncaught(
    previous: _Hook, kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    # GUI toolkits and loggers call the hook for errors that the program survives.
    if error is not _uncaught_error() or not (end := _way_to_end_job()):
        previous(kind, error, trace)
        return
    if isinstance(sys.stderr, io.StringIO):
        sys.stderr = sys.__stderr__  # PyTorch's hook prints what we wrote only if we return
    # One write for the whole traceback, so that those of several ranks are not shuffled.
    report = io.StringIO()
    try:
        if previous is sys.__excepthook__:
            with contextlib.redirect_stderr(report):
                previous(kind, error, trace)
        else:
            previous(kind, error, trace)
    except SystemExit:
        pass
    except BaseException as failure_of_hook:
        traceback.print_exception(error, file=report)
        traceback.print_exception(failure_of_hook, chain=False, file=report)
    end(error, report.getvalue())


def end_job_if_hook_was_replaced() -> None:
    """For the exit: a hook that was set after ours may not have called it."""
    if _hook_is_wanted and (error := _uncaught_error()) and (end := _way_to_end_job()):
        end(error, "")


def _uncaught_error() -> BaseException | None:
    """The exception that ends the program, if there is one."""
    if sys.flags.inspect or hasattr(sys, "ps1"):
        return None  # a prompt follows
    error: BaseException | None = getattr(sys, "last_value", None)
    trace: TracebackType | None = getattr(sys, "last_traceback", None)
    # pytest and debuggers also set these, for exceptions that they caught further in.
    frame = trace.tb_frame if trace else None
    if frame and not frame.f_back and frame.f_code.co_name in ("<module>", "_run_module_as_main"):
        return error
    return None


def _way_to_end_job() -> Callable[[BaseException, str], None] | None:
    """None if no other rank can be waiting for this process."""
    if is_rank():
        return end_job if MPI.COMM_WORLD.size > 1 else None
    has_had_mpi = _mpi.is_imported() and MPI.Is_initialized()
    if has_had_mpi or not (found := early_abort.find()):
        return None
    task, abort = found

    def end_before_mpi(error: BaseException, report: str) -> None:
        try:
            cause = _Cause(task, error, report)
            cause.offer()
            cause.see_printed()
        finally:
            abort(_status_of(error))
            os._exit(_status_of(error))

    return end_before_mpi


def watch_mpi4py_abort() -> None:
    """`python -m mpi4py` turns a non-zero exit into an abort, but only after our exit handler.

    That handler must then wait for nobody. mpi4py has no way to read the status back, so this
    listens to its being set.
    """
    module: Any = sys.modules["mpi4py.MPI"]
    if not (set_status := getattr(module, "_set_abort_status", None)):
        return

    def note_and_set(status: int) -> None:
        global status_for_mpi4py
        set_status(status)
        status_for_mpi4py = status

    module._set_abort_status = note_and_set
