"""What the reports read of the engine's channels and operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from mpicoll._diagnosis.farewell import Break, Farewells
from mpicoll._model.pattern import Pattern
from mpicoll._transports.topology import Link


class Channel(Link, Protocol):
    name: str
    rank: int
    size: int
    started: int
    world_ranks: tuple[int, ...]
    farewells: Farewells
    notes: Any

    @property
    def pending(self) -> Sequence[Operation]: ...
    @property
    def history(self) -> Sequence[Operation]: ...
    def break_off(self, cause: str, sequence: int | None = None) -> None: ...
    def join_break(self, news: Break) -> None: ...


class Operation(Protocol):
    sequence: int
    tag: str
    is_over: int
    progress: int
    salt: int
    status: int
    plan: Any

    @property
    def channel(self) -> Channel: ...
    @property
    def pattern(self) -> Pattern: ...
    @property
    def transport(self) -> str: ...
    @property
    def call_site(self) -> str: ...
    def resolved(self, value: Any) -> Any:
        """A number or text of the pattern, with this operation's lengths."""


class Subject(Protocol):
    """What is being waited for."""

    def headline(self) -> str:
        """One line that names it."""

    def details(self) -> list[str]:
        """What else is known, a line each."""

    def not_arrived(self) -> list[int]:
        """The world ranks that are known to hold it up. Makes no MPI call."""

    def keep_mpi_moving(self) -> None:
        """Peers may be blocked on the caller's own messages, which advance only inside MPI."""

    def check_peers(self) -> None:
        """Raise CollectiveError if a rank that it needs has left."""
