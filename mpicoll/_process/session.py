"""The life of mpicoll in a process: its first use of MPI, its channels, and its exit."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import threading
from typing import Any

from mpicoll import _environment
from mpicoll._config import default_config
from mpicoll._diagnosis import beacons, compiling, history, history_requests, reports, trace
from mpicoll._diagnosis.farewell import Farewell
from mpicoll._diagnosis.views import Subject
from mpicoll._engine import background, waiting
from mpicoll._engine.channel import Channel
from mpicoll._engine.operation import unreported_failures
from mpicoll._errors import CollectiveError
from mpicoll._mpi import MPI
from mpicoll._native import cache
from mpicoll._native.memory import free_list
from mpicoll._process import failure, fork, launch_guard
from mpicoll._transports import mpi_ops, window

#: The open channels.
channels: list[Channel] = []
#: Channels whose communicator the caller has freed, until their peers are done with them too.
freed_channels: list[Channel] = []
#: Groups that some thread is still making.
unfinished_openings: set[Subject] = set()

_TOO_LATE = "mpicoll has shut down; register exit handlers that use it after importing it"
_lock = threading.RLock()
_has_started = _has_shut_down = False


def start() -> None:
    """Make sure that MPI runs and that mpicoll may use it. Cheap after the first call."""
    global _has_started
    if MPI.Is_finalized():
        raise CollectiveError(
            "MPI has been finalized; call MPI.Finalize() after the last collective"
        )
    if _has_shut_down:
        raise CollectiveError(_TOO_LATE)
    if failure.is_forked_from_rank:
        raise CollectiveError(fork.WHY_REFUSED)
    if _has_started:
        return
    if not MPI.Is_initialized():
        raise CollectiveError("MPI is not initialized; call MPI.Init_thread() before using mpicoll")
    with _lock:
        if _has_started:
            return
        launch_guard.check()
        # A bad environment variable must surface now, not in the middle of an operation.
        default_config(), free_list.cap_bytes(), waiting.warn_after_seconds()
        background.is_enabled(), window.is_enabled()
        _environment.warn_of_unknown()
        trace.start()
        waiting.lookouts.append(_check_notes)
        history.start(channels)
        history_requests.start()
        failure.watch_mpi4py_abort()
        # MPI_Finalize begins by deleting the attributes of COMM_SELF, while MPI still works.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_on_finalize), True)
        _stop_progress_before_finalize()
        _has_started = True


def progress() -> None:
    """Advance every pending collective as far as it goes without waiting for a peer.

    The progress thread does this by itself. Call it during long computations when there is no
    such thread: with MPICOLL_PROGRESS=0, or below MPI_THREAD_MULTIPLE.

    >>> total = all_reduce(1, "sum", WORLD)
    >>> while not total.is_completed():
    ...     progress()
    """
    for channel in list(channels):
        for operation in channel.pending:
            operation.test()


def _check_notes() -> None:
    for channel in list(channels):
        channel.notes.check()


def exited_world_ranks() -> set[int]:
    """Those that are known to have reached their exit."""
    with _lock:
        return {
            channel.world_ranks[rank]
            for channel in list(channels)
            for rank, farewell in channel.farewells.collect().items()
            if farewell.exiting and channel.world_ranks[rank] >= 0  # not of a spawned world
        }


def close_freed_channels() -> None:
    """Release what can be released without waiting."""
    with _lock:
        for channel in () if failure.is_forked_from_rank else list(freed_channels):
            if not all(operation.advance() for operation in channel.pending):
                continue
            farewells = channel.farewells
            farewells.send(Farewell(channel.started, exiting=False))
            if farewells.are_exchanged() and not any(
                f.exiting for f in farewells.received.values()
            ):
                freed_channels.remove(channel)
                channels.remove(channel)
                channel.close()


def _stop_progress_before_finalize() -> None:
    """MPI_Finalize calls back too late for this: MPICH has switched off its locks by then."""
    module: Any = sys.modules["mpi4py.MPI"]
    finalize = module.Finalize

    @functools.wraps(finalize)
    def stop_and_finalize() -> None:
        background.stop()
        finalize()

    module.Finalize = stop_and_finalize


def _on_finalize(*_: object) -> None:
    # From a `finally` block, this exception may never get as far as being printed.
    handling = f" while handling {error!r}" if (error := sys.exception()) else ""
    _shut_down(f"called MPI.Finalize(){handling}", "MPI has been finalized")


def _at_exit() -> None:
    failure.end_job_if_hook_was_replaced()
    if not failure.is_rank():
        return
    if (status := failure.status_for_mpi4py) and MPI.COMM_WORLD.size > 1:
        failure.announce(SystemExit(status))
        background.stop()
        return
    if not _has_started and trace.is_enabled():
        start()  # the other ranks will ask for this one's part of the trace
    _shut_down("reached the end of the program or sys.exit()", _TOO_LATE)


def _shut_down(how: str, why_refused: str) -> None:
    global _has_shut_down
    if _has_shut_down:
        return
    _has_shut_down = True
    history.note_leaving(how)
    if beacon := beacons.light(beacons.EXITED):
        beacon.detach()  # it must outlast the interpreter, since MPI_Finalize does
    if not _has_started:
        return
    try:
        background.stop()
        _finish_everything()
        trace.write()
    except BaseException as error:
        error.add_note(f"  this was found as the rank {how}")
        failure.end_job(error)
    for channel in channels:
        channel.refuse_calls(why_refused)
    mpi_ops.free_datatypes()


def _finish_everything() -> None:
    for opening in list(unfinished_openings):
        raise CollectiveError(f"{opening.headline()} had not finished at exit")
    # Farewells go first: a peer may not start what we wait for until it learns that we left.
    for channel in channels:
        channel.farewells.send(Farewell(channel.started, True, not channel.pending))
    for channel in channels:
        for operation in channel.pending:
            operation.complete(None)
    for operation in unreported_failures:
        raise operation.watch.error or CollectiveError()
    for channel in channels:
        channel.farewells.send(Farewell(channel.started, exiting=True))
    # This waits no longer than MPI_Finalize would, and leaves no message unreceived.
    # Ranks often wait long for one that writes the output, so only a rank that left alone warns.
    waiting.block(_all_have_left, reports.Exit(), None, lambda: not exited_world_ranks())


def _all_have_left() -> bool:
    exchanged = [channel.farewells.are_exchanged() for channel in channels]
    for channel in channels:
        for rank, farewell in channel.farewells.received.items():
            if farewell.started < channel.started:
                raise CollectiveError(
                    f"{reports.name_ranks(channel, [rank])} exited after {farewell.started} calls "
                    f"on group {channel.name!r}, where this rank made {channel.started}"
                )
    return all(exchanged)


# Registered on import, so that it runs after the exit handlers of the program that imports us.
atexit.register(_at_exit)
failure.install_hook()
cache.listeners.append(compiling.announce)
os.register_at_fork(after_in_child=lambda: fork.disown(channels))
