"""Options for one call."""

from __future__ import annotations

import functools
import numbers
from dataclasses import dataclass, field
from typing import ClassVar, Literal, get_args

from mpicoll import _environment

Transport = Literal["auto", "mpi", "shm"]
TRANSPORTS: tuple[Transport, ...] = get_args(Transport)


@dataclass(frozen=True)
class Config:
    """Settings for one call, which every collective takes as `config=`.

    All ranks must pass the same `transport`, `copy_input` and `check`.

    Parameters
    ----------
    transport : {"auto", "shm", "mpi"}, optional
        How the data travels. "shm" uses memory that the ranks of a node share, and the call raises
        `ValueError` where that is impossible. "mpi" uses non-blocking MPI calls. "auto" uses shared
        memory within each node and MPI between nodes. The default is the environment variable
        `MPICOLL_TRANSPORT`, or else "auto".
    copy_input : bool, optional
        By default a call copies its input before it returns. Pass False to promise that the input
        stays unchanged until the wait, which can save the copy of a large array.
    timeout : float or None, default: from the environment
        The seconds that a wait may block before it raises `CollectiveTimeout`. The default is
        `MPICOLL_TIMEOUT`, or else None, which sets no limit.
    check : bool, default: from the environment
        If True, the ranks compare their calls before they send any data, so the call waits for all
        of them. The default is `MPICOLL_CHECK`, or else False.

    Raises
    ------
    TypeError, ValueError
        If a setting has none of these values, or the timeout is negative.

    Examples
    --------
    >>> all_reduce(1, "sum", WORLD, config=Config(transport="mpi", timeout=30)).tolist()
    2
    """

    transport: Transport = field(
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
