"""Telling ranks that share no window which call this one has made.

Some mismatches send no message to the rank that could notice them. So a rank that has waited long
sends a note to those that it waits for, which read it when they too wait long, or exit. A rank that
has found a mismatch also exchanges notes, to show the other calls in its error.
"""

from __future__ import annotations

import threading
import time
import zlib
from collections.abc import Sequence
from typing import NamedTuple

from mpicoll._diagnosis import failures, mismatches, reports, threads
from mpicoll._diagnosis.views import Channel, Operation
from mpicoll._errors import CollectiveMismatch
from mpicoll._mpi import MPI
from mpicoll._native.layout import DONE, PENDING
from mpicoll._transports import tags
from mpicoll._tuning import HISTORY_LENGTH, NOTE_AFTER_SECONDS

_LONGEST_TEXT, _END_OF_TAG = 500, 24
_NEARBY_RANKS = 8  # on each side
_NAP_SECONDS = 0.001
_UNKNOWN_CALL = "another call or tag, or a message of another shape"


class _Note(NamedTuple):
    rank: int
    sequence: int
    digest: int  # of all that the ranks must agree on
    is_auto: bool  # whether its transport is one that "auto" chooses across nodes
    description: str
    tag: str
    is_found: bool  # whether its sender has found a mismatch in a call of the whole group


class Notes:
    """Those of one group."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._lock = channel, threading.RLock()
        #: By peer, the synchronous sends of the notes that it has not yet read.
        self._unread: dict[int, list[MPI.Request]] = {}
        self._unsent: dict[int, _Note] = {}
        self._received: list[_Note] = []
        #: By the sequence of a call that `check` has raised for, the peers that it has told so.
        self._answered: dict[int, set[int]] = {}

    def move_to(self, channel: Channel) -> None:
        """That one has taken over the communicator."""
        self._channel = channel

    def send(self, operation: Operation) -> None:
        """For a long wait. A peer that is always late reads none, so they must not pile up."""
        with self._lock:
            self._unsent |= dict.fromkeys(operation.plan.partners, _note_of(operation))
            self._exchange()

    def check(self) -> None:
        """Raise if a peer waits for this rank in another call than it has made."""
        channel = self._channel
        if channel.window or not threads.may_call_mpi():
            return
        with self._lock:
            self._exchange()
            calls = (*channel.history, *channel.pending) if self._received else ()
            known = {operation.sequence: operation for operation in calls}
            latest = max(known, default=-1)
            notes, self._received = self._received, []
            ripe = []
            for note in notes:
                operation = known.get(note.sequence)
                if note.sequence > latest or (operation and _will_explain(operation, note)):
                    self._received.append(note)
                elif operation:
                    ripe.append((operation, note))
        for operation, note in ripe:
            self._compare(operation, note)

    def explain(self, operation: Operation, sender: int | None) -> CollectiveMismatch:
        """For a mismatch that it has found. `sender` sent the message that showed it, if known."""
        channel, own = self._channel, _note_of(operation, has_failed=True)
        is_local = operation.pattern.is_among_neighbours
        peers = operation.plan.partners if is_local else _nearby(channel.rank, channel.size)
        awaited = peers if sender is None else [sender]
        notes = self._ask(own, peers, awaited) if threads.may_call_mpi() else {}
        calls = _texts([own, *notes.values()])
        if sender is not None:
            unlisted = ", or a list of neighbours without this rank"
            calls.setdefault(sender, _UNKNOWN_CALL + unlisted * reports.is_roll_call(operation))
        elif len(set(calls.values())) == 1:
            silent = (rank for rank in operation.pattern.peers if rank not in calls)
            calls |= dict.fromkeys(silent, f"perhaps {_UNKNOWN_CALL}")
        subject = reports.PendingOperation(operation).headline()
        error = reports.mismatch(subject, channel, dict(sorted(calls.items())), operation.call_site)
        if len(set(calls.values())) == 1 and any(x.digest != own.digest for x in notes.values()):
            channel.break_off("calls that look alike did not match")
            return CollectiveMismatch(f"{error}\n  an earlier call has left the ranks out of step")
        return error

    def _ask(self, own: _Note, peers: Sequence[int], awaited: Sequence[int]) -> dict[int, _Note]:
        """The peers' notes on the same call. Those that do not use its result may send none."""
        deadline = time.monotonic() + NOTE_AFTER_SECONDS
        with self._lock:
            for peer in peers:
                self._post(peer, own)
            while True:
                self._exchange()
                found = {x.rank: x for x in self._received if x.sequence == own.sequence}
                if found.keys() >= set(awaited) or time.monotonic() >= deadline:
                    break
                time.sleep(_NAP_SECONDS)
            oldest = own.sequence - HISTORY_LENGTH
            self._received = [x for x in self._received if oldest <= x.sequence != own.sequence]
        return found

    def _exchange(self) -> None:
        for peer, requests in list(self._unread.items()):
            if MPI.Request.Testall(requests):
                del self._unread[peer]
        for peer in self._unsent.keys() - self._unread.keys():
            self._post(peer, self._unsent.pop(peer))
        while message := self._channel.comm.improbe(MPI.ANY_SOURCE, tags.NOTE):
            self._received.append(message.recv())

    def _post(self, peer: int, note: _Note) -> None:
        # In a failed job the peer may have finalized MPI, and then a send can block for good.
        if not (self._channel.farewells.has_left or failures.first):
            request = self._channel.comm.issend(note, peer, tags.NOTE)
            self._unread.setdefault(peer, []).append(request)

    def _compare(self, operation: Operation, note: _Note) -> None:
        channel, own = self._channel, _note_of(operation)
        is_alike = (own.digest, own.is_auto) == (note.digest, note.is_auto)
        if is_alike and note.rank in operation.pattern.peers:
            return
        if operation.status not in (PENDING, DONE) and own.is_auto == note.is_auto:
            return  # its own wait raises
        # An answer is a note too, and the error may come in a wait on any group. So both go once.
        with self._lock:
            has_raised = note.sequence in self._answered
            if note.rank not in (answered := self._answered.setdefault(note.sequence, set())):
                answered.add(note.rank)
                self._post(note.rank, own)
        if has_raised:
            return
        peer = reports.name_ranks(channel, [note.rank])
        channel.break_off(f"call {note.sequence} did not match that of {peer}", note.sequence)
        subject = reports.PendingOperation(operation).headline()
        if is_alike and reports.is_roll_call(operation):
            raise mismatches.not_mutual(subject, channel, note.rank, channel.rank)
        calls = dict(sorted(_texts([own, note]).items()))
        raise reports.mismatch(subject, channel, calls, operation.call_site)


