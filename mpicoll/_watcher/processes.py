"""The ranks of this node as processes, and whether they are getting on with anything."""

from __future__ import annotations

import collections
import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from mpicoll._diagnosis import beacons
from mpicoll._watcher import orders, stack

#: A thread that uses fewer clock ticks between two looks only polls, as a progress bar's does.
_BUSY_TICKS = 2
#: MPI waits by spinning, in one blocking call, or in more naps than this. A program's loop that
#: sleeps takes fewer, and its stack would mislead, with addresses left over from earlier MPI calls.
_MPI_NAPS_PER_SECOND = 300

Children = Mapping[int, list[int]]


class _Stat(NamedTuple):
    name: str
    state: str
    parent: int
    ticks: int


def _stat(folder: Path) -> _Stat:
    head, _, tail = (folder / "stat").read_text(errors="replace").rpartition(")")
    fields = tail.split()
    ticks = int(fields[11]) + int(fields[12])
    return _Stat(head.partition("(")[2], fields[0], int(fields[1]), ticks)


def _counter(path: Path, name: str) -> int:
    """0 where the system keeps none, or does not show it to us."""
    with contextlib.suppress(OSError):
        if found := re.search(rf"(?m)^{name}:\s*(\d+)", path.read_text(errors="replace")):
            return int(found[1])
    return 0


def children_by_parent() -> Children:
    children = collections.defaultdict(list)
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            children[_stat(Path(f"/proc/{pid}")).parent].append(pid)
    return children


def find_ranks(order: orders.Order, children: Children, known: dict[int, RankProcess]) -> set[int]:
    """Add to `known` the ranks that have appeared. Returns those that listen, even if unseen."""
    for pid in children.get(order.parent, ()):
        with contextlib.suppress(OSError):
            settings = Path(f"/proc/{pid}/environ").read_text(errors="replace")
            if found := re.search(rf"(?:^|\0){order.rank_variable}=(\d+)", settings):
                known.setdefault(int(found[1]), RankProcess(pid))
    listening = beacons.lit(beacons.LISTENING)
    for rank in listening - {rank for rank, process in known.items() if process.listens}:
        if owner := beacons.owner(beacons.LISTENING, rank):
            known[rank] = RankProcess(owner, listens=True)
    return listening


class RankProcess:
    """A rank, with its threads and its subprocesses."""

    def __init__(self, pid: int, listens: bool = False) -> None:
        self.pid, self.listens = pid, listens
        self.moved_at = self._looked_at = time.monotonic()
        #: Whether its main thread has been seen there since it last moved.
        self.is_in_mpi = False
        #: How often it has been asked to end its wait since it last moved.
        self.requests = 0
        self._counters: dict[tuple[int, str], int] = {}

    def is_alive(self) -> bool:
        try:
            return _stat(Path(f"/proc/{self.pid}")).state != "Z"
        except OSError:
            return False

    def look(self, children: Children, waits_in_mpicoll: bool = False) -> None:
        """Bring `moved_at` up to date."""
        family = list(self._family(self.pid, children))
        threads = [thread for pid in family for thread in _threads_of(pid)]
        has_moved = self.has_written(family)
        active = [thread for thread in threads if self._is_active(thread)]
        naps_per_second = self._naps_per_second()
        if waits_in_mpicoll:
            active = [thread for thread in active if thread != self.pid]
        elif self.pid not in active and naps_per_second:
            has_moved |= naps_per_second < _MPI_NAPS_PER_SECOND
            active.append(self.pid)
        if has_moved or not all(map(stack.is_in_mpi, active)):
            self.moved_at, self.is_in_mpi, self.requests = time.monotonic(), False, 0
        elif not self.is_in_mpi:
            self.is_in_mpi = self.pid in active or stack.is_in_mpi(self.pid)

    def note_request(self) -> None:
        """It gets as long again to act on that."""
        self.moved_at, self.requests = time.monotonic(), self.requests + 1

    def has_written(self, pids: list[int]) -> bool:
        """Since this was last asked."""
        amounts = [self._growth(x, "bytes", _counter(Path(f"/proc/{x}/io"), "wchar")) for x in pids]
        return any(amounts)

    def _family(self, pid: int, children: Children) -> Iterator[int]:
        if pid != os.getpid():  # a watcher is the child of a rank
            yield pid
            for child in children.get(pid, ()):
                yield from self._family(child, children)

    def _is_active(self, thread: int) -> bool:
        folder = Path(f"/proc/{thread}/task/{thread}")
        try:
            stat = _stat(folder)
        except OSError:
            return False
        ticks = self._growth(thread, "ticks", stat.ticks)
        is_busy = stat.state == "D" or ticks >= _BUSY_TICKS
        if thread == self.pid:
            return is_busy or stat.state == "R"
        return is_busy and not stat.name.startswith(orders.OWN_THREADS)

    def _naps_per_second(self) -> float:
        """Of the main thread, since this was last asked."""
        total = _counter(Path(f"/proc/{self.pid}/status"), "voluntary_ctxt_switches")
        since, self._looked_at = self._looked_at, time.monotonic()
        return self._growth(self.pid, "naps", total) / (self._looked_at - since)

    def _growth(self, pid: int, counter: str, value: int) -> int:
        growth = value - self._counters.get((pid, counter), value)
        self._counters[pid, counter] = value
        return growth


def _threads_of(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []
