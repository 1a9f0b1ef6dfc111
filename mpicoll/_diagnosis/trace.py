"""Recording a timeline of the collectives, when MPICOLL_TRACE names a file."""

from __future__ import annotations

import functools
import os
import sys
import time
from pathlib import Path

from mpicoll import _environment
from mpicoll._diagnosis import timeline
from mpicoll._diagnosis.timeline import Event
from mpicoll._diagnosis.views import Operation
from mpicoll._mpi import MPI

_MAX_EVENTS = 200_000  # a rank's; viewers give up on traces not much longer
_CLOCK_ROUNDS = 8

_events: list[Event] = []
now = functools.partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)


@functools.cache
def _path() -> Path | None:
    if not _environment.text("MPICOLL_TRACE"):
        return None
    chosen = _environment.path("MPICOLL_TRACE", "mpicoll-trace.json")
    return chosen and chosen.absolute()  # the program may change directory


def is_enabled() -> bool:
    return _path() is not None


def start() -> None:
    """Fail now, and not after the run, if the file cannot be written."""
    path = _path()
    if not path or MPI.COMM_WORLD.rank:
        return
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(
            f"MPICOLL_TRACE={str(path)!r} cannot be written; name a file in an existing folder"
        )


def new_event(operation: Operation) -> Event:
    called, pattern = now(), operation.pattern
    call, nbytes = operation.resolved((pattern.description, pattern.nbytes))
    labels = pattern.name, call, operation.tag, operation.channel.name
    return Event(*labels, 0, nbytes, operation.transport, called, called)


def note_start(event: Event, sequence: int) -> None:
    event.sequence, event.posted = sequence, now()
    if len(_events) < _MAX_EVENTS:
        _events.append(event)


def write() -> None:
    """Collect all ranks' events on rank 0. Collective over the world."""
    if not (path := _path()):
        return
    comm = MPI.COMM_WORLD.Dup()
    offset = _clock_offset(comm)
    ranks = comm.gather([event.shifted(offset) for event in _events])
    comm.Free()
    if ranks is not None:
        _save(path, ranks)


def write_own_part() -> None:
    """In a failed job, where the other ranks cannot be counted on, each writes a file."""
    if (path := _path()) and _events:
        rank = MPI.COMM_WORLD.rank
        own = [event.shifted(0) for event in _events]
        _save(path.with_stem(f"{path.stem}-rank-{rank}"), [*[[]] * rank, own], is_quiet=rank > 0)


def _save(path: Path, ranks: list[list[Event]], is_quiet: bool = False) -> None:
    cut_short = any(len(events) == _MAX_EVENTS for events in ranks)
    note = [f"only each rank's first {_MAX_EVENTS:,} calls are included"] * cut_short
    summary = [*timeline.summary(ranks), *note]
    try:
        timeline.save(path, ranks, summary)
        headline = f"mpicoll: trace written to {path}"
    except OSError as error:  # the run's own results matter more than its trace
        headline = f"mpicoll: the trace could not be written: {error}"
    if not is_quiet:
        print(headline, *summary, sep="\n  ", file=sys.stderr, flush=True)


def _clock_offset(comm: MPI.Intracomm) -> int:
    """What to add to this node's clock to read rank 0's, by the quickest of some round trips."""
    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    leaders = comm.Split(MPI.UNDEFINED if node.rank else 0)
    offset = 0
    if leaders:
        if leaders.rank == 0:
            for peer in range(1, leaders.size):
                for _ in range(_CLOCK_ROUNDS):
                    leaders.recv(source=peer)
                    leaders.send(now(), peer)
        else:
            trips = []
            for _ in range(_CLOCK_ROUNDS):
                sent, theirs, back = now(), leaders.sendrecv(None, 0, source=0), now()
                trips.append((back - sent, theirs - (sent + back) // 2))
            offset = min(trips)[1]
        leaders.Free()
    offset = int(node.bcast(offset))
    node.Free()
    return offset
