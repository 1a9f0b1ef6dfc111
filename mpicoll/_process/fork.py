"""A forked child shares its parent's window and MPI connections, and must touch neither."""

from __future__ import annotations

from collections.abc import Iterable

from mpicoll._engine.channel import Channel
from mpicoll._native.layout import FORKED, PENDING

WHY_REFUSED = "this process was forked from a rank, and only the rank can communicate"


def disown(channels: Iterable[Channel]) -> None:
    """In the child. Pending results raise from here on, and no step runs."""
    for channel in channels:
        channel.refuse_calls(WHY_REFUSED)
        for operation in channel.pending:
            if operation.status == PENDING:
                operation.status = FORKED
            # The threads that may have held them are gone.
            operation.lock = operation.job = 0
