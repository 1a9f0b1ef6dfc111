"""Lowering a pattern to the tables that the shared window's kernels run."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import NamedTuple

from mpicoll import _tuning
from mpicoll._model import arithmetic
from mpicoll._model.pattern import Movement, Reduction, Spread, whole
from mpicoll._native import layout
from mpicoll._native.layout import Words
from mpicoll._native.memory.libc import round_up
from mpicoll._transports.copies import CopyTable, Strides, message_bytes
from mpicoll._transports.folds import folding_table, own_folds
from mpicoll._transports.stores import stores_for

_PARCEL_BYTES = layout.size_of(layout.Parcel)


class Lowered(NamedTuple):
    prologue: Words
    payload_bytes: int
    capture: Words
    method: int
    finish: Words
    source_count: int = 0
    referenced: Iterable[Words] = ()
    staggered: Words | None = None  # does what `finish` does, but begins in the middle


def _aligned(offset: int, nbytes: int) -> int:
    """Small messages are packed tightly, so that they fit into the slot."""
    return round_up(offset, layout.CACHE_LINE) if nbytes > layout.INLINE_BYTES else offset


def lower_movement(pattern: Movement, strides: Strides) -> Lowered:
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
    return Lowered(prologue, offset, capture.build(), layout.MOVE, finish, referenced=tables)


def lower_reduction(pattern: Reduction, strides: Strides) -> Lowered:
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
    is_pair = pattern.spread is Spread.ALL and pattern.size == 2
    stores = stores_for(pattern.nbytes)
    wants_copy = stores == layout.CACHED and part_bytes[0] >= _tuning.PRIVATE_COPY_BYTES
    in_place = private or (is_pair and wants_copy and wire == pattern.dtype)
    claim_bytes = 0
    if shared:
        chunk_bytes = max(part_bytes[0] // pattern.size, _tuning.MIN_CHUNK_BYTES)
        chunk_items = min(chunk_bytes, _tuning.MAX_CHUNK_BYTES) // wire.itemsize
        claim_bytes = len(own_folds(pattern, wire, 0, chunk_items)) * layout.CACHE_LINE
        folds = own_folds(pattern, wire, claim_bytes, chunk_items)

    is_large_pair = is_pair and part_bytes[0] >= _tuning.STREAMING_BYTES
    half_items = sys.maxsize
    if is_large_pair:
        half_items = round_up(part_bytes[0] // wire.itemsize // 2 + 1, _tuning.BLOCK_BYTES)

    capture, offset = CopyTable(pattern, strides), claim_bytes
    capture.fill()
    for index, (part, nbytes) in enumerate(zip(pattern.parts, part_bytes, strict=True)):
        offset = _aligned(offset, nbytes)
        if index == pattern.own_part and not shared:
            folds = own_folds(pattern, wire, offset, half_items)
        if index == pattern.own_part and in_place:
            capture.keep(part, [whole(box.shape)._replace(array=at) for at, box in enumerate(part)])
        if index != pattern.own_part or not private:
            capture.pack(part, offset, wire)
        offset += nbytes

    if stores == layout.STREAMED and (shared or in_place):  # the target is read as well
        stores = layout.CACHED
    kernel = arithmetic.fold_kernel(pattern.op, wire, pattern.dtype)
    folding = layout.Folding(kernel, pattern.divisor, stores, pattern.rank if in_place else -1)
    # The claims of a shared reduction lie in rank 0's payload, and start as zeros.
    prologue = Words([0] * (claim_bytes // layout.WORD if pattern.rank == 0 else 0))
    method = layout.REDUCE_SHARED if shared else layout.REDUCE
    finish = folding_table(folding, folds)
    lowered = Lowered(prologue, offset, capture.build(), method, finish, pattern.source_count)
    if is_large_pair and pattern.rank == 1:
        middle = len(folds) // 2
        return lowered._replace(staggered=folding_table(folding, folds[middle:] + folds[:middle]))
    return lowered
