"""The transport for a few nodes of one rank each, where every rank sends to every other directly.

A collective begins with one message for each pair of ranks. It holds the sender's Envelope and, if
that fits, all its data for the receiver. Whatever the call, these messages are posted before it
returns. So they need no thread, and they meet even if the ranks' calls differ.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mpicoll import _tuning
from mpicoll._model.lengths import is_always
from mpicoll._mpi import MPI
from mpicoll._native import layout
from mpicoll._native.layout import CACHE_LINE, SCRATCH
from mpicoll._transports import checks, meeting, tags
from mpicoll._transports.mpi_calls import MpiCalls
from mpicoll._transports.pacing import Turn
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps
from mpicoll._transports.topology import Link

TRANSPORT = "pairs"
ENVELOPE_BYTES = layout.size_of(layout.Envelope)
#: The first message, data that travels apart from it, and a second round.
MESSAGES_PER_PEER = 3
_TAG = Place(layout.CALL_NUMBER, tags.GREETINGS.start)


class Envelopes:
    """The first messages of a call."""

    def __init__(self, steps: Steps, link: Link) -> None:
        self._steps, self._topology = steps, link.topology
        self._calls = MpiCalls(steps, link.comm, Place(0), Place(0))
        rank, size = steps.pattern.rank, steps.pattern.size
        #: Each rank begins after itself, so that they do not all send to one at once.
        self.peers = steps.partners = [*range(rank + 1, size), *range(rank)]
        #: So much data rides with an envelope.
        self.room = max(_tuning.RIDING_BYTES // len(self.peers), _tuning.GREETING_BYTES)
        self.capacity = ENVELOPE_BYTES + self.room
        self.inboxes = {peer: self.new(self.room) for peer in self.peers}
        self.own = self.new()
        steps.needs_thread = True  # or a peer might wait for this rank's next MPI call

    def new(self, nbytes: int = 0) -> Place:
        """An envelope, with room behind it that begins at a cache line."""
        return self._steps.arrays.buffer(CACHE_LINE + nbytes).plus(CACHE_LINE - ENVELOPE_BYTES)

    def seal(self, envelopes: Sequence[Place], is_loose: int) -> None:
        """`is_loose` says that this rank posts more before it knows that the calls match."""
        steps, pattern = self._steps, self._steps.pattern
        if self._topology.window:  # whose slot tells the reports that this rank has arrived
            meeting.announce(steps, TRANSPORT)
        seal = layout.Seal(self.own.offset, pattern.signature, pattern.balance, is_loose)
        steps.run("checking.seal", *seal)
        for envelope in envelopes:
            steps.move(self.own, envelope, ENVELOPE_BYTES)

    def receive(self) -> None:
        """The sends must follow at once, since `await_all` takes their requests to come next."""
        self._first_request = self._steps.requests
        for peer, inbox in reversed(self.inboxes.items()):
            self._calls.post("Irecv", inbox, self.capacity, peer, _TAG)

    def send(self, peer: int, envelope: Place, nbytes: int = 0) -> None:
        self._calls.post("Isend", envelope, ENVELOPE_BYTES + nbytes, peer, _TAG)

    def await_all(self) -> None:
        self._steps.test(self._first_request, self._first_request + 2 * len(self.peers))

    def verify(self) -> None:
        checks.verify(self._steps, [self.own, *self.inboxes.values()])


class _Message(NamedTuple):
    data: Place
    nbytes: int
    is_apart: int  # whether it is too long to ride with the envelope


class Messages:
    """At most one to each peer, and one from each.

    Whether a message rides is arithmetic and no decision, so one plan serves changing lengths.
    """

    def __init__(self, steps: Steps, link: Link) -> None:
        self._steps, self._link, self._envelopes = steps, link, Envelopes(steps, link)
        self.peers = self._envelopes.peers
        self._leaving: dict[int, tuple[Place, _Message]] = {}
        self._outboxes: list[Place] = []
        self._arriving: dict[int, _Message] = {}
        #: The source, target and size of the copies into the envelopes, and of those out of them.
        self._loads: list[tuple[Place, Place, int]] = []
        self._unloads: list[tuple[Place, Place, int]] = []

    def outbox(self, peers: Sequence[int], nbytes: int) -> Place:
        """Where the caller is to write the message for these peers."""
        self._outboxes.append(envelope := self._envelopes.new(nbytes))
        message = self._message(envelope.plus(ENVELOPE_BYTES), nbytes)
        self._leaving |= dict.fromkeys(peers, (envelope, message))
        return message.data

    def send(self, peers: Sequence[int], data: Place, nbytes: int) -> None:
        """The data must lie there from `exchange` on, and may be read until that has ended."""
        message = self._message(data, nbytes)
        self._outboxes.append(envelope := self._envelopes.new(_riding(message)))
        self._loads.append((data, envelope.plus(ENVELOPE_BYTES), _riding(message)))
        self._leaving |= dict.fromkeys(peers, (envelope, message))

    def receive(self, peer: int, nbytes: int) -> Place:
        """Where the message will lie."""
        riding = self._envelopes.inboxes[peer].plus(ENVELOPE_BYTES)
        is_apart = nbytes > self._envelopes.room
        apart = self._steps.arrays.buffer(nbytes * is_apart)
        self._arriving[peer] = self._message(apart, nbytes)
        return Place(SCRATCH, is_apart * apart.offset + (1 - is_apart) * riding.offset)

    def receive_into(self, peer: int, target: Place, nbytes: int) -> None:
        message = self._arriving[peer] = self._message(target, nbytes)
        riding = self._envelopes.inboxes[peer].plus(ENVELOPE_BYTES)
        self._unloads.append((riding, target, _riding(message)))

    def exchange(self, *, matches_first: bool) -> None:
        """All inputs must have been read, unless the plan keeps them.

        With `matches_first`, long messages are posted only once the calls have matched. That takes
        a progress thread, and leaves the group usable after a mismatch.
        """
        steps, envelopes = self._steps, self._envelopes
        steps.settle()
        for load in self._loads:
            steps.move(*load)
        messages = [*self._arriving.values(), *(x for _, x in self._leaving.values())]
        is_loose = 0 if matches_first else sum(x.is_apart for x in messages) > 0
        envelopes.seal(self._outboxes, is_loose)
        turn = Turn(steps, self._link.topology, MESSAGES_PER_PEER)
        turn.take()
        envelopes.receive()
        for peer in self.peers:
            envelope, message = self._leaving.get(peer, (envelopes.own, None))
            envelopes.send(peer, envelope, _riding(message) if message else 0)
        first_apart = steps.requests
        if not matches_first:
            self._post_apart()
        turn.pass_on()
        steps.add(layout.PAUSE)
        envelopes.await_all()
        envelopes.verify()
        if matches_first:
            self._post_apart()
        steps.test(first_apart)
        for unload in self._unloads:
            steps.move(*unload)

    def _message(self, data: Place, nbytes: int) -> _Message:
        return _Message(data, nbytes, nbytes > self._envelopes.room)

    def _post_apart(self) -> None:
        calls = MpiCalls(self._steps, self._link.comm, Place(0), Place(0))
        leaving = {peer: message for peer, (_, message) in self._leaving.items()}
        for name, messages in ("Irecv", self._arriving), ("Isend", leaving):
            for peer, (data, nbytes, is_apart) in messages.items():
                if not is_always(is_apart == 0):
                    calls.post(name, data, nbytes, is_apart * peer + (1 - is_apart) * MPI.PROC_NULL)


def _riding(message: _Message) -> int:
    return message.nbytes * (1 - message.is_apart)


class Accompanied:
    """A Gate at which all start MPI's collective, and compare their calls beside it if they may."""

    def __init__(self, steps: Steps, link: Link) -> None:
        self._steps, self._topology, self.comm = steps, link.topology, link.comm
        self._envelopes = Envelopes(steps, link)
        self._turn = Turn(steps, link.topology, messages=2, is_collective=True)
        self._checks_first = checks.must_come_first(steps, link.topology)

    def before(self) -> None:
        checks.depend_on_earlier_calls(self._steps, self._topology)
        self._envelopes.seal((), is_loose=True)
        self._turn.take()
        _post_bare(self._envelopes)
        if self._checks_first:
            self._compare()

    def after(self) -> None:
        self._turn.pass_on()
        self._steps.add(layout.PAUSE)
        if not self._checks_first:
            self._compare()

    def _compare(self) -> None:
        self._envelopes.await_all()
        self._envelopes.verify()


class Checked:
    """A Gate for ranks with threads: MPI's collective starts once the calls have matched."""

    def __init__(self, steps: Steps, link: Link) -> None:
        self._steps, self._envelopes = steps, Envelopes(steps, link)
        self._turn = Turn(steps, link.topology, MESSAGES_PER_PEER)
        self.comm: MPI.Intracomm = link.topology.leaders  # type: ignore[assignment]

    def before(self) -> None:
        steps, envelopes = self._steps, self._envelopes
        steps.run("leading.take_ticket")
        steps.run_finally("leading.pass_turn")
        envelopes.seal((), is_loose=False)
        self._turn.take()
        _post_bare(envelopes)
        self._turn.pass_on()
        steps.add(layout.PAUSE)
        envelopes.await_all()
        steps.run("leading.await_turn")
        envelopes.verify()

    def after(self) -> None:
        self._steps.run("leading.pass_turn")


def _post_bare(envelopes: Envelopes) -> None:
    envelopes.receive()
    for peer in envelopes.peers:
        envelopes.send(peer, envelopes.own)
