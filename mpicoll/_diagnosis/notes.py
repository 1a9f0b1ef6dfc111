"""Finding the mismatches between nodes that send no message to the rank that could notice them.

A rank that has waited long tells those that it waits for which call it is in. They read that when
they too wait long, or exit.
"""

from __future__ import annotations

from typing import NamedTuple

from mpicoll._diagnosis import mismatches, reports, threads
from mpicoll._diagnosis.views import Channel, Operation
from mpicoll._mpi import MPI
from mpicoll._transports import tags

_LONGEST_TEXT = 500


class _Note(NamedTuple):
    rank: int
    sequence: int
    signature: int
    description: str


class Notes:
    """Those of one group."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._sending: list[MPI.Request] = []
        self._early: list[_Note] = []

    def send(self, operation: Operation) -> None:
        self._sending = [request for request in self._sending if not request.Test()]
        for peer in () if self._channel.farewells.has_left else operation.plan.partners:
            self._sending.append(self._channel.comm.isend(_note_of(operation), peer, tags.NOTE))

    def check(self) -> None:
        """Raise if a peer waits for this rank in another call than it has made."""
        channel = self._channel
        if not (channel.topology.may_mix and threads.may_call_mpi()):
            return
        while message := channel.comm.improbe(MPI.ANY_SOURCE, tags.NOTE):
            self._early.append(message.recv())
        if not self._early or not (history := {x.sequence: x for x in channel.history}):
            return
        notes, latest = self._early, max(history)
        self._early = [note for note in notes if note.sequence > latest]
        for note in notes:
            if (operation := history.get(note.sequence)) is None:
                continue
            own, subject = _note_of(operation), reports.PendingOperation(operation).headline()
            is_expected = note.rank in operation.pattern.peers
            if own.signature == note.signature and is_expected:
                continue
            peer = reports.name_ranks(channel, [note.rank])
            channel.break_off(f"call {note.sequence} did not match that of {peer}", note.sequence)
            if own.signature == note.signature and reports.is_roll_call(operation):
                raise mismatches.not_mutual(subject, channel, note.rank, channel.rank)
            calls = dict(sorted((x.rank, x.description) for x in (own, note)))
            raise reports.mismatch(subject, channel, calls, operation.call_site)


def _note_of(operation: Operation) -> _Note:
    signature, text = operation.resolved(
        (operation.pattern.signature, operation.pattern.description)
    )
    return _Note(operation.channel.rank, operation.sequence, signature, text[:_LONGEST_TEXT])
