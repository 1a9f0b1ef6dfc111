"""Getting the last words of a job through to its log."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import termios
import time

_DRAIN_SECONDS = 2.0
# Between a launcher's reading our output and its having passed it on.
_FORWARD_SECONDS = 0.1
_STDERR = 2


def say(headline: str, *details: str) -> None:
    text = "\n  ".join((f"mpicoll: {headline}", *details))
    with contextlib.suppress(OSError):
        os.write(_STDERR, f"{text}\n".encode(errors="backslashreplace"))


def drain() -> None:
    """A launcher that learns of an abort drops what is still in the ranks' pipes."""
    deadline = time.monotonic() + _DRAIN_SECONDS
    while _is_unread() and time.monotonic() < deadline:
        time.sleep(0.001)
    time.sleep(_FORWARD_SECONDS)


def _is_unread() -> bool:
    try:
        is_pipe = stat.S_ISFIFO(os.fstat(_STDERR).st_mode)
        return is_pipe and any(fcntl.ioctl(_STDERR, termios.FIONREAD, bytes(4)))
    except OSError:
        return False
