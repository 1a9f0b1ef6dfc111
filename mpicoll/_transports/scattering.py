"""Keeping an all-to-all from congesting the network: the order of its sends, and their number."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeVar

from mpicoll import _tuning
from mpicoll._mpi import MPI
from mpicoll._transports.mpi_calls import MpiCalls, Tag
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps
from mpicoll._transports.topology import Topology

_Message = TypeVar("_Message")
#: Receives go the other way round, so that a message finds its receive at the head of the queue.
SENDS, RECEIVES = 1, -1


def staggered(
    messages: Mapping[int, _Message], topology: Topology, rank: int, direction: int
) -> dict[int, _Message]:
    """By the distance to the peer's node, and then by that between their places on the nodes.

    So on equal nodes, the ranks' first messages all go to different peers, and so do their next.
    """

    def distance(peer: int) -> tuple[int, int]:
        node = topology.node_of[peer]
        places = topology.local_rank_of[peer] - topology.local_rank_of[rank]
        return (
            direction * (node - topology.node) % len(topology.nodes),
            direction * places % len(topology.nodes[node]),
        )

    return {peer: messages[peer] for peer in sorted(messages, key=distance)}


class ThrottledCalls(MpiCalls):
    """Of a large call's sends it posts only the first. `finish` posts one more as each one ends.

    The peers then need steps that come after the call, so this rank must have a progress thread.
    Receives are never held back, or two ranks could each wait for a send to the other.
    """

    def __init__(self, steps: Steps, comm: MPI.Intracomm, send: Place, receive: Place) -> None:
        super().__init__(steps, comm, send, receive)
        self._requests: list[int] = []
        self._held: list[tuple[Place, int, int, Tag]] = []

    def post(self, name: str, place: Place, nbytes: int, peer: int, tag: Tag = None) -> None:
        if name != "Isend":
            super().post(name, place, nbytes, peer, tag)
        elif self._is_full():
            self._held.append((place, nbytes, peer, tag))
        else:
            self._post_send(place, nbytes, peer, tag)

    def finish(self) -> None:
        """It comes after the calls have matched. A peer in another call would receive nothing."""
        steps, first_held = self._steps, self._steps.requests
        steps.needs_thread |= bool(self._held)
        for oldest, send in enumerate(self._held):
            steps.test(self._requests[oldest], self._requests[oldest] + 1)
            self._post_send(*send)
        steps.test(first_held)

    def _is_full(self) -> bool:
        """A small call is over before the thread would take it on, and congests nothing."""
        has_enough = len(self._requests) >= _tuning.SENDS_IN_FLIGHT
        return has_enough and bool(self._steps.nbytes >= _tuning.BACKGROUND_BYTES)

    def _post_send(self, place: Place, nbytes: int, peer: int, tag: Tag) -> None:
        self._requests.append(self._steps.requests)
        super().post("Isend", place, nbytes, peer, tag)
