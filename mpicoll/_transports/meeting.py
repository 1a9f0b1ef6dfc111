"""The steps by which the ranks of a node show each other their calls, and compare them."""

from __future__ import annotations

from collections.abc import Sequence

from mpicoll._model.digests import digest_of_text
from mpicoll._model.lengths import wrapped
from mpicoll._model.pattern import Pattern
from mpicoll._native import layout
from mpicoll._transports.steps import Steps
from mpicoll._transports.window import description_words


def describe(steps: Steps, remark: str = "") -> None:
    """It comes first, since a waiting peer takes the header's line away between distant stores."""
    steps.add(layout.DESCRIBE, description_words(steps.pattern.description + remark))


def announce(steps: Steps, transport: str) -> int:
    """Show the peers that this rank started an operation on another transport.

    They can then name who is missing, and those that chose the window find a mismatch.
    """
    describe(steps, f" on {transport}")
    signature: int = wrapped(signature_in_flight(steps.pattern) + 1)
    publish(steps, signature)
    return signature


def signature_in_flight(pattern: Pattern) -> int:
    """For a call that has gone to MPI. Rounds that differ only in their marks can finish."""
    if pattern.is_round and not pattern.is_among_neighbours:
        return digest_of_text(f"a round of {getattr(pattern, 'flow', 'counts')}")
    return pattern.signature


def publish(steps: Steps, signature: int) -> None:
    # Neighbours compare each message, which tells which two of them differ.
    balance = 0 if steps.pattern.is_among_neighbours else steps.pattern.balance
    steps.add(layout.PUBLISH, layout.Publish(signature, balance))


def meet_peers(steps: Steps, signature: int, local_ranks: Sequence[int]) -> None:
    publish(steps, signature)
    steps.settle()
    await_peers(steps, signature, local_ranks)
    steps.prepare_to_read(local_ranks)


def await_peers(steps: Steps, signature: int, local_ranks: Sequence[int]) -> None:
    steps.add(layout.PAUSE)
    steps.add(layout.AWAIT, [*layout.Await(signature, len(local_ranks)), *local_ranks])
    steps.readers = local_ranks  # who must finish before the payload may be reused
