"""The thread that acts for a rank whose main thread is busy or stuck.

It answers the requests that come to the rank's beacon, from its node's watcher or from another
rank. Now and then it also looks at the board, for the whole node. It makes no MPI call but the
abort.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mpicoll import _environment, _mpi
from mpicoll._diagnosis import beacons, board, failures, history, job
from mpicoll._diagnosis.failures import Failure
from mpicoll._mpi import MPI
from mpicoll._native import capi
from mpicoll._native.memory import handover, share
from mpicoll._process import late_calls, open_files
from mpicoll._watcher import orders

#: A node looks at the board once in so many seconds. Its ranks take turns at that.
_LOOK_SECONDS = 1.0
_READ_SECONDS = 5.0
_GRACE_SECONDS = 300.0
_PR_SET_PTRACER, _PR_SET_PTRACER_ANY = 0x59616D61, -1

_listener: _Listener | None = None


def grace_seconds() -> float:
    chosen = _environment.amount("MPICOLL_GRACE", "seconds")
    is_word = _environment.text("MPICOLL_GRACE").isalpha()  # `off` lifts the limit, and 0 does not
    return _GRACE_SECONDS if chosen is None else float("inf") if is_word else chosen


def start() -> None:
    """If this process is one of several ranks. It may be called again once MPI has started."""
    global _listener
    if _listener is None and job.rank_and_size()[1] > 1:
        _listener = capi.keep_forever(_Listener())


def is_listening() -> bool:
    """If not, this process has no peers, or is a subprocess that inherited a rank's variables."""
    return bool(_listener and _listener.beacon and _listener.beacon.fileno() >= 0)


def hear_of(failure: Failure) -> None:
    """Note the failure, and see to it that this node has a watcher."""
    _note(failure)
    with contextlib.suppress(OSError, ValueError):  # `failure.before_exit` finds that there is none
        orders.start_watcher(orders.AFTER_FAILURE, failures.first or failure, grace_seconds())


def _note(failure: Failure) -> None:
    failures.note(failure)
    late_calls.guard()
    _open_to_watcher()


def _open_to_watcher() -> None:
    """Let it see this process's memory, as MPI libraries let peers, and tell our threads apart."""
    ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_long(_PR_SET_PTRACER_ANY), 0, 0, 0)
    for thread in threading.enumerate():
        if thread.name.startswith(orders.OWN_THREADS):
            with contextlib.suppress(OSError):
                Path(f"/proc/self/task/{thread.native_id}/comm").write_text(thread.name)


class _Listener:
    def __init__(self) -> None:
        self.beacon = beacons.light(beacons.LISTENING)
        folder = job.folder()
        self._request = folder and folder.parent / board.REQUEST
        is_alone = job.is_on_one_node(job.rank_and_size()[1])
        self._failure = None if is_alone else folder and folder / board.FAILURE
        # What is on the board already was not meant for this job, unless it is posted again.
        self._old_request, self._old_failure = map(_posted_at, (self._request, self._failure))
        local_size = share.ranks_on_node()
        self._period = _LOOK_SECONDS * local_size
        self._first_turn = _LOOK_SECONDS * (1 + job.rank_and_size()[0] % local_size)
        if self.beacon:
            os.register_at_fork(after_in_child=self.beacon.close)
            threading.Thread(
                target=self._run, args=(self.beacon,), name="mpicoll-listen", daemon=True
            ).start()

    def _run(self, beacon: socket.socket) -> None:
        # A signal delivered here would not interrupt whatever the main thread is blocked in.
        faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        poll = select.poll()
        poll.register(beacon, select.POLLIN)
        next_look = time.monotonic() + self._first_turn
        with contextlib.suppress(OSError):  # the program has closed our descriptors
            while True:
                wait = max(next_look - time.monotonic(), 0) * 1000 if self._request else None
                if poll.poll(wait):
                    self._answer(beacon.accept()[0])
                else:
                    self._look_at_board()
                    next_look = time.monotonic() + self._period

    def _answer(self, connection: socket.socket) -> None:
        answers: dict[str, Callable[[Any], None]] = {
            orders.WRITE_HISTORY: self._write_history,
            orders.NOTE_FAILURE: _note_failure,
            orders.END_WAITS: _end_waits,
            orders.FLUSH: _flush,
            orders.ABORT: _abort,
        }
        with connection, connection.makefile() as stream, contextlib.suppress(OSError):
            connection.settimeout(_READ_SECONDS)
            if handover.is_own_user(connection) and (text := stream.read()):
                request, argument = json.loads(text)
                answers[request](argument)

    def _look_at_board(self) -> None:
        if (posted := _posted_at(self._request)) not in (None, self._old_request):
            for rank in beacons.lit(beacons.LISTENING):
                if connection := beacons.send_request(rank, orders.WRITE_HISTORY, posted):
                    connection.close()
        note = self._failure and not failures.first and board.read(self._failure)
        if note and note[0] != self._old_failure:
            hear_of(Failure(*note[1]))

    def _write_history(self, posted: float) -> None:
        if posted != self._old_request:
            self._old_request = posted
            history.write("request")


def _posted_at(path: Path | None) -> float | None:
    return note[0] if path and (note := board.read(path)) else None


def _note_failure(fields: list[Any]) -> None:
    _note(Failure(*fields))
    history.write("peer")


def _end_waits(_: None) -> None:
    failures.deadlocks += 1


def _flush(_: None) -> None:
    open_files.flush()
    history.write("peer")


def _abort(status: int) -> None:
    if _mpi.is_running():
        MPI.COMM_WORLD.Abort(status)
