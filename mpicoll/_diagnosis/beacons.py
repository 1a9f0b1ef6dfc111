"""How the ranks of a node see each other where they share no communicator.

A beacon is a listening Unix socket with an abstract name, made of the job, a meaning and a rank.
It needs no file and goes out with its process, however that ends. Beacons only improve error
reports, so a system without them (anything but Linux) is no error.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import hashlib
import os
import re
import socket
from pathlib import Path

from mpicoll._diagnosis import job
from mpicoll._mpi import MPI
from mpicoll._native.memory.handover import is_own_user

#: This rank has reached its exit.
EXITED = "exited"


@functools.cache
def _prefix() -> str:
    digest = hashlib.blake2b(f"{os.getuid()} {job.name()}".encode(), digest_size=8)
    return f"mpicoll-{digest.hexdigest()}"


def light(meaning: str) -> socket.socket | None:
    """It stays lit until the socket is closed."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as beacon:
        beacon.bind(f"\0{_prefix()}-{meaning}-{MPI.COMM_WORLD.rank}")
        beacon.listen(socket.SOMAXCONN)
        return beacon.dup()
    return None


def claim(meaning: str) -> socket.socket | None:
    """A beacon that only one rank of the node can hold. None if it is held; may raise OSError."""
    with socket.socket(socket.AF_UNIX) as beacon:
        try:
            beacon.bind(f"\0{_prefix()}-{meaning}")
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                return None
            raise
        return beacon.dup()


def lit(meaning: str) -> set[int]:
    """The world ranks that show this beacon on this node."""
    try:
        table = Path("/proc/net/unix").read_text(errors="replace")
    except OSError:
        return set()
    return set(map(int, re.findall(rf"@{_prefix()}-{meaning}-(\d+)$", table, re.MULTILINE)))


def connect(meaning: str, world_rank: int) -> socket.socket | None:
    """Never blocks. Anybody can bind an abstract name, so another user's does not count."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        connection.connect(f"\0{_prefix()}-{meaning}-{world_rank}")
        if is_own_user(connection):
            return connection.dup()
    return None


def is_genuine(meaning: str, world_rank: int) -> bool:
    if connection := connect(meaning, world_rank):
        connection.close()
    return connection is not None
