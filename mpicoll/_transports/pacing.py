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


def await_turn(steps: Steps, topology: Topology, messages: int) -> None:
    """It comes before the first post, of a call that sends at most so many messages to one peer.

    The call may return here, so it must have read its inputs and published its slot.
    """
    if topology.is_paced:
        pace = layout.Pace(topology.posting.address, _in_flight.address, messages)
        steps.run("pacing.admit", *pace)
        steps.run_finally("pacing.release", *pace)
        steps.needs_errand = True


def pass_turn(steps: Steps, topology: Topology) -> None:
    """It comes after the posts on the group's communicator, which must keep the calls' order."""
    if topology.is_paced:
        steps.run("pacing.pass_turn", topology.posting.address)
