"""Saying that kernels are being compiled, which would look like a hang."""

from __future__ import annotations

import functools
import threading
import time

from mpicoll import _mpi
from mpicoll._diagnosis import beacons, reports
from mpicoll._native import cache, loader

_PROGRESS_SECONDS = 5
_is_showing_progress = threading.Lock()


def announce(is_compiling: bool) -> None:
    """Ranks that wait leave it to the first, so that a large job does not say it on every node."""
    may_speak = is_compiling or (_mpi.is_running() and _mpi.MPI.COMM_WORLD.rank == 0)
    if may_speak and _say_once() and _is_showing_progress.acquire(blocking=False):
        threading.Thread(target=_show_progress, name="mpicoll-compiling", daemon=True).start()


def _show_progress() -> None:
    began = time.monotonic()
    while True:
        time.sleep(_PROGRESS_SECONDS)
        if not (awaited := loader.awaited[-1:]):
            return _is_showing_progress.release()
        waited, done = time.monotonic() - began, len(loader.names)
        reports.say(f"still compiling after {waited:.0f} s: {done} kernels done, now {awaited[0]}")


@functools.cache
def _say_once() -> bool:
    """Gives whether this process is the one on its node that speaks."""
    try:
        beacon = beacons.claim("compiling")
        if beacon is None:
            return False
        beacon.detach()  # it stays lit as long as the process
    except OSError:
        pass
    folder = cache.folder()
    reports.say(
        "compiling kernels, which takes ten seconds or more at first, and one for a new op; "
        + (
            f"they are kept in {folder}, which `python -m mpicoll compile` fills in advance"
            if folder
            else "to keep them, set MPICOLL_CACHE_DIR to a folder that can be written"
        )
    )
    return True
