"""How the ranks of a node see and reach each other without MPI.

A beacon is a listening Unix socket with an abstract name, made of the job, a meaning and a rank.
It needs no file and goes out with its process, however that ends.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import os
import re
import socket
from pathlib import Path
from typing import Any

from mpicoll._diagnosis import job
from mpicoll._native.memory import handover

#: This rank has imported mpicoll, and answers the requests of `_process.listener`.
LISTENING = "listening"
#: It knows that the job has failed, and is blocked in one of mpicoll's waits.
WAITING = "waiting"
#: It has reached its exit.
EXITED = "exited"
#: It will stay until the node's watcher has gone, since its exit might end the other ranks.
LINGERING = "lingering"
#: It lingers without finalizing MPI, so that no peer can finalize either.
UNFINALIZED = "unfinalized"
#: It is going to linger, but is still shutting Python down or finalizing MPI.
CLEANING = "cleaning"

#: What the names of this job's beacons on this node begin with. A watcher is given its rank's.
_prefix = ""


def prefix() -> str:
    if not _prefix:
        node = f"{os.getuid()} {job.name()} {socket.gethostname()}"
        adopt_prefix(f"mpicoll-{hashlib.blake2b(node.encode(), digest_size=8).hexdigest()}")
    return _prefix


def adopt_prefix(text: str) -> None:
    global _prefix
    _prefix = text


def light(meaning: str) -> socket.socket | None:
    """This rank's. It stays lit until the socket is closed."""
    try:
        return claim(f"{meaning}-{job.rank_and_size()[0]}")
    except OSError:
        return None


def claim(name: str) -> socket.socket | None:
    """A beacon that one process of the node can hold. None if it is held; may raise OSError."""
    with socket.socket(socket.AF_UNIX) as beacon:
        try:
            beacon.bind(f"\0{prefix()}-{name}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None
            raise
        beacon.listen(socket.SOMAXCONN)
        return beacon.dup()


def lit(meaning: str) -> set[int]:
    """The world ranks that show this beacon on this node."""
    try:
        table = Path("/proc/net/unix").read_text(errors="replace")
    except OSError:
        return set()
    return set(map(int, re.findall(rf"@{prefix()}-{meaning}-(\d+)$", table, re.MULTILINE)))


def connect(name: str) -> socket.socket | None:
    """Never blocks. Anybody can bind an abstract name, so another user's does not count."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect(f"\0{prefix()}-{name}")
        if handover.is_own_user(connection):
            return connection.dup()
    return None


def owner(meaning: str, world_rank: int) -> int | None:
    """The pid behind a beacon, which is 0 if that process is in another PID namespace."""
    if not (connection := connect(f"{meaning}-{world_rank}")):
        return None
    with connection:
        return handover.pid_and_uid_behind(connection)[0]


def send_request(world_rank: int, request: str, argument: Any = None) -> socket.socket | None:
    """The rank's listener closes the connection when it has done what was asked."""
    if connection := connect(f"{LISTENING}-{world_rank}"):
        with contextlib.suppress(OSError):
            connection.sendall(json.dumps([request, argument]).encode())
            connection.shutdown(socket.SHUT_WR)
    return connection