def _note_of(operation: Operation, has_failed: bool = False) -> _Note:
    pattern = operation.pattern
    signature, text = operation.resolved((pattern.signature, pattern.description))
    text, tag = reports.abridged(text, _LONGEST_TEXT), _quoted(operation.tag)
    return _Note(
        *(operation.channel.rank, operation.sequence, (signature + operation.salt) % 2**64),
        *(operation.transport in ("nodes", "pairs"), text, tag),
        is_found=has_failed and not pattern.is_among_neighbours,
    )


def _quoted(tag: str) -> str:
    """A long one keeps its ends and a checksum, as it does on the window."""
    if len(tag) <= 3 * _END_OF_TAG:
        return "'" + tag + "'"
    return f"'{tag[:_END_OF_TAG]}...{tag[-_END_OF_TAG:]}' #{zlib.crc32(tag.encode())}"


def _nearby(rank: int, size: int) -> list[int]:
    """Each of them has this rank among its own, and some rank is next to one that differs."""
    ranks = {(rank + distance) % size for distance in range(-_NEARBY_RANKS, _NEARBY_RANKS + 1)}
    return sorted(ranks - {rank})


def _will_explain(operation: Operation, note: _Note) -> bool:
    """Whether the operation finds the same mismatch by itself, and will then want the note."""
    is_enveloped = operation.transport != "nodes" and not operation.pattern.is_among_neighbours
    return note.is_found and is_enveloped and not operation.is_over


def _texts(notes: Sequence[_Note]) -> dict[int, str]:
    """With the tags and the transports, if those differ."""
    texts = {note.rank: note.description for note in notes}
    for note in notes if len({note.tag for note in notes}) > 1 else ():
        texts[note.rank] += f", tag {note.tag}"
    for note in notes if len({note.is_auto for note in notes}) > 1 else ():
        texts[note.rank] += f" on transport {'auto' if note.is_auto else 'mpi'!r}"
    return texts
