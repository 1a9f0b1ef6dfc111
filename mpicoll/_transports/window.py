"""A group's rings in shared memory, and the payloads that their slots point to."""

from __future__ import annotations

import collections
import ctypes
from typing import Protocol

from mpicoll._mpi import MPI
from mpicoll._native import layout
from mpicoll._native.loader import load
from mpicoll._native.memory import arena, libc
from mpicoll._tuning import ANNEX_BYTES, CHECKPOINT_INTERVAL

SPANS_NODES = "the group spans several nodes"
_WORD = ctypes.c_int64


class Window:
    """`_kernels.window` describes the protocol."""

    def __init__(self, rank: int, arenas: list[int], rings: list[int]) -> None:
        self.rank, self.size = rank, len(rings)
        self.arenas, self.rings = layout.Words(arenas), layout.Words(rings)
        self.uses_annexes = False

    def has_arrived(self, rank: int, sequence: int) -> bool:
        return _WORD.from_address(self._slot(rank, sequence)).value > sequence

    def has_finished(self, sequence: int) -> bool:
        address = self._slot(self.rank, sequence) + layout.LEDGER_OFFSET
        return _WORD.from_address(address).value > sequence

    def description(self, rank: int, sequence: int) -> str:
        """The call that an arrived rank made."""
        address = self._slot(rank, sequence) + layout.DESCRIPTION_OFFSET
        text = ctypes.string_at(address, layout.DESCRIPTION_BYTES)
        return text.rstrip(b"\0").decode(errors="replace")

    def reach_checkpoint(self, checkpoint: int, required: int) -> bool:
        """Publish this rank's checkpoint, and tell whether all have reached `required`."""
        reach = load("window.reach_checkpoint").call
        return not reach(self.rings.address, self.size, self.rank, checkpoint, required)

    def prefault(self, checkpoint: int) -> None:
        """On the ring's first lap, make the pages for the calls up to the next checkpoint.

        One fault at a time, for the writer and again for each reader, doubles a small call's time.
        """
        if checkpoint < layout.RING_SLOTS:
            ring = self.rings.values[self.rank]
            _populate(ring, checkpoint, layout.SLOT_BYTES)
            if self.uses_annexes:
                _populate(ring + layout.ANNEXES_OFFSET, checkpoint, ANNEX_BYTES)

    def close(self) -> None:
        """Give the ring back. Every rank must have finished all its operations."""
        payloads().reclaim(closed=self)
        arena.own_arena().release(self.rings.values[self.rank], layout.RING_BYTES)

    def _slot(self, rank: int, sequence: int) -> int:
        return self.rings.values[rank] + sequence % layout.RING_SLOTS * layout.SLOT_BYTES


def _populate(table: int, first: int, entry_bytes: int) -> None:
    """Before Linux 5.14 this does nothing, and the pages come when touched."""
    start, nbytes = table + first * entry_bytes, CHECKPOINT_INTERVAL * entry_bytes
    libc.advise(start, nbytes, libc.MADV_POPULATE_WRITE)


def open_window(comm: MPI.Intracomm) -> Window | str:
    """Collectively make a window. If there can be none, every rank gets the same reason."""
    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    on_one_node = node.Get_size() == comm.Get_size()
    node.Free()
    if not on_one_node:
        return SPANS_NODES
    own, ring, offer = None, 0, None
    try:
        own = arena.own_arena()
        ring = own.reserve(layout.RING_BYTES)
        offer, problem = (own.id, ring - own.address), ""
    except (OSError, MemoryError) as error:
        problem = str(error)
    offers, arenas = comm.allgather(offer), []
    if all(offers):
        try:
            arenas = [arena.attach(arena_id) for arena_id, _ in offers]
        except OSError as error:
            problem = str(error)
    for rank, reason in enumerate(comm.allgather(problem)):
        if reason:
            if own and ring:
                own.release(ring, layout.RING_BYTES)
            return f"group rank {rank} cannot share memory: {reason}"
    rings = [base + offset for base, (_, offset) in zip(arenas, offers, strict=True)]
    return Window(comm.Get_rank(), arenas, rings)


class Program(Protocol):
    address: int
    window: Window


class Payloads:
    """Blocks of the arena, each reused once all its readers have finished with it."""

    def __init__(self) -> None:
        self._arena = arena.own_arena()
        self._is_released = load("window.is_released").call
        #: (block, size, program, sequence). A thread owns an entry while it has it popped.
        self.lent: collections.deque[tuple[int, int, Program, int]] = collections.deque()
        self._borrows_until_sweep = 0

    def borrow(self, size: int) -> int:
        """A block for a payload. The caller adds it to `lent` once it is published."""
        # Long lists are swept less often, so that a call's cost does not grow with them.
        self._borrows_until_sweep -= 1
        is_due = self._borrows_until_sweep < 0 or size >= _ALWAYS_SWEEP_BYTES
        if is_due and (block := self.reclaim(size)):
            return block
        return self._arena.idle.take(size) or self._arena.allocate(size)

    def reclaim(self, wanted_size: int = 0, closed: Window | None = None) -> int:
        """Make released blocks idle, except for one of `wanted_size`, which is returned."""
        found, lent = 0, self.lent
        remaining = len(lent)
        while remaining:
            remaining -= 1
            try:
                block, size, program, sequence = entry = lent.popleft()
            except IndexError:  # another thread is sweeping too
                break
            if program.window is not closed and not self._is_released(program.address, sequence):
                lent.append(entry)
            elif size == wanted_size and not found:
                found = block
            else:
                self._arena.idle.put(block, size)
        self._borrows_until_sweep = len(lent) >> 2
        return found


_ALWAYS_SWEEP_BYTES = 1 << 20  # a sweep costs less than the pages of such a block
_payloads: dict[None, Payloads] = {}


def payloads() -> Payloads:
    """The process has one pool of payloads, so that an idle group holds none back."""
    return _payloads.get(None) or _payloads.setdefault(None, Payloads())


def reclaim_payloads() -> None:
    if pool := _payloads.get(None):
        pool.reclaim()
        arena.own_arena().idle.trim()
