"""Counting what crosses `lo`, which is the link between nodes that one machine emulates.

The counts are exact only in a network namespace that the job has to itself.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mpicoll._mpi import MPI

_REPEATS = 3


class Traffic(NamedTuple):
    #: Both ways, with all headers and acknowledgements.
    nbytes: float
    #: TCP segments with new data. A message up to FI_TCP_MAX_INJECT bytes is one.
    segments: float


def is_shared() -> bool:
    """Whether all ranks have the same `lo`. Collective."""
    try:
        _counters()
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()
        place = machine + os.readlink("/proc/self/ns/net")
    except (OSError, LookupError, ValueError):
        place = ""
    return set(MPI.COMM_WORLD.allgather(place)) == {place} and bool(place)


def traffic_of(call: Callable[[], object], calls: int) -> Traffic:
    """For one call, as the mean of so many. Collective, and equal on all ranks."""
    call()  # opens connections
    # A window without calls holds just the barriers. The median drops a rare retransmission.
    differences = [_window(call, calls) - _window(call, 0) for _ in range(_REPEATS)]
    nbytes, segments = (np.median(differences, axis=0).clip(0) / calls).tolist()
    return Traffic(*MPI.COMM_WORLD.bcast((nbytes, segments)))


def _window(call: Callable[[], object], calls: int) -> np.ndarray:
    """No rank calls before rank 0 has read the counters, or after it has read them again."""
    comm = MPI.COMM_WORLD
    comm.Barrier()
    before = _counters()
    comm.Barrier()
    for _ in range(calls):
        call()
    comm.Barrier()
    counted: np.ndarray = _counters() - before
    comm.Barrier()
    return counted


def _counters() -> np.ndarray:
    devices = (line.partition(":") for line in Path("/proc/net/dev").read_text().splitlines())
    received = {name.strip(): fields for name, _, fields in devices}["lo"].split()[0]
    lines = Path("/proc/net/netstat").read_text().splitlines()
    names, values = (line.split() for line in lines if line.startswith("TcpExt:"))
    segments = dict(zip(names, values, strict=True))["TCPOrigDataSent"]
    return np.array([int(received), int(segments)])
