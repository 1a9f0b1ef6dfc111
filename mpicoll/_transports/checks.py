"""How the ranks compare a call that goes straight to MPI.

The call posts all its messages before it returns, since there may be no thread to do so later.
The comparison runs beside them, and ends before any of their data is used. `overruns` says when it
must come first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from mpicoll import _tuning
from mpicoll._model.arithmetic import Arithmetic
from mpicoll._model.lengths import wrapped
from mpicoll._model.pattern import Movement
from mpicoll._mpi import MPI
from mpicoll._native import catalogue, layout
from mpicoll._transports import labels, meeting, mpi_ops, overruns
from mpicoll._transports.mailing import Mailing
from mpicoll._transports.mpi_calls import MpiCalls
from mpicoll._transports.pacing import Turn
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps
from mpicoll._transports.topology import Link, Topology

_HEAD_BYTES = layout.size_of(layout.Envelope)
#: So much data fits into an Envelope.
ENVELOPE_ROOM = _tuning.ENVELOPE_BYTES - _HEAD_BYTES


class Gate(Protocol):
    """What a plan does around posting its MPI call, in the place of returning there."""

    comm: MPI.Intracomm

    def before(self) -> None: ...
    def after(self) -> None: ...


def gate_for(steps: Steps, link: Link, transport: str = "mpi") -> Gate:
    pattern = steps.pattern
    if link.window:
        return OnWindow(steps, link, transport)
    if isinstance(pattern, Movement) and pattern.is_among_neighbours:
        return Labelled(steps, link, pattern, transport)
    return Envelope(steps, link, transport=transport)


def depend_on_earlier_calls(steps: Steps, topology: Topology) -> None:
    """For a call that posts a collective before it is known to match. See `checking.chain`."""
    signature = meeting.signature_in_flight(steps.pattern)
    steps.run("checking.chain", *layout.Chain(topology.posting.address, signature))


def verify(steps: Steps, envelopes: Sequence[Place]) -> None:
    """They lie in SCRATCH, and together hold each rank's part once."""
    offsets = [envelope.offset for envelope in envelopes]
    steps.run("checking.verify", *layout.Count(len(offsets)), *offsets)


def must_come_first(steps: Steps, topology: Topology) -> bool:
    """Whether the comparison must precede the call's posts. Each rank may decide for itself."""
    pattern = steps.pattern
    if not topology.checks_first or (isinstance(pattern, Movement) and not pattern.is_multicast):
        return False
    return bool(steps.nbytes >= _tuning.OVERRUNNING_BYTES)


class OnWindow:
    """Where the whole group has a window, that tells of a mismatch."""

    def __init__(self, steps: Steps, link: Link, transport: str) -> None:
        self._steps, self._link, self._transport, self.comm = steps, link, transport, link.comm
        self._looks_first = overruns.are_possible() and not steps.pattern.is_among_neighbours

    def before(self) -> None:
        if self._looks_first:
            self._announce()
            self._steps.run("checking.look_at_arrived")

    def after(self) -> None:
        if not self._looks_first:
            self._announce()
        meeting.await_peers(self._steps, self._signature, self._steps.pattern.peers)
        if self._mailing:
            self._mailing.check()

    def _announce(self) -> None:
        steps, pattern, window = self._steps, self._steps.pattern, self._link.window
        assert window is not None
        self._mailing = None
        if isinstance(pattern, Movement) and pattern.is_among_neighbours:
            self._mailing = Mailing(steps, pattern, window, has_messages=False)
        else:
            depend_on_earlier_calls(steps, self._link.topology)
        self._signature = meeting.announce(steps, self._transport)


class Envelope:
    """An all-reduce of a fixed size comes first, which therefore ends even if the calls differ.

    Given an arithmetic, it also reduces what the caller packs at `sent` into `received`, and the
    call posts nothing else.
    """

    def __init__(
        self, steps: Steps, link: Link, arithmetic: Arithmetic | None = None, transport: str = "mpi"
    ) -> None:
        self._steps, self._topology, self.comm = steps, link.topology, link.comm
        self._arithmetic, self._transport = arithmetic, transport
        self._own, self._total = (steps.arrays.buffer(_tuning.ENVELOPE_BYTES) for _ in range(2))
        self.sent, self.received = self._own.plus(_HEAD_BYTES), self._total.plus(_HEAD_BYTES)
        steps.write([0] * (ENVELOPE_ROOM // layout.WORD), self.sent)
        rank, size = steps.pattern.rank, steps.pattern.size
        steps.partners = sorted({(rank - 1) % size, (rank + 1) % size} - {rank})

    def before(self) -> None:
        steps, pattern, is_loose = self._steps, self._steps.pattern, self._arithmetic is None
        if is_loose:
            depend_on_earlier_calls(steps, self._topology)
        if self._topology.window:
            meeting.announce(steps, self._transport)
        signature = wrapped(2 * meeting.signature_in_flight(pattern) + is_loose)
        seal = layout.Seal(self._own.offset, signature, pattern.balance, is_loose)
        steps.run("checking.seal", *seal)
        self._turn = Turn(steps, self._topology, 1 + is_loose, is_collective=True)
        self._turn.take()
        op, datatype = mpi_ops.for_envelopes(self._arithmetic or catalogue.GATHERING)
        self._request, calls = steps.requests, MpiCalls(steps, self.comm, self._own, self._total)
        calls.call("Iallreduce", self._own, self._total, 1, datatype, op)
        self._checks_first = is_loose and must_come_first(steps, self._topology)
        if self._checks_first:
            self._compare()

    def after(self) -> None:
        self._turn.pass_on()
        self._steps.add(layout.PAUSE)
        if not self._checks_first:
            self._compare()

    def _compare(self) -> None:
        self._steps.test(self._request, self._request + 1)
        verify(self._steps, [self._total])


class Labelled:
    """Neighbours wait only for each other, so a label goes ahead of each message."""

    def __init__(self, steps: Steps, link: Link, pattern: Movement, transport: str) -> None:
        self._steps, self._topology, self.comm = steps, link.topology, link.comm
        self._transport, self._turn = (
            transport,
            Turn(steps, link.topology, labels.MESSAGES_PER_PEER),
        )
        # The signature differs from that of the same call on the other transports.
        self._labels = labels.Labels(steps, link, pattern, wrapped(pattern.signature + 1))
        self._sent, self._received = (
            {int(peer): steps.arrays.buffer(layout.WORD) for peer in peers if peer != pattern.rank}
            for peers in (pattern.sends, pattern.receives)
        )
        steps.partners = sorted({*self._sent, *self._received})

    def before(self) -> None:
        steps = self._steps
        if self._topology.window:
            meeting.announce(steps, self._transport)
        self._turn.take()
        self._first_request = steps.requests
        for peer, buffer in self._received.items():
            self._labels.receive(peer, buffer)
        for peer, buffer in self._sent.items():
            self._labels.send(peer, buffer)

    def after(self) -> None:
        steps, first_send = self._steps, self._first_request + len(self._received)
        self._turn.pass_on()
        steps.add(layout.PAUSE)
        steps.test(self._first_request, first_send)
        for peer, buffer in self._received.items():
            self._labels.check(peer, buffer)
        steps.test(first_send, first_send + len(self._sent))
