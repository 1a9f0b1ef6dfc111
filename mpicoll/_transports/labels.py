"""The word before a message between neighbours, by which its receiver knows a mismatch."""

from __future__ import annotations

from mpicoll._model.lengths import wrapped
from mpicoll._model.pattern import Movement, message_digest
from mpicoll._native.layout import WORD, Label
from mpicoll._transports import tags
from mpicoll._transports.mpi_calls import MpiCalls
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps
from mpicoll._transports.topology import Link

#: A label, and the data if that travels apart from it.
MESSAGES_PER_PEER = 2


class Labels:
    """Each lies at the start of a buffer, where `nbytes` of data may follow it."""

    def __init__(self, steps: Steps, link: Link, pattern: Movement, signature: int) -> None:
        self._steps, self._pattern, self._signature = steps, pattern, signature
        self._calls = MpiCalls(steps, link.comm, Place(0), Place(0))
        self._is_paced = link.topology.is_paced

    def send(self, peer: int, buffer: Place, nbytes: int = 0) -> None:
        pattern = self._pattern
        digest = message_digest(pattern.rank, peer, pattern.sends[peer])
        self._steps.run("checking.stamp", *Label(*buffer, wrapped(self._signature + digest), peer))
        # Without a message in return, only a synchronous send tells that the peer has come.
        name = "Issend" if self._is_paced and peer not in pattern.receives else "Isend"
        self._calls.post(name, buffer, WORD + nbytes, peer, tags.LABELLED)

    def receive(self, peer: int, buffer: Place, nbytes: int = 0) -> None:
        self._calls.post("Irecv", buffer, WORD + nbytes, peer, tags.LABELLED)

    def check(self, peer: int, buffer: Place) -> None:
        """Once the receive is complete."""
        digest = message_digest(peer, self._pattern.rank, self._pattern.receives[peer])
        self._steps.run("checking.expect", *Label(*buffer, wrapped(self._signature + digest), peer))
