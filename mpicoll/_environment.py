"""Reading the MPICOLL_* environment variables. An empty variable counts as unset."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

Option = TypeVar("Option", bound=str)

_ON = ("1", "true", "yes", "on")
_OFF = ("0", "false", "no", "off", "none")
_PREFIX = "MPICOLL_"
KNOWN = (
    *("ASSERTIONS", "CACHE_DIR", "CHECK", "CUDA_ROUTE", "EXCEPTHOOK", "GRACE", "HISTORY_DIR"),
    *("POOL_MB", "PROGRESS", "TASK_FARM", "TIMEOUT", "TRACE", "TRANSPORT", "WARN_AFTER", "WINDOW"),
)
#: The test suite's, and those that a cluster's modules set for every package.
_OF_OTHERS = ("TEST_GPU", "DIR", "HOME", "PATH", "ROOT", "VERSION")


def warn_of_unknown() -> None:
    for name in sorted(os.environ):
        is_ours = name.upper().startswith(_PREFIX) and text(name)
        if is_ours and name.removeprefix(_PREFIX) not in (*KNOWN, *_OF_OTHERS):
            import difflib

            (nearest,) = difflib.get_close_matches(name[len(_PREFIX) :].upper(), KNOWN, 1, 0)
            warnings.warn(
                f"mpicoll ignores the variable {name}, which it does not know; "
                f"the nearest name is {_PREFIX}{nearest}",
                stacklevel=2,
            )


def text(name: str) -> str:
    return os.environ.get(name, "").strip()


def flag(name: str, default: bool) -> bool:
    value = text(name)
    if not value:
        return default
    if value.lower() not in (*_ON, *_OFF):
        raise ValueError(f"{name}={value!r} is not a switch; set it to 0 or 1")
    return value.lower() in _ON


def choice(name: str, options: Sequence[Option], default: Option) -> Option:
    value = text(name) or default
    for option in options:
        if option == value.lower():
            return option
    raise ValueError(f"{name}={value!r} is unknown; set it to one of {', '.join(options)}")


def amount(name: str, unit: str) -> float | None:
    """None if it is unset, and 0 if it is turned off."""
    value = text(name)
    if not value:
        return None
    try:
        if (number := 0.0 if value.lower() in _OFF else float(value)) >= 0:
            return number
    except ValueError:
        pass
    raise ValueError(f"{name}={value!r} is not valid; set it to a number of {unit}, or to off")


def path(name: str, usual: str) -> Path | None:
    """None if it is turned off. If it is unset, or merely turned on, it is the `usual` one."""
    value = text(name)
    if value.lower() in (*_OFF, os.devnull):
        return None
    return Path(os.path.expanduser(value if value.lower() not in ("", *_ON) else usual))
