"""mpicoll's first use of MPI in a process, and the upkeep of its channels."""

from __future__ import annotations

import os

from mpicoll import _environment, _mpi
from mpicoll._config import default_config
from mpicoll._diagnosis import compiling, history, signals, trace
from mpicoll._engine import background, waiting
from mpicoll._errors import CollectiveError
from mpicoll._mpi import MPI
from mpicoll._native import cache
from mpicoll._native.memory import free_list
from mpicoll._process import (
    closing,
    failure,
    fork,
    late_calls,
    launch_guard,
    leaving,
    listener,
    open_files,
    reuse,
    state,
)
from mpicoll._process.state import channels
from mpicoll._transports import window

_has_started = False


def start() -> None:
    """Make sure that MPI runs and that mpicoll may use it. Cheap after the first call."""
    global _has_started
    if MPI.Is_finalized():
        raise CollectiveError(
            "MPI has been finalized; call MPI.Finalize() after the last collective"
        )
    if state.has_shut_down:
        raise CollectiveError(state.TOO_LATE)
    if failure.is_forked_from_rank:
        raise CollectiveError(fork.WHY_REFUSED)
    if _has_started:
        return
    if not MPI.Is_initialized():
        raise CollectiveError("MPI is not initialized; call MPI.Init_thread() before using mpicoll")
    with state.lock:
        if _has_started:
            return
        launch_guard.check()
        # A bad environment variable must surface now, not in the middle of an operation.
        default_config(), free_list.cap_bytes(), waiting.warn_after_seconds()
        background.is_enabled(), window.is_enabled(), listener.grace_seconds()
        _environment.warn_of_unknown()
        trace.start()
        waiting.lookouts += reuse.announce_frees, _check_notes, late_calls.answer
        history.start(channels)
        signals.start()
        listener.start()
        leaving.watch_finalize()
        _has_started = True


def progress() -> None:
    """Advance every pending collective as far as it can go without waiting for another rank.

    A background thread normally does this for you. There is no such thread if you set
    `MPICOLL_PROGRESS=0`, or if MPI runs below `MPI_THREAD_MULTIPLE`. In those cases, call this now
    and then during a long computation.

    Examples
    --------
    >>> total = all_reduce(1, "sum", WORLD)
    >>> while not total.is_completed():
    ...     progress()
    """
    for channel in list(channels):
        for operation in channel.pending:
            operation.test()


def _flush_if_peers_may_fail() -> None:
    """MPI_Init holds the GIL, so a rank that is aborted in there cannot be asked to do this."""
    if listener.is_listening():
        open_files.flush()


def _check_notes() -> None:
    for channel in list(channels):
        channel.notes.check()


def tidy_up() -> None:
    """Before a group is made, give back what earlier ones no longer need."""
    with state.lock:
        closing.retire_dropped()
        reuse.retire_useless()
        reuse.announce_frees()
        closing.close_retired()


failure.install_hooks()
leaving.install_hooks()
if not launch_guard.is_task_farm():
    listener.start()
_mpi.before_start.append(_flush_if_peers_may_fail)
cache.listeners.append(compiling.announce)
os.register_at_fork(after_in_child=lambda: fork.disown(channels))
