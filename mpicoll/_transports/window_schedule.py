"""Lowering a pattern to a program for the shared window."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from mpicoll import _tuning
from mpicoll._kernels import layout
from mpicoll._kernels.layout import Words
from mpicoll._kernels.loader import load
from mpicoll._memory.free_list import size_class
from mpicoll._memory.libc import round_up
from mpicoll._transports import arithmetic
from mpicoll._transports.copies import CopyTable, Strides, message_bytes
from mpicoll._transports.folds import folding_table, own_folds
from mpicoll._transports.pattern import Movement, Pattern, Reduction, Spread, whole
from mpicoll._transports.schedule import Buffers
from mpicoll._transports.store_choice import StoreChooser
from mpicoll._transports.window import Window, payloads

_PARCEL_BYTES = layout.size_of(layout.Parcel)


class _Lowered(NamedTuple):
    prologue: Words
    payload_bytes: int
    capture: Words
    method: int
    finish: Words
    source_count: int = 0
    referenced: Iterable[Words] = ()


class WindowSchedule:
    transport = "shm"

    def __init__(self, window: Window, pattern: Pattern, strides: Strides) -> None:
        if isinstance(pattern, Reduction):
            lowered = _lower_reduction(pattern, strides)
        else:
            assert isinstance(pattern, Movement)
            lowered = _lower_movement(pattern, strides)
        self._program = _Program(window, pattern, lowered, pattern.signature, pattern.description)
        poll, post = load("window.poll"), load("window.post")
        self._poll_address = poll.address
        self.poll: Callable[[int, int], int] = functools.partial(poll.call, self._program.address)
        self.post: Callable[[int, Buffers, Buffers], int]
        if lowered.payload_bytes <= _tuning.ANNEX_BYTES:
            place = (
                layout.IN_ANNEX if lowered.payload_bytes > layout.INLINE_BYTES else layout.IN_SLOT
            )
            self.post = functools.partial(post.call, self._program.address, place, False)
        else:
            self.post = _poster(self._program, size_class(lowered.payload_bytes))

    def job(self, ticket: int) -> tuple[int, int, int]:
        return self._poll_address, self._program.address, ticket


def _poster(program: _Program, size: int) -> Callable[[int, Buffers, Buffers], int]:
    pool, publish, address = payloads(), load("window.post").call, program.address
    stores = StoreChooser()

    def post(sequence: int, inputs: Buffers, outputs: Buffers) -> int:
        block = pool.borrow(size)
        publish(address, block, False, sequence, inputs, outputs)
        pool.lent.append((block, size, program, sequence))
        return sequence

    def post_timed(sequence: int, inputs: Buffers, outputs: Buffers) -> int:
        block, streaming = pool.borrow(size), stores.streaming
        start = perf_counter()
        publish(address, block, streaming, sequence, inputs, outputs)
        stores.record(perf_counter() - start)
        pool.lent.append((block, size, program, sequence))
        return sequence

    return post_timed if _tuning.TIMED_CAPTURE_BYTES <= size < _tuning.STREAMING_BYTES else post


def announcer(window: Window, pattern: Pattern, transport: str) -> Callable[[int], object]:
    """A function that shows the peers that this rank started an operation on another transport.

    They can then name who is missing, and those that chose the window find a mismatch.
    """
    nothing = Words([0])
    lowered = _Lowered(Words([]), 0, nothing, layout.MOVE, nothing)
    program = _Program(window, pattern, lowered, -1, f"{pattern.description} on {transport}")
    publish = load("window.post").call
    return lambda sequence: publish(program.address, layout.IN_SLOT, False, sequence, (), ())


class _Program:
    """A WindowProgram, with everything that it points to."""

    def __init__(
        self, window: Window, pattern: Pattern, lowered: _Lowered, signature: int, description: str
    ) -> None:
        text = description.encode()
        if len(text) > layout.DESCRIPTION_BYTES:
            text = text[: layout.DESCRIPTION_BYTES - 3] + b"..."
        described = Words(array("q", text.ljust(layout.DESCRIPTION_BYTES, b"\0")))
        peers = Words([len(pattern.peers), *pattern.peers])
        record = Words(
            layout.WindowProgram(
                rank=window.rank,
                size=window.size,
                rings=window.rings.address,
                arenas=window.arenas.address,
                signature=signature,
                balance=pattern.balance,
                description=described.address,
                peers=peers.address,
                prologue=lowered.prologue.address,
                prologue_bytes=len(lowered.prologue.values) * layout.WORD,
                capture=lowered.capture.address,
                method=lowered.method,
                finish=lowered.finish.address,
                source_count=lowered.source_count,
            )
        )
        self.address, self.window = record.address, window
        self._referenced = (record, described, peers, lowered, pattern)


def _aligned(offset: int, nbytes: int) -> int:
    """Small messages are packed tightly, so that they fit into the slot."""
    return round_up(offset, layout.CACHE_LINE) if nbytes > layout.INLINE_BYTES else offset


def _lower_movement(pattern: Movement, strides: Strides) -> _Lowered:
    """The payload is a directory, then the messages. Peers copy theirs out of it."""
    rank, capture = pattern.rank, CopyTable(pattern, strides)
    messages = {peer: boxes for peer, boxes in pattern.sends.items() if peer != rank}
    if pattern.is_multicast and messages:
        messages = {0: pattern.sends[rank]}
    entries = 1 if pattern.is_multicast else pattern.size
    directory, offset = [layout.Parcel(0, 0)] * entries, entries * _PARCEL_BYTES
    capture.fill()
    capture.keep(pattern.sends.get(rank, ()), pattern.receives.get(rank, ()))
    for entry, boxes in messages.items():
        nbytes = message_bytes(boxes, pattern.inputs)
        directory[entry] = layout.Parcel(_aligned(offset, nbytes), nbytes)
        offset = capture.pack(boxes, directory[entry].offset)

    receives: list[int] = []
    tables = []
    # Each rank begins after itself, so that they do not all read from one peer at once.
    for source in sorted(pattern.receives, key=lambda peer: (peer - rank) % pattern.size):
        if source != rank:
            table = CopyTable(pattern)
            table.unpack(pattern.receives[source], 0)
            tables.append(table.build())
            nbytes = message_bytes(pattern.receives[source], pattern.outputs)
            entry = 0 if pattern.is_multicast else rank
            receives += layout.Receive(source, entry, nbytes, tables[-1].address)
    prologue = Words([word for parcel in directory for word in parcel])
    finish = Words([len(tables), *receives])
    return _Lowered(prologue, offset, capture.build(), layout.MOVE, finish, referenced=tables)


def _lower_reduction(pattern: Reduction, strides: Strides) -> _Lowered:
    """The payload is the parts in order, laid out alike on every rank."""
    wire = pattern.dtype
    if pattern.op == "premul_sum":
        wire = arithmetic.accumulation_dtype(wire)
    part_bytes = [sum(box.size for box in part) * wire.itemsize for part in pattern.parts]
    shared = (
        pattern.spread is Spread.ALL
        and pattern.size > 2  # with two ranks, sharing would move more bytes than it saves
        and part_bytes[0] >= _tuning.SHARED_REDUCTION_BYTES
    )
    # Nobody else reads a rank's own part of a scatter, so it is captured only where it ends up.
    private = pattern.spread is Spread.SCATTER and wire == pattern.dtype
    in_place = private or (
        (pattern.spread, pattern.size, wire) == (Spread.ALL, 2, pattern.dtype)
        and part_bytes[0] in _tuning.PRIVATE_COPY_BYTES
    )
    claim_bytes = 0
    if shared:
        chunk_bytes = max(part_bytes[0] // pattern.size, _tuning.MIN_CHUNK_BYTES)
        chunk_items = min(chunk_bytes, _tuning.MAX_CHUNK_BYTES) // wire.itemsize
        claim_bytes = len(own_folds(pattern, wire, 0, chunk_items)) * layout.CACHE_LINE
        folds = own_folds(pattern, wire, claim_bytes, chunk_items)

    capture, offset = CopyTable(pattern, strides), claim_bytes
    capture.fill()
    for index, (part, nbytes) in enumerate(zip(pattern.parts, part_bytes, strict=True)):
        offset = _aligned(offset, nbytes)
        if index == pattern.own_part and not shared:
            folds = _staggered_folds(pattern, wire, offset, nbytes)
        if index == pattern.own_part and in_place:
            capture.keep(part, [whole(box.shape)._replace(array=at) for at, box in enumerate(part)])
        if index != pattern.own_part or not private:
            capture.pack(part, offset, wire)
        offset += nbytes

    streaming = pattern.nbytes >= _tuning.STREAMING_BYTES and not shared and not in_place
    kernel = arithmetic.fold_kernel(pattern.op, wire, pattern.dtype)
    folding = layout.Folding(kernel, pattern.divisor, streaming, pattern.rank if in_place else -1)
    # The claims of a shared reduction lie in rank 0's payload, and start as zeros.
    prologue = Words([0] * (claim_bytes // layout.WORD if pattern.rank == 0 else 0))
    method = layout.REDUCE_SHARED if shared else layout.REDUCE
    finish = folding_table(folding, folds)
    return _Lowered(prologue, offset, capture.build(), method, finish, pattern.source_count)


def _staggered_folds(
    pattern: Reduction, wire: np.dtype[Any], offset: int, nbytes: int
) -> list[layout.Fold]:
    """Ranks begin at different places, since a line that another die has just read is slow."""
    if pattern.spread is Spread.SCATTER or nbytes < _tuning.STREAMING_BYTES:
        return own_folds(pattern, wire, offset)
    share = round_up(nbytes // wire.itemsize // pattern.size + 1, _tuning.BLOCK_BYTES)
    folds = own_folds(pattern, wire, offset, share)
    first = pattern.rank * len(folds) // pattern.size
    return folds[first:] + folds[:first]
