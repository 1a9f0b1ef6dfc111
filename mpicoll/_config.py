"""Options for one call."""

from __future__ import annotations

import functools
import numbers
from dataclasses import dataclass, field
from typing import ClassVar

from mpicoll import _environment

TRANSPORTS = ("auto", "mpi", "shm")


@dataclass(frozen=True)
class Config:
    """Options for a collective. A field that is left out takes its default from the environment.

    transport: "shm" (the shared window), "mpi", or "auto", which takes the window whenever
        the group can share memory. Equal on all ranks. Default: MPICOLL_TRANSPORT.
    copy_input: False lets the collective read the input until the result has been awaited.
    timeout: seconds that a wait may block before CollectiveTimeout. Default: MPICOLL_TIMEOUT.
    check: compare the ranks' calls before sending anything, which makes the call wait for
        its peers. Equal on all ranks. Default: MPICOLL_CHECK.

    >>> all_reduce(1, "sum", WORLD, config=Config(transport="mpi", timeout=30)).tolist()
    2
    """

    transport: str = field(
        default_factory=lambda: _environment.choice("MPICOLL_TRANSPORT", TRANSPORTS, "auto")
    )
    copy_input: bool = True
    timeout: float | None = field(
        default_factory=lambda: _environment.amount("MPICOLL_TIMEOUT", "seconds") or None
    )
    check: bool = field(default_factory=lambda: _environment.flag("MPICOLL_CHECK", False))

    #: Stands for it in a plan's key, since hashing a dataclass takes a tenth of a small call.
    _key: ClassVar[str]

    def __post_init__(self) -> None:
        if self.transport not in TRANSPORTS:
            raise ValueError(
                f"Config: transport={self.transport!r} is unknown; use 'auto', 'mpi' or 'shm'"
            )
        for name in ("copy_input", "check"):
            if getattr(self, name) not in (True, False):
                raise TypeError(f"Config: {name}={getattr(self, name)!r} must be True or False")
        check_timeout("Config", self.timeout)
        key = f"{self.transport} {self.copy_input} {self.timeout} {self.check}"
        object.__setattr__(self, "_key", key)


def check_timeout(call: str, timeout: object) -> None:
    if timeout is None:
        return
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
        raise TypeError(f"{call}: timeout={timeout!r} must be a number of seconds, or None")
    if not float(timeout) >= 0:
        raise ValueError(f"{call}: timeout={timeout!r} must be zero or more seconds, or None")


@functools.cache
def default_config() -> Config:
    """What `config=None` means. The environment is read once."""
    return Config()
