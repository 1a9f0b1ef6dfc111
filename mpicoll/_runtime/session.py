"""The life of mpicoll in a process: its first use of MPI, its channels, and its exit."""

from __future__ import annotations

import atexit
import os
import threading
import time

from mpicoll import _mpi
from mpicoll._config import default_config
from mpicoll._errors import CollectiveError
from mpicoll._memory import free_list
from mpicoll._mpi import MPI
from mpicoll._runtime import background, failure, launch_guard, reports, trace, waiting
from mpicoll._runtime.channel import Channel
from mpicoll._runtime.farewell import Farewell
from mpicoll._runtime.operation import unreported_failures
from mpicoll._transports import mpi_ops

#: The open channels.
channels: list[Channel] = []
#: Channels whose communicator the caller has freed, until their peers are done with them too.
freed_channels: list[Channel] = []
#: Groups that some thread is still making.
unfinished_openings: set[waiting.Subject] = set()

_EXIT_NAP_SECONDS = 0.0005
_lock = threading.RLock()
_pid = 0  # of the process that started, which a forked child is not
_has_shut_down = False


def start() -> None:
    """Make sure that MPI runs and that mpicoll may use it. Cheap after the first call."""
    global _pid
    if MPI.Is_finalized():
        raise CollectiveError(
            "MPI has been finalized; call MPI.Finalize() after the last collective"
        )
    if _pid:
        return
    if not MPI.Is_initialized():
        raise CollectiveError("MPI is not initialized; call MPI.Init_thread() before using mpicoll")
    with _lock:
        if _pid:
            return
        launch_guard.check()
        # A bad environment variable must surface now, not in the middle of an operation.
        default_config(), free_list.cap_bytes(), waiting.warn_after_seconds()
        background.is_enabled()
        trace.start()
        # MPI_Finalize begins by deleting the attributes of COMM_SELF, while MPI still works.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=_on_finalize), True)
        _pid = os.getpid()


def progress() -> None:
    """Advance every pending collective as far as it goes without waiting for a peer.

    The progress thread does this by itself. Call it during long computations when there is no
    such thread: with MPICOLL_PROGRESS=0, or below MPI_THREAD_MULTIPLE.

    >>> total = all_reduce(1, "sum", WORLD)
    >>> while not total.is_completed():
    ...     progress()
    """
    for channel in list(channels):
        for operation in list(channel.pending.values()):
            operation.test()


def exited_world_ranks() -> set[int]:
    """Those that are known to have reached their exit."""
    with _lock:
        return {
            channel.world_ranks[rank]
            for channel in list(channels)
            for rank, farewell in channel.farewells.collect().items()
            if farewell.exiting
        }


def close_freed_channels() -> None:
    """Release what can be released without waiting."""
    with _lock:
        for channel in list(freed_channels):
            if not all(operation.test() for operation in list(channel.pending.values())):
                continue
            farewells = channel.farewells
            farewells.send(Farewell(channel.started, exiting=False))
            if farewells.are_exchanged() and not any(
                f.exiting for f in farewells.received.values()
            ):
                freed_channels.remove(channel)
                channels.remove(channel)
                channel.comm.Free()
                if channel.window:
                    channel.window.close()


def _on_finalize(*_: object) -> None:
    _shut_down()
    for channel in channels:
        channel.refuse_calls("MPI has been finalized")


def _at_exit() -> None:
    if not _mpi.is_running():
        return
    if not _pid and trace.is_enabled():
        start()  # the other ranks will ask for this one's part of the trace
    if _pid == os.getpid():
        _shut_down()


def _shut_down() -> None:
    global _has_shut_down
    if _has_shut_down:
        return
    _has_shut_down = True
    try:
        _finish_everything()
        trace.write()
    except BaseException as error:
        failure.end_job(error)
    background.stop()
    mpi_ops.free_datatypes()


def _finish_everything() -> None:
    for opening in list(unfinished_openings):
        raise CollectiveError(f"{opening.headline()} had not finished at exit")
    # Farewells go first: a peer may not start what we wait for until it learns that we left.
    for channel in channels:
        channel.farewells.send(Farewell(channel.started, exiting=True))
    for channel in channels:
        for operation in list(channel.pending.values()):
            operation.complete(None)
    for operation in unreported_failures:
        raise operation.error or CollectiveError()
    # This waits no longer than MPI_Finalize would, and leaves no message unreceived.
    for channel in channels:
        while not channel.farewells.are_exchanged():
            time.sleep(_EXIT_NAP_SECONDS)
        for rank, farewell in channel.farewells.received.items():
            if farewell.started < channel.started:
                raise CollectiveError(
                    f"{reports.name_ranks(channel, [rank])} exited after {farewell.started} calls "
                    f"on group {channel.name!r}, where this rank made {channel.started}"
                )


# Registered on import, so that it runs after the exit handlers of the program that imports us.
atexit.register(_at_exit)
