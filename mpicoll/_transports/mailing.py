"""The messages of a Movement between the ranks of one node."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mpicoll._model.lengths import round_up
from mpicoll._model.pattern import Box, Movement, message_digest
from mpicoll._native import layout
from mpicoll._native.layout import CACHE_LINE, RECEIVE, SEND, SLOT, WORD
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps, message_bytes
from mpicoll._transports.window import Window

ENTRY_BYTES = layout.size_of(layout.DirectoryEntry)


def aligned(offset: int, nbytes: int) -> int:
    """Small messages are packed tightly, so that they fit into the slot."""
    return offset + (round_up(offset, CACHE_LINE) - offset) * (nbytes > layout.INLINE_BYTES)


class Mailing:
    """Making it captures them. The payload is a directory, then the messages, from `start` on."""

    def __init__(
        self,
        steps: Steps,
        pattern: Movement,
        window: Window,
        start: int | None = None,
        has_messages: bool = True,
        send: Callable[[int, Sequence[Box]], int] | None = None,
    ) -> None:
        """`send`, if given, adds the message for a peer to the payload, and gives its offset."""
        self._steps, self._pattern, self._window = steps, pattern, window
        rank, has_one, is_searched = pattern.rank, pattern.is_multicast, pattern.is_among_neighbours
        readers = [
            peer for peer in map(int, pattern.sends) if peer != rank and peer in window.index
        ]
        # The directory has an entry for each other rank, or for each neighbour, or one for all.
        entries = len(readers) if is_searched or not readers else 1 if has_one else window.size - 1
        directory, head = [layout.DirectoryEntry(0, 0)] * entries, [entries] * is_searched
        offset = len(head) * WORD + entries * ENTRY_BYTES
        # In the slot, it saves a reader one trip to this rank's cache.
        self._in_slot = offset <= layout.INLINE_BYTES
        steps.payload_bytes = offset if start is None else start
        for index, peer in enumerate(readers[:1] if has_one else readers):
            boxes = pattern.sends[peer]
            label = nbytes = message_bytes(boxes, pattern.inputs)
            if is_searched:
                label = message_digest(rank, peer, boxes)
            entry = index if is_searched or has_one else self._entry(rank, peer)
            offset = steps.payload_bytes
            if has_messages:
                offset = send(peer, boxes) if send else self._capture(boxes, nbytes)
            directory[entry] = layout.DirectoryEntry(offset, label)
        words = [word for entry in directory for word in entry]
        steps.write(head + words * self._in_slot, Place(SLOT))
        steps.write(words * (not self._in_slot), Place(SEND))

    def _capture(self, boxes: Sequence[Box], nbytes: int) -> int:
        offset = aligned(self._steps.payload_bytes, nbytes)
        self._steps.pack(boxes, Place(SEND, offset))
        self._steps.payload_bytes = offset + nbytes
        return offset

    def open(self, source: int) -> Place:
        self._steps.add(layout.OPEN, self.opening(source))
        return Place(RECEIVE)

    def opening(self, source: int) -> layout.Open:
        pattern, boxes = self._pattern, self._pattern.receives[source]
        label = message_bytes(boxes, pattern.outputs)
        entry = 0 if pattern.is_multicast else self._entry(source, pattern.rank)
        if pattern.is_among_neighbours:
            entry, label = layout.SEARCHED, message_digest(source, pattern.rank, boxes)
        return layout.Open(self._window.index[source], entry, self._in_slot, label, source)

    def check(self) -> None:
        """Only compare the labels, of messages that travel otherwise."""
        for source in map(int, self._pattern.receives):
            if source != self._pattern.rank:
                self.open(source)

    def _entry(self, source: int, target: int) -> int:
        return self._window.index[target] - (target > source)
