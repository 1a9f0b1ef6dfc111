"""Writing out this rank's recent calls, and what it is doing now.

Any thread may do so at any time, since nothing here calls MPI once `start` has run.
"""

from __future__ import annotations

import os
import shlex
import socket
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mpicoll._diagnosis import history_file, job, reports
from mpicoll._diagnosis.history_file import Call, Group, History, Reason, Wait
from mpicoll._diagnosis.rank_lists import format_ranks
from mpicoll._diagnosis.views import Channel, Operation, Subject
from mpicoll._errors import CollectiveTimeout
from mpicoll._mpi import MPI
from mpicoll._tuning import HISTORY_LENGTH

_STACK_DEPTH = 30
_ERROR_CHARACTERS = 4000
# A program may poll with short timeouts, and all ranks of a node may fail at once.
_SECONDS_BETWEEN_WRITES: dict[Reason, float] = {"timeout": 5.0, "peer": 1.0}


@dataclass
class _Process:
    channels: Sequence[Channel] = ()
    rank: int = 0
    world_size: int = 0
    #: As text, since an exception would keep the program's frames, and its files, from being freed.
    error: str = ""
    error_stack: list[str] = field(default_factory=list)
    leaving: str = ""
    timed_out: Subject | None = None
    written: dict[Reason, tuple[float, str]] = field(default_factory=dict)  # when, and the note


_process = _Process()
_lock = threading.RLock()  # a signal handler may interrupt a write

#: The waits that have lasted for a while.
long_waits: list[Subject] = []


def start(channels: Sequence[Channel]) -> None:
    _process.channels = channels
    _process.rank, _process.world_size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    job.folder()


def is_enabled() -> bool:
    return _process.world_size > 1 and job.folder() is not None


def open_channels() -> list[Channel]:
    return list(_process.channels)


def note_leaving(how: str) -> None:
    _process.leaving = how


def write_on_timeout(subject: Subject) -> str:
    _process.timed_out = subject  # its wait is over by the time that the error ends the job
    return write("timeout")


def write(reason: Reason, error: BaseException | None = None) -> str:
    """Returns a line for the user, which is empty if the history is off. Never raises OSError."""
    if not is_enabled() or not (target := job.folder()):
        return ""
    with _lock:
        if error and not _process.error:
            _note_error(error)
        now = time.monotonic()
        when, note = _process.written.get(reason, (now, ""))
        if note and now - when < _SECONDS_BETWEEN_WRITES.get(reason, 0):
            return note
        try:
            history_file.save(target, _snapshot("error" if _process.error else reason))
            note = f"call history: python -m mpicoll diagnose {shlex.quote(str(target))}"
        except OSError as problem:
            note = f"the call history could not be written ({problem}); set MPICOLL_HISTORY_DIR"
        _process.written[reason] = (now, note)
        return note


def _note_error(error: BaseException) -> None:
    text = "".join(traceback.format_exception_only(error)).strip()
    _process.error = reports.abridged(text, _ERROR_CHARACTERS)
    _process.error_stack = reports.callers_sites(traceback.walk_tb(error.__traceback__))
    if not isinstance(error, CollectiveTimeout):
        _process.timed_out = None


def _snapshot(reason: Reason) -> History:
    waits = list(long_waits)
    if _process.error and _process.timed_out:
        waits.append(_process.timed_out)
    return History(
        version=history_file.VERSION,
        job=job.name(),
        rank=_process.rank,
        world_size=_process.world_size,
        host=socket.gethostname(),
        pid=os.getpid(),
        time=time.time(),
        reason=reason,
        error=_process.error,
        leaving=_process.leaving or _handled_error(),
        stack=(_process.error_stack if _process.error else _main_stack())[-_STACK_DEPTH:],
        waits=[
            Wait(subject=subject.headline(), not_arrived=subject.not_arrived()) for subject in waits
        ],
        groups=[_group(channel) for channel in open_channels()],
    )


def _handled_error() -> str:
    """A rank that is stuck in a `finally` block has not yet been able to say what led there."""
    error: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = error[1] if isinstance(error, tuple) else error  # as Python 3.11 gives it
    return reports.abridged(f"is handling {error!r}") if error else ""


def _main_stack() -> list[str]:
    main = sys._current_frames().get(threading.main_thread().ident or 0)
    return reports.callers_sites(traceback.walk_stack(main))[::-1] if main else []


def _group(channel: Channel) -> Group:
    operations = list(channel.history)
    # A rank may be far ahead of the call that everything is stuck behind.
    pending = channel.pending
    first_kept = operations[0].sequence if operations else 0
    operations[:0] = [old for old in pending if old.sequence < first_kept][:HISTORY_LENGTH]
    missing = (reports.PendingOperation(operation).not_arrived() for operation in pending)
    return Group(
        name=channel.name,
        ranks=format_ranks(channel.world_ranks),
        started=operations[-1].sequence + 1 if operations else 0,
        not_arrived=next(filter(None, missing), []),
        calls=[_call(operation) for operation in operations],
    )


def _call(operation: Operation) -> Call:
    pattern = operation.pattern
    # The rounds of check mode all match each other. What counts is the calls that they compare.
    subject = getattr(pattern, "subject", pattern)
    text, signature, balance = operation.resolved(
        (pattern.description, subject.signature, subject.balance)
    )
    return Call(
        sequence=operation.sequence,
        call=reports.abridged(text),
        signature=f"{signature % 2**64:x}" + ("" if subject is pattern else "-check"),
        balance=f"{balance % 2**64:x}",
        transport=operation.transport,
        tag=operation.tag,
        site=operation.call_site,
        finished=bool(operation.is_over),
    )
