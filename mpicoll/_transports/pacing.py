"""Holding calls back, so that a peer never gets more early messages than its library can store.

`libfabric` says where that is needed. A call that would be over the limit captures its input and
returns as usual. Its messages are posted once earlier calls have ended, by the progress thread or
by a wait. A call ends only when its peers have started it too, so its messages are no longer early.
"""

from __future__ import annotations

from mpicoll._native import layout
from mpicoll._transports.steps import Steps
from mpicoll._transports.topology import Topology

#: The limit holds for each pair of processes, so all groups count together.
_in_flight = layout.Words([0])


class Turn:
    """That of a call which sends at most so many messages to one peer.

    Collectives also take turns where some are posted only once the calls have matched.
    """

    def __init__(
        self, steps: Steps, topology: Topology, messages: int, is_collective: bool = False
    ) -> None:
        self._steps = steps
        self._is_needed = topology.is_paced or (is_collective and topology.checks_first)
        counted = messages if topology.is_paced else 0
        self._pace = layout.Pace(topology.posting.address, _in_flight.address, counted)

    def take(self) -> None:
        """The call may return here, so it must have read its inputs and published its slot."""
        if self._is_needed:
            self._steps.run("pacing.admit", *self._pace)
            self._steps.run_finally("pacing.release", *self._pace)
            self._steps.needs_thread = True

    def pass_on(self) -> None:
        """After the posts on the group's communicator, which must keep the calls' order."""
        if self._is_needed:
            self._steps.run("pacing.pass_turn", *self._pace)
