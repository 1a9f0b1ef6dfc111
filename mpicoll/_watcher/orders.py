"""How a rank starts a watcher, and what a watcher may ask of the ranks."""

from __future__ import annotations

import json
import os
import socket
import sys
from pathlib import Path
from typing import NamedTuple

from mpicoll import _mpi
from mpicoll._diagnosis import beacons, job, launcher
from mpicoll._diagnosis.failures import Failure
from mpicoll._native import capi
from mpicoll._watcher import launcher_abort

#: The two kinds of watcher. Each name is also that of the beacon which such a watcher holds.
AFTER_FAILURE, AFTER_DEPARTURE = "failure-watcher", "departure-watcher"
#: The requests that a rank's listener answers.
WRITE_HISTORY, NOTE_FAILURE, END_WAITS, FLUSH, ABORT = "history", "fail", "end", "flush", "abort"
#: What the names of mpicoll's own threads begin with.
OWN_THREADS = "mpicoll-"


class Order(NamedTuple):
    kind: str
    failure: Failure  # after a departure, what it is to be called if it turns out to be one
    seconds: float  # until the job is aborted, or after a departure until the warning
    world_size: int
    has_mpi: bool  # whether the rank had started it
    board: str  # the job's folder, if the job may span nodes and has one
    beacon_prefix: str
    parent: int  # the rank's, whose other children may be ranks that never import mpicoll
    rank_variable: str  # by which those are known
    local_size: int  # how many of those it has started, or 0 if that is not known
    beacon_descriptor: int  # the ranks that linger wait for it to be closed
    pmi_descriptor: int | None


def start_watcher(kind: str, failure: Failure, seconds: float, *kept: socket.socket) -> None:
    """Unless this node has one of the kind already. It keeps those beacons lit. Raises OSError."""
    import subprocess  # a job that ends well never needs it

    if not (beacon := beacons.claim(kind)):
        return
    size, started, has_mpi = job.rank_and_size()[1], launcher.find(), _mpi.is_running()
    # The launcher takes the closing of its connection for the end of the rank.
    pmi = launcher_abort.pmi_connection() if kind == AFTER_FAILURE or not has_mpi else None
    order = Order(
        kind=kind,
        failure=failure,
        seconds=seconds,
        world_size=size,
        has_mpi=has_mpi,
        board="" if job.is_on_one_node(size) else str(job.folder() or ""),
        beacon_prefix=beacons.prefix(),
        parent=os.getppid(),
        rank_variable=started.task_variable if started else "",
        local_size=job.local_size() if has_mpi and launcher.is_own_child() else 0,
        beacon_descriptor=beacon.fileno(),
        pmi_descriptor=pmi.fileno() if pmi else None,
    )
    inherited: list[socket.socket] = [beacon, pmi] if pmi else [beacon]
    try:
        watcher = subprocess.Popen(
            [sys.executable, "-P", Path(__file__).with_name("main.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[each.fileno() for each in (*inherited, *kept)],
        )
    finally:
        for each in inherited:
            each.close()
    capi.keep_forever(watcher)  # Python would warn of a subprocess that is dropped while it runs
    assert watcher.stdin is not None
    with watcher.stdin as pipe:
        pipe.write(json.dumps(order).encode())


def received() -> Order:
    """In the watcher."""
    order = Order(*json.load(sys.stdin))
    beacons.adopt_prefix(order.beacon_prefix)
    return order._replace(failure=Failure(*order.failure))
