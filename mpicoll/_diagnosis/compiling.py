"""Saying that kernels are being compiled, which would look like a hang."""

from __future__ import annotations

import functools

from mpicoll import _mpi
from mpicoll._diagnosis import beacons, reports
from mpicoll._native import cache


def announce(is_compiling: bool) -> None:
    """Ranks that wait leave it to the first, so that a large job does not say it on every node."""
    if is_compiling or (_mpi.is_running() and _mpi.MPI.COMM_WORLD.rank == 0):
        _say_once()


@functools.cache
def _say_once() -> None:
    try:
        beacon = beacons.claim("compiling")
        if beacon is None:
            return
        beacon.detach()  # it stays lit as long as the process
    except OSError:
        pass
    folder = cache.folder()
    reports.say(
        "compiling kernels, which takes up to a minute at first, and seconds for a new op; "
        + (
            f"they are kept in {folder}, which `python -m mpicoll compile` fills in advance"
            if folder
            else "to keep them, set MPICOLL_CACHE_DIR to a folder that can be written"
        )
    )
