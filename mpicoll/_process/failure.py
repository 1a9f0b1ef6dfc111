"""A rank that fails: it says why, tells its peers, and then ends as Python always does."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NoReturn

from mpicoll import _environment, _mpi
from mpicoll._diagnosis import beacons, failures, history, job, launcher, quota
from mpicoll._diagnosis.failures import Failure
from mpicoll._errors import CollectiveError
from mpicoll._model.quoting import clipped
from mpicoll._mpi import MPI
from mpicoll._native import capi
from mpicoll._process import (
    after_python,
    exit_status,
    launch_guard,
    listener,
    open_files,
)
from mpicoll._watcher import orders, output

_Hook = Callable[[type[BaseException], BaseException, TracebackType | None], Any]

is_forked_from_rank = False
#: Whether a failure of this process is that of the whole job. MPICOLL_EXCEPTHOOK=0 says no.
ends_job = True
#: With which Python is about to exit, once that is known.
status = 0

#: With which this rank must exit if it has failed, even if the program ends well after that.
_failed_status = 0
#: The latest exception that a runner such as coverage.py has caught, and shown through the hook.
_shown = ""
_tickets = capi.keep_forever(quota.Tickets())  # held until the process ends


def install_hooks() -> None:
    """Runs on import, since a rank may fail before its first collective. It starts no MPI."""
    global ends_job
    os.register_at_fork(after_in_child=_note_fork)
    exit_status.watch(_on_exit)
    ends_job = _environment.flag("MPICOLL_EXCEPTHOOK", True)
    if ends_job:
        sys.excepthook = functools.partial(_on_uncaught, sys.excepthook)


def _note_fork() -> None:
    global is_forked_from_rank
    is_forked_from_rank = _mpi.is_running()


def is_rank() -> bool:
    """Whether MPI runs in this very process, rather than in one that it was forked from."""
    return not is_forked_from_rank and _mpi.is_running()


def has_peers() -> bool:
    """Whether other ranks may be waiting for this process."""
    if is_rank():
        return MPI.COMM_WORLD.size > 1
    if (_mpi.is_imported() and MPI.Is_initialized()) or launch_guard.is_task_farm():
        return False
    # A process further down may be one step of a script, which starts the real rank later.
    return listener.is_listening() and launcher.is_own_child()


def fail(error: BaseException, report: str = "") -> None:
    """Make `error` the end of this rank, and so of the job. `report` is printed before it."""
    global _failed_status
    if failures.has_failed:
        return
    failures.has_failed = True
    listener.start()
    rank, earlier = job.rank_and_size()[0], failures.first
    summary = _summary(error)
    headline = summary.partition("\n")[0]
    is_consequence = all(getattr(each, "_follows_failure", False) for each in _chain(error))
    _failed_status = earlier.status if earlier and is_consequence else exit_status.status_of(error)
    if is_consequence:
        _tickets.say(f"rank {rank} stops: {headline}", "consequence")
    else:
        _print_cause(rank, error, report, headline if report else summary)
    if (note := history.write("error", error)) and not is_consequence:
        _tickets.say(note, "history")
    started = {channel.name: channel.started for channel in history.open_channels()}
    listener.hear_of(Failure(rank, clipped(headline), _failed_status, started))
    if sum(isinstance(each, KeyboardInterrupt) for each in _chain(error)) > 1:
        _abort()
    if isinstance(error, KeyboardInterrupt):
        with contextlib.suppress(ValueError):  # only the main thread may set it
            signal.signal(signal.SIGINT, _abort)


def end_job(error: BaseException, report: str) -> None:
    """`fail` for code that cannot raise, such as a finaliser. Its caller exits at its next step."""
    fail(error, report)
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").startswith("mpicoll."):
        frame = frame.f_back
    if frame:
        frame.f_trace, frame.f_trace_opcodes = _exit_from_trace, True
        sys.settrace(lambda *_: None)  # without a global one, no frame's trace function is called
    elif threading.current_thread() is not threading.main_thread():
        # Native code would go on with a wrong value. The watcher finds this thread stuck.
        threading.Event().wait(None if has_peers() else 0)
        _abort()


def _exit_from_trace(*_: object) -> NoReturn:
    raise SystemExit(_failed_status)


def _summary(error: BaseException) -> str:
    root = _chain(error)[-1]
    if isinstance(error, CollectiveError) and not isinstance(root, CollectiveError):
        # A call in a `finally` block has failed, which matters less than what led there.
        return f"{_one_line(root)}, and then {type(error).__name__}"
    if isinstance(error, SystemExit) and _shown:
        return f"{_one_line(error)}, after {_shown}"
    return "".join(traceback.format_exception_only(error)).strip()


def _one_line(error: BaseException) -> str:
    return clipped(traceback.format_exception_only(error)[0].strip().partition("\n")[0])


def _chain(error: BaseException | None) -> list[BaseException]:
    """It, and the errors during whose handling it arose."""
    chain: list[BaseException] = []
    while error is not None and not any(error is each for each in chain):
        chain.append(error)
        error = error.__context__
    return chain


def _print_cause(rank: int, error: BaseException, report: str, summary: str) -> None:
    """Unless enough other ranks print the same."""
    last_words, kind = f"rank {rank} ends the job: {summary}", type(error).__qualname__
    text = (
        f"rank {rank} failed:\n{report.rstrip()}\nmpicoll: {last_words}" if report else last_words
    )
    gist = "" if isinstance(error, KeyboardInterrupt) else None  # it finds each somewhere else
    # Many programs silence all ranks but the first.
    if _tickets.say(text, kind, gist) and sys.stderr is not sys.__stderr__:
        with contextlib.redirect_stderr(sys.__stderr__):
            _tickets.say(last_words, f"{kind} in short", gist)


def _abort(*_: object) -> NoReturn:
    try:
        open_files.flush()
        output.drain()
    finally:
        if is_rank():
            MPI.COMM_WORLD.Abort(_failed_status)
        os._exit(_failed_status)  # MPICH 5 returns once it has told the launcher


def _on_exit(error: SystemExit) -> None:
    global status
    status = exit_status.status_of(error)
    if status and ends_job and has_peers():
        fail(error)


def _on_uncaught(
    previous: _Hook, kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    global _shown
    # GUI toolkits and loggers call the hook for errors that the program survives.
    if error is not _uncaught_error() or not (ends_job and has_peers()):
        _shown = _one_line(error)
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
    fail(error, report.getvalue())


def note_uncaught_error() -> None:
    """For the exit: a hook that was set after ours may not have called it."""
    global status
    if error := _uncaught_error():
        status = status or exit_status.status_of(error)
        if ends_job and has_peers():
            fail(error)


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


def before_exit(may_finalize: bool) -> None:
    """On a rank of a failed job: arrange that its exit takes no other rank along."""
    assert failures.first is not None
    listener.hear_of(failures.first)
    watcher = beacons.connect(orders.AFTER_FAILURE)
    if _mpi.is_imported():
        # `python -m mpi4py` has told mpi4py to abort, which is only right if nobody else will.
        sys.modules["mpi4py.MPI"]._set_abort_status(0 if watcher else failures.first.status)
    # After Ctrl-C, Python would end by a signal, at which a launcher kills the other ranks.
    leaves_early = not may_finalize or isinstance(_uncaught_error(), KeyboardInterrupt)
    if leaves_early or _failed_status not in (0, status):
        after_python.exit_with(_failed_status or status or failures.first.status)
    if watcher and (cleaning := beacons.light(beacons.CLEANING)):
        after_python.linger(cleaning, watcher)
        capi.keep_forever(beacons.light(beacons.LINGERING))
        if not (may_finalize and is_rank()):
            capi.keep_forever(beacons.light(beacons.UNFINALIZED))
    if leaves_early:
        after_python.go_straight_to_exit(finalizes=may_finalize and is_rank())
