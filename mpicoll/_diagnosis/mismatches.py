"""Saying how the ranks' calls differ, once an operation has found that on its node's window."""

from __future__ import annotations

import time

from mpicoll._diagnosis import reports
from mpicoll._diagnosis.views import Channel, Operation
from mpicoll._errors import CollectiveMismatch

_STRAGGLER_SECONDS = 1.0
_LOOKS_ALIKE = "an earlier error, which was caught, has left the ranks out of step"


def explain(operation: Operation, sender: int | None) -> CollectiveMismatch:
    """`sender` is the rank whose message was not as expected, if that is how it was found."""
    channel, sequence = operation.channel, operation.sequence
    subject, window = reports.PendingOperation(operation).headline(), channel.topology.window
    assert window is not None
    if sender in window.index and reports.is_roll_call(operation):
        return not_mutual(subject, channel, channel.rank, sender)
    # The peers of a neighbour exchange may be late.
    deadline = time.monotonic() + _STRAGGLER_SECONDS
    while (
        not all(window.has_arrived(r, sequence) for r in window.index)
        and time.monotonic() < deadline
    ):
        time.sleep(0.001)
    calls = {
        rank: window.description(rank, sequence)
        if window.has_arrived(rank, sequence)
        else "nothing yet"
        for rank in window.index
    }
    for call, text in window.differing_calls(sequence):
        calls[channel.topology.nodes[call.node][call.local_rank]] = text
    far = operation.plan.partners if operation.pattern.is_among_neighbours else ()
    if len(set(calls.values())) == 1:
        calls |= dict.fromkeys(far, "perhaps another call or tag, or a message of another shape")
    error = reports.mismatch(subject, channel, dict(sorted(calls.items())), operation.call_site)
    is_whole = not any(text.endswith("...") or "..., tag '" in text for text in calls.values())
    if len(set(calls.values())) == 1 and is_whole and not operation.pattern.is_among_neighbours:
        channel.break_off("calls that look alike did not match")
        return CollectiveMismatch(f"{error}\n  {_LOOKS_ALIKE}")
    return error


def not_mutual(subject: str, channel: Channel, lister: int, listed: int) -> CollectiveMismatch:
    first, second = reports.name_ranks(channel, [lister]), reports.name_ranks(channel, [listed])
    return CollectiveMismatch(
        f"{subject}: {first} lists {second} among its neighbours, but {second} does not list "
        f"{first}; make the lists mutual"
    )
