"""The interface between the runtime and a transport."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

Buffers = tuple[Any, ...]


class Schedule(Protocol):
    """A pattern made ready for one transport and one memory layout. It serves many calls."""

    @property
    def transport(self) -> str:
        """Its name, for messages and traces."""

    @property
    def post(self) -> Callable[[int, Buffers, Buffers], Any]:
        """`post(sequence, inputs, outputs)` starts the operation and returns a ticket.

        It must not wait for peers, and afterwards they must need nothing more from this rank.
        If it raises, nothing was sent. The caller keeps the ticket and the outputs tuple alive.
        """

    @property
    def poll(self) -> Callable[[Any, int], int]:
        """`poll(ticket, patient)` finishes the operation if it can, and returns a status.

        A patient poll may spin for some microseconds. Several threads may poll at once.
        """

    def job(self, ticket: Any) -> tuple[int, int, int] | None:
        """The address of a native `poll(first, second, patient)` and its first two arguments."""
