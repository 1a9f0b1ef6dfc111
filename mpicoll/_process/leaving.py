"""A rank's exit, and its call of MPI.Finalize(): it finishes its calls and tells its peers."""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
import time
from typing import Any

from mpicoll import _mpi
from mpicoll._diagnosis import beacons, failures, history, job, reports, trace
from mpicoll._diagnosis.failures import Failure
from mpicoll._diagnosis.farewell import HASTE_SECONDS, Farewell
from mpicoll._engine import background, waiting
from mpicoll._engine.channel import Channel
from mpicoll._engine.operation import Operation, unreported_failures
from mpicoll._errors import CollectiveError, CollectiveTimeout
from mpicoll._mpi import MPI
from mpicoll._native import capi
from mpicoll._process import (
    after_python,
    closing,
    exit_status,
    failure,
    listener,
    open_files,
    state,
)
from mpicoll._process.state import channels
from mpicoll._transports import mpi_ops
from mpicoll._watcher import orders

#: A rank that waits longer for its peers flushes its files, which Python would have closed by now.
_FLUSH_AFTER_SECONDS = 1.0
_NAP_SECONDS = 0.002

#: mpi4py's own, if the program's call of it has been put off until the exit.
_postponed_finalize: list[Any] = []


def install_hooks() -> None:
    """On import, so that the exit handlers of the program that imports us run before ours."""
    atexit.register(_at_exit)
    if _mpi.is_imported():
        _wrap_finalize()


def watch_finalize() -> None:
    """Once MPI runs."""
    _wrap_finalize()
    # MPI_Finalize begins by deleting the attributes of COMM_SELF, while MPI still works.
    MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=lambda *_: _before_finalize()), True)


@functools.cache
def _wrap_finalize() -> None:
    """MPI's own callback comes too late to stop a thread: MPICH has switched off its locks."""
    module: Any = sys.modules["mpi4py.MPI"]
    finalize = module.Finalize

    @functools.wraps(finalize)
    def leave_and_finalize() -> None:
        error = sys.exception()
        if failure.is_forked_from_rank:
            return
        if error and exit_status.status_of(error) and failure.ends_job and failure.has_peers():
            # From a `finally` block it would wait for the peers, with the cause yet to be told.
            _postponed_finalize[:] = [finalize]
            return
        if _mpi.is_running():
            _before_finalize()
        finalize()

    module.Finalize = leave_and_finalize


def _before_finalize() -> None:
    handling = f" while handling {error!r}" if (error := sys.exception()) else ""
    _leave(f"called MPI.Finalize(){handling}", "MPI has been finalized")
    if failures.first:
        open_files.flush()  # the job may be aborted before MPI_Finalize returns


def _at_exit() -> None:
    failure.note_uncaught_error()
    if failure.is_forked_from_rank:
        after_python.exit_at_once(failure.status)
        after_python.go_straight_to_exit(finalizes=False)
        return
    if failure.is_rank():
        _leave("reached the end of the program or sys.exit()", state.TOO_LATE)
    elif failure.has_peers():
        _show_exit()
    _let_go_of_tracebacks()
    if failures.first:
        open_files.flush()  # some library may keep them from being closed, as a traceback would
        # MPI cannot be finalized while a thread is still making a group inside it.
        failure.before_exit(may_finalize=not state.unfinished_openings)
    if _postponed_finalize and _mpi.is_running() and not failures.first:
        _postponed_finalize[0]()


def _let_go_of_tracebacks() -> None:
    """Operations outlive the interpreter. Through an error they would keep the program's frames and
    globals alive, whose files Python then never closes."""
    for channel in channels:
        for operation in channel.history:
            if operation.is_watched and (error := operation.watch.error):
                error.__traceback__ = error.__context__ = None


def _show_exit() -> None:
    """For the peers that share no group with this rank."""
    if not (beacon := beacons.light(beacons.EXITED)):
        return
    capi.keep_forever(beacon)  # MPI_Finalize outlasts the interpreter
    rank, size = job.rank_and_size()
    has_world = any(channel.size >= size for channel in channels)
    if failure.ends_job and listener.is_listening() and not (has_world or failures.first):
        lapse = Failure(rank, "an exit before it had started MPI", 1)
        with contextlib.suppress(OSError, ValueError):
            orders.start_watcher(
                orders.AFTER_DEPARTURE, lapse, waiting.warn_after_seconds(), beacon
            )


