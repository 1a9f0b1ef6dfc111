"""A group's rings in shared memory."""

from __future__ import annotations

import ctypes
from array import array
from typing import Protocol

from mpicoll._model.lengths import is_always, pieces_of, round_up
from mpicoll._mpi import MPI
from mpicoll._native import layout
from mpicoll._native.loader import load
from mpicoll._native.memory import arena, libc
from mpicoll._tuning import ANNEX_BYTES, CHECKPOINT_INTERVAL

SPANS_NODES = "the group spans several nodes"
_WORD = ctypes.c_int64
_NUMBER_FOLLOWS = -1  # no text has these bytes


class Window:
    """`kernels.window` describes the protocol."""

    def __init__(self, rank: int, arenas: list[int], rings: list[int]) -> None:
        self.rank, self.size = rank, len(rings)
        self.arenas, self.rings = layout.Words(arenas), layout.Words(rings)

    def has_arrived(self, rank: int, sequence: int) -> bool:
        return _WORD.from_address(self._slot(rank, sequence)).value > sequence

    def description(self, rank: int, sequence: int) -> str:
        """The call that an arrived rank made."""
        address = self._slot(rank, sequence) + layout.DESCRIPTION_OFFSET
        words, text = iter((_WORD * layout.DESCRIPTION_WORDS).from_address(address)[:]), b""
        while word := next(words, 0):
            is_number = word == _NUMBER_FOLLOWS
            text += b"%d" % next(words, 0) if is_number else bytes(_WORD(word)).rstrip(b"\0")
        return text.decode(errors="replace")

    def reach_checkpoint(self, checkpoint: int, required: int) -> bool:
        """Publish this rank's checkpoint, and tell whether all have reached `required`."""
        reach = load("window.reach_checkpoint").call
        return not reach(self.rings.address, self.size, self.rank, checkpoint, required)

    def prefault(self, checkpoint: int, uses_annexes: bool) -> None:
        """On the ring's first lap, make the pages for the calls up to the next checkpoint.

        One fault at a time, for the writer and again for each reader, doubles a small call's time.
        """
        if checkpoint < layout.RING_SLOTS:
            ring = self.rings.values[self.rank]
            _populate(ring, checkpoint, layout.SLOT_BYTES)
            if uses_annexes:
                _populate(ring + layout.ANNEXES_OFFSET, checkpoint, ANNEX_BYTES)

    def close(self) -> None:
        """Give the ring back."""
        arena.own_arena().release(self.rings.values[self.rank], layout.RING_BYTES)

    def _slot(self, rank: int, sequence: int) -> int:
        return self.rings.values[rank] + sequence % layout.RING_SLOTS * layout.SLOT_BYTES


def _populate(table: int, first: int, entry_bytes: int) -> None:
    """Before Linux 5.14 this does nothing, and the pages come when touched."""
    start, nbytes = table + first * entry_bytes, CHECKPOINT_INTERVAL * entry_bytes
    libc.advise(start, nbytes, libc.MADV_POPULATE_WRITE)


def opened_peer(step: int) -> int | None:
    """The rank whose message the step at this address opens, if it does."""
    if _WORD.from_address(step).value != layout.OPEN:
        return None
    return _WORD.from_address(step + layout.size_of(layout.Step)).value


def find_nodes(comm: MPI.Intracomm) -> list[list[int]]:
    """The ranks on each node, in order. Collective."""
    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    on_one_node, first = node.size == comm.size, node.bcast(comm.rank)
    node.Free()
    if on_one_node:
        return [list(range(comm.size))]
    firsts = array("i", [first]) * comm.size
    comm.Allgather(MPI.IN_PLACE, firsts)
    nodes: dict[int, list[int]] = {}
    for rank, own_first in enumerate(firsts):
        nodes.setdefault(own_first, []).append(rank)
    return list(nodes.values())


def open_window(comm: MPI.Intracomm) -> Window | str:
    """Collectively make a window on one node. If there can be none, all get the same reason."""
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


class Link(Protocol):
    """How the ranks of a group reach each other."""

    comm: MPI.Intracomm
    window: Window | None

    @property
    def is_on_one_node(self) -> bool: ...


def description_words(text: str) -> list[int]:
    """A call's description as it lies in a slot. Each Length has a word of its own."""
    words: list[int] = []
    for piece in pieces_of(text):
        if isinstance(piece, str):
            encoded = piece.encode()[: layout.SLOT_BYTES]
            words += array("q", encoded.ljust(round_up(len(encoded), layout.WORD), b"\0"))
        else:
            words += _NUMBER_FOLLOWS, piece
    if len(words) >= layout.DESCRIPTION_WORDS:
        del words[layout.DESCRIPTION_WORDS - 2 :]
        if is_always(words[-1] == _NUMBER_FOLLOWS):
            words.pop()
        words += array("q", b"...".ljust(layout.WORD, b"\0"))
    return [*words, 0]
