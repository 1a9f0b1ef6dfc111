"""From a pattern to steps on the shared window."""

from __future__ import annotations

from mpicoll import _tuning
from mpicoll._model.arithmetic import accumulation_dtype
from mpicoll._model.lengths import larger, round_up
from mpicoll._model.pattern import Movement, Reduction, Spread, message_digest
from mpicoll._native import layout
from mpicoll._native.layout import CACHE_LINE, SEND, SLOT, WORD
from mpicoll._transports.delivery import Delivery
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps, fold_kernel, message_bytes
from mpicoll._transports.window import description_words

_PARCEL_BYTES = layout.size_of(layout.Parcel)


def lower(steps: Steps) -> None:
    # First, since a waiting peer takes the header's line away between stores that lie apart.
    steps.add(layout.DESCRIBE, description_words(steps.pattern.description))
    steps.add_prologues()
    if isinstance(steps.pattern, Reduction):
        _lower_reduction(steps, steps.pattern)
    else:
        assert isinstance(steps.pattern, Movement)
        _lower_movement(steps, steps.pattern)


def announce(steps: Steps, transport: str) -> None:
    """Show the peers that this rank started an operation on another transport.

    They can then name who is missing, and those that chose the window find a mismatch.
    """
    steps.add(layout.DESCRIBE, description_words(f"{steps.pattern.description} on {transport}"))
    steps.add(layout.PUBLISH, layout.Publish(signature=-1, balance=0))


def _meet_peers(steps: Steps) -> None:
    pattern = steps.pattern
    # Neighbours compare each message, which tells which two of them differ.
    balance = (
        0 if isinstance(pattern, Movement) and pattern.is_among_neighbours else pattern.balance
    )
    steps.add(layout.PUBLISH, layout.Publish(pattern.signature, balance))
    steps.settle()
    steps.add(layout.PAUSE)
    steps.add(layout.AWAIT, [*layout.Await(pattern.signature, len(pattern.peers)), *pattern.peers])


def _aligned(offset: int, nbytes: int) -> int:
    """Small messages are packed tightly, so that they fit into the slot."""
    return offset + (round_up(offset, CACHE_LINE) - offset) * (nbytes > layout.INLINE_BYTES)


def _lower_movement(steps: Steps, pattern: Movement) -> None:
    """The payload is a directory, then the messages. Peers copy theirs out of it."""
    rank, has_one, is_searched = pattern.rank, pattern.is_multicast, pattern.is_among_neighbours
    messages = {int(peer): boxes for peer, boxes in pattern.sends.items() if peer != rank}
    if has_one and messages:
        messages = {0: pattern.sends[rank]}
    # The directory has an entry for each other rank, or for each neighbour, or one for all.
    entries = len(messages) if is_searched else 1 if has_one else pattern.size - 1
    directory, head = [layout.Parcel(0, 0)] * entries, [entries] * is_searched
    offset = directory_bytes = len(head) * WORD + entries * _PARCEL_BYTES
    delivery = Delivery(steps, pattern)
    for index, (peer, boxes) in enumerate(messages.items()):
        label = nbytes = message_bytes(boxes, pattern.inputs)
        if is_searched:
            label = message_digest(rank, peer, boxes)
        offset = _aligned(offset, nbytes)
        entry = index if is_searched or has_one else peer - (peer > rank)
        directory[entry] = layout.Parcel(offset, label)
        steps.pack(boxes, Place(SEND, offset))
        offset += nbytes
    # In the slot, it saves a reader one trip to this rank's cache.
    in_slot = directory_bytes <= layout.INLINE_BYTES
    words = [word for parcel in directory for word in parcel]
    steps.write(head + words * in_slot, Place(SLOT))
    steps.write(words * (not in_slot), Place(SEND))
    steps.payload_bytes = offset
    _meet_peers(steps)

    def open_message(source: int) -> int:
        boxes, entry = pattern.receives[source], 0 if has_one else rank - (rank > source)
        label = message_bytes(boxes, pattern.outputs)
        if is_searched:
            entry, label = layout.SEARCHED, message_digest(source, rank, boxes)
        steps.add(layout.OPEN, layout.Open(source, entry, in_slot, label))
        return 0

    delivery.finish(open_message)


def _lower_reduction(steps: Steps, pattern: Reduction) -> None:
    """The payload is the parts in order, laid out alike on every rank."""
    wire = accumulation_dtype(pattern.dtype) if pattern.op == "premul_sum" else pattern.dtype
    own = pattern.parts[pattern.own_part]
    part_bytes = [sum(box.size for box in part) * wire.itemsize for part in pattern.parts]
    to_all, is_as_sent = pattern.spread is Spread.ALL, wire == pattern.dtype
    # Dividing the work saves each rank the reading of all inputs but two.
    shared = to_all and bool(part_bytes[0] * (pattern.size - 2) >= _tuning.SHARED_REDUCTION_BYTES)
    # Nobody else reads a rank's own part of a scatter, so it is captured only where it ends up.
    private = pattern.spread is Spread.SCATTER and is_as_sent
    in_place = private or (to_all and is_as_sent and not shared and _wants_own_copy(part_bytes[0]))

    starts, offset = [], 0
    for index, (part, nbytes) in enumerate(zip(pattern.parts, part_bytes, strict=True)):
        starts.append(offset := _aligned(offset, nbytes))
        if index == pattern.own_part and in_place:
            steps.keep(pattern.own_copies)
        if index != pattern.own_part or not private:
            steps.pack(part, Place(SEND, offset), wire)
        offset += nbytes

    reads_target = steps.stores == layout.STREAMED and (shared or in_place)
    folds, start = [], starts[pattern.own_part]
    for output, box in zip(pattern.targets, own if pattern.source_count else (), strict=False):
        fold = layout.Fold(
            kernel=fold_kernel(pattern.op, wire, pattern.dtype),
            prepare=0,
            peers=pattern.source_count,
            in_place=pattern.rank if in_place else -1,
            offset=start,
            items=box.size,
            item_bytes=wire.itemsize,
            target=steps.arrays.outputs[output].base,
            target_offset=steps.arrays.outputs[output].offset,
            target_item_bytes=pattern.dtype.itemsize,
            divisor=pattern.divisor,
            stores=layout.CACHED if reads_target else steps.stores,
        )
        start += box.size * wire.itemsize
        if shared:
            chunk_items = _chunk_bytes(part_bytes[0], pattern.size) // wire.itemsize
            fold = fold._replace(chunk_items=chunk_items, claims=round_up(offset, CACHE_LINE))
            chunks = (box.size + chunk_items - 1) // chunk_items
            offset = fold.claims + chunks * CACHE_LINE
            if pattern.rank == 0:
                steps.write([0], Place(SEND, fold.claims), chunks, CACHE_LINE)
        folds.append(fold)
    steps.payload_bytes = offset
    _meet_peers(steps)
    for kind in (layout.CLAIM, layout.COLLECT) if shared else (layout.FOLD,):
        for fold in folds:
            steps.add(kind, fold)


def _wants_own_copy(nbytes: int) -> bool:
    return bool(_tuning.PRIVATE_COPY_BYTES <= nbytes < _tuning.STREAMING_BYTES)


def _chunk_bytes(nbytes: int, ranks: int) -> int:
    share = larger(nbytes // ranks, _tuning.MIN_CHUNK_BYTES)
    return -larger(-share, -_tuning.MAX_CHUNK_BYTES)