def _leave(how: str, why_refused: str) -> None:
    if state.has_shut_down:
        return
    with state.lock:
        state.has_shut_down = True
    history.note_leaving(how)
    if failures.first:
        open_files.flush()  # what follows may get stuck, and the job be aborted
    _show_exit()
    background.stop()
    try:
        _finish_calls()
        if not _is_job_failing():
            _wait_for_peers()
    except BaseException as error:
        if not getattr(error, "_follows_failure", False):
            error.add_note(f"  this was found as the rank {how}")
            failure.fail(error)
    if _is_job_failing():
        _say_farewell_in_haste()
        history.write("peer")  # the listener may not get to it before Python is gone
        trace.write_own_part()
    else:
        trace.write()
        closing.disconnect_other_worlds()
        mpi_ops.free_datatypes()
    for channel in channels:
        channel.refuse_calls(why_refused)


def _is_job_failing() -> bool:
    return bool(failures.first or (failure.status and MPI.COMM_WORLD.size > 1))


def _send_farewells(is_last: bool) -> None:
    for channel in channels:
        has_finished = is_last or not channel.pending
        channel.farewells.send(Farewell(channel.started, True, has_finished))


def _finish_calls() -> None:
    """Peers may need any of them, so a hopeless one does not keep us from the other groups."""
    if not _is_job_failing():
        for opening in list(state.unfinished_openings):
            raise CollectiveError(f"{opening.headline()} had not finished at exit")
    # Farewells go first: a peer may not start what we wait for until it learns that we left.
    _send_farewells(is_last=False)
    errors = [error for channel in channels if (error := _finish_calls_on(channel))]
    errors += [operation.watch.error or CollectiveError() for operation in unreported_failures]
    if errors and not failures.first:
        raise errors[0]


def _finish_calls_on(channel: Channel) -> CollectiveError | None:
    try:
        for operation in channel.pending:
            is_over = functools.partial(_advance_all_until, operation)
            waiting.block(
                is_over, reports.PendingOperation(operation), operation.plan.config.timeout
            )
    except CollectiveError as error:
        if isinstance(error, CollectiveTimeout) and not failures.first:
            raise
        return error
    return None


def _advance_all_until(awaited: Operation) -> bool:
    """The progress thread has stopped, and a peer may need another group's call finished first."""
    if awaited.advance():
        return True
    for channel in channels:
        for operation in channel.pending:
            operation.advance()
    time.sleep(0)
    return bool(awaited.is_over)


def _wait_for_peers() -> None:
    """This waits no longer than MPI_Finalize would, and leaves no message unreceived."""
    _send_farewells(is_last=True)
    flush_at = time.monotonic() + _FLUSH_AFTER_SECONDS

    def is_over() -> bool:
        nonlocal flush_at
        if time.monotonic() > flush_at:
            flush_at = float("inf")
            open_files.flush()
        return _all_have_left() or bool(failures.first)

    # Ranks often wait long for one that writes the output, so only a rank that left alone warns.
    waiting.block(is_over, reports.Exit(), None, lambda: not state.exited_world_ranks())


def _all_have_left() -> bool:
    exchanged = [channel.farewells.are_exchanged() for channel in channels]
    for channel in () if failures.first else channels:
        for rank, farewell in channel.farewells.received.items():
            if farewell.started < channel.started:
                raise CollectiveError(
                    f"{reports.name_ranks(channel, [rank])} exited after {farewell.started} calls "
                    f"on group {channel.name!r}, where this rank made {channel.started}"
                )
    return all(exchanged)


def _say_farewell_in_haste() -> None:
    """In a failed job the peers may be stuck, and this rank's files are still open."""
    capi.keep_forever(list(channels))  # MPI may go on using the buffers of their requests
    _send_farewells(is_last=True)
    deadline = time.monotonic() + HASTE_SECONDS
    while time.monotonic() < deadline:
        if all([channel.farewells.are_exchanged() for channel in channels]):  # noqa: C419
            return
        time.sleep(_NAP_SECONDS)
