"""A group's rings in shared memory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from mpicoll import _environment
from mpicoll._model.lengths import is_always, pieces_of, round_up
from mpicoll._mpi import MPI
from mpicoll._native import layout
from mpicoll._native.memory import arena, handover, libc, mapping, share
from mpicoll._native.memory.mapping import ArenaId, Mapping
from mpicoll._tuning import ANNEX_BYTES, CHECKPOINT_INTERVAL, HUGE_PAGE_BYTES

TURNED_OFF = "MPICOLL_WINDOW is 0"
_WORD = ctypes.c_int64
_NUMBER_FOLLOWS = -1  # no text has these bytes


class Offer(NamedTuple):
    """What a rank tells the others on its node."""

    arena: ArenaId
    ring: int  # offset in the arena
    address: int  # of the arena, in its own process
    numa_domain: int  # -1 if it may run in several
    address_limit: int | None
    is_cramped: bool


class Window:
    """That of a group's ranks on one node. `kernels.window` describes the protocol."""

    def __init__(
        self,
        ranks: Sequence[int],
        rank: int,
        offers: Sequence[Offer],
        mappings: list[Mapping],
        needs_sockets: bool,
    ) -> None:
        #: The local rank of each group rank.
        self.index = {own: local for local, own in enumerate(ranks)}
        self.rank, self.size = rank, len(ranks)
        self.mappings, pairs = mappings, list(zip(mappings, offers, strict=True))
        self.arenas = layout.Words(x.address for x in mappings)
        self.rings = layout.Words(mapped.address + x.ring for mapped, x in pairs)
        #: Whether some rank cannot open another's files through /proc.
        self.needs_sockets = needs_sockets
        #: The lowest limit on virtual memory among its ranks.
        self.address_limit = min(filter(None, (x.address_limit for x in offers)), default=None)
        #: The size of the smallest arena that might not hold a call.
        self.size_limit = min((x.arena.nbytes for x in offers if x.is_cramped), default=None)
        self.numa_domains = [offer.numa_domain for offer in offers]

    def has_arrived(self, rank: int, sequence: int) -> bool:
        return _WORD.from_address(self._slot(self.index[rank], sequence)).value > sequence

    def description(self, rank: int, sequence: int) -> str:
        """The call that an arrived rank made."""
        return _text_at(self._slot(self.index[rank], sequence) + layout.DESCRIPTION_OFFSET)

    def differing_calls(self, sequence: int) -> list[tuple[layout.DifferingCall, str]]:
        """Two calls by which the leaders showed a mismatch, unless a later one replaced them."""
        start, found = self.rings.values[0] + layout.DIFFERING_CALLS_OFFSET + layout.WORD, []
        for address in (start, start + layout.DIFFERING_CALL_BYTES):
            head = layout.DifferingCall(
                *(_WORD * len(layout.DifferingCall._fields)).from_address(address)
            )
            found.append((head, _text_at(address + layout.size_of(layout.DifferingCall))))
        return found if _WORD.from_address(start - layout.WORD).value == sequence + 1 else []

    def is_clean(self, sequence: int) -> bool:
        """Whether the leader found a mismatch after which no rank has a message in flight."""
        offset = layout.TAIL_OFFSET + layout.offset_of(layout.Tail, "clean")
        return _WORD.from_address(self._slot(0, sequence) + offset).value == sequence + 1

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


def _text_at(address: int) -> str:
    words, text = iter((_WORD * layout.DESCRIPTION_WORDS).from_address(address)[:]), b""
    while word := next(words, 0):
        is_number = word == _NUMBER_FOLLOWS
        text += b"%d" % next(words, 0) if is_number else bytes(_WORD(word)).rstrip(b"\0")
    return text.decode(errors="replace")


@functools.cache
def _numa_domain() -> int:
    cpus = Path("/sys/devices/system/cpu")
    names = {x.name for cpu in os.sched_getaffinity(0) for x in cpus.glob(f"cpu{cpu}/node[0-9]*")}
    return int(names.pop().removeprefix("node")) if len(names) == 1 else -1


def is_enabled() -> bool:
    return _environment.flag("MPICOLL_WINDOW", True)


def open_window(node: MPI.Intracomm, ranks: Sequence[int]) -> Window | str:
    """Collectively make that of these ranks. If there can be none, all get the same reason."""
    offer = _offer()
    offers = node.allgather(offer)
    problems = [x if isinstance(x, str) else "" for x in offers]
    if not any(problems):
        needs_sockets = any(node.allgather(_map(offers, [None] * node.size)))
        if needs_sockets:
            problems = _map_through_sockets(node, offers)
        if not any(problems):
            mappings = [arena.attach(x.arena, None) for x in offers]
            return Window(ranks, node.rank, offers, mappings, needs_sockets)
    if isinstance(offer, Offer):
        arena.own_arena().release(offer.address + offer.ring, layout.RING_BYTES)
    rank, reason = next(pair for pair in zip(ranks, problems, strict=True) if pair[1])
    return f"group rank {rank} cannot share memory: {reason}"


def _offer() -> Offer | str:
    if not is_enabled():
        return TURNED_OFF
    try:
        own = arena.own_arena()
        ring = own.reserve(layout.RING_BYTES) - own.address
    except (OSError, MemoryError) as error:
        return str(error)
    return Offer(own.id, ring, own.address, _numa_domain(), share.address_limit(), own.is_cramped)


def _map(offers: Sequence[Offer], tickets: Sequence[handover.Ticket | None]) -> str:
    """Returns what went wrong, if anything."""
    try:
        pairs = zip(offers, tickets, strict=True)
        mapping.map_rings([(arena.attach(x.arena, t), _end_of_ring(x)) for x, t in pairs])
    except OSError as error:
        return str(error)
    return ""


def _end_of_ring(offer: Offer) -> int:
    return round_up(offer.ring + layout.RING_BYTES, HUGE_PAGE_BYTES)


def _map_through_sockets(node: MPI.Intracomm, offers: Sequence[Offer]) -> list[str]:
    """Returns what went wrong on each rank."""
    with contextlib.ExitStack() as serving:
        own: handover.Ticket | str
        try:
            own = serving.enter_context(handover.offered(arena.own_arena().id.descriptors))
        except OSError as error:
            own = str(error)
        tickets = node.allgather(own)
        problems = [x if isinstance(x, str) else "" for x in tickets]
        return problems if any(problems) else node.allgather(_map(offers, tickets))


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
