"""From a pattern with large messages to a pipeline on the shared window."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from mpicoll import _tuning
from mpicoll._model.lengths import any_of, wrapped
from mpicoll._model.pattern import Box, Movement, Pattern, Reduction, Spec, Spread
from mpicoll._native import layout
from mpicoll._native.layout import SEND
from mpicoll._transports import meeting
from mpicoll._transports.mailing import ENTRY_BYTES, Mailing
from mpicoll._transports.pipeline import NOTHING, Pipeline, Readers, span_of
from mpicoll._transports.placement import Grid, Place
from mpicoll._transports.steps import Steps, fold_kernel, message_bytes
from mpicoll._transports.window import Window


def serves_movement(pattern: Movement) -> bool:
    """The two ends of a large message decide alike. Either way can take a small one."""
    if pattern.op or len(pattern.inputs) != 1 or len(pattern.outputs) != 1:
        return False
    if pattern.is_among_neighbours and not (pattern.uniform or pattern.is_box_to_box):
        return False
    sides = (pattern.sends, pattern.inputs), (pattern.receives, pattern.outputs)
    return any_of(
        message_bytes(boxes, arrays) >= _tuning.PIPELINED_BYTES
        for messages, arrays in sides
        for peer, boxes in messages.items()
        if peer != pattern.rank
    )


def serves_reduction(pattern: Reduction) -> bool:
    """All ranks decide alike."""
    boxes, itemsize = [box for part in pattern.parts for box in part], pattern.dtype.itemsize
    return (
        pattern.size > 1
        and len(pattern.targets) == 1
        and pattern.op != "premul_sum"
        and _tuning.LEAST_PIECE_BYTES % itemsize == 0
        and all(pattern.inputs[box.array].dtype == pattern.dtype for box in boxes)
        and any_of(box.size * itemsize >= _tuning.PIPELINED_BYTES for box in boxes)
    )


def lower_movement(steps: Steps, pattern: Movement, window: Window, may_keep: bool) -> None:
    """`may_keep` says whether the inputs may be read after the call."""
    rank, may_interleave = pattern.rank, _may_interleave(steps)
    pipeline, own = Pipeline(steps, may_keep and may_interleave), list(pattern.own_copies)
    # A rank's own copy of a multicast is cheapest from the piece that it has just written.
    reads_own = pattern.is_multicast and may_interleave and bool(own) and not steps.arrays.in_place

    def send(peer: int, boxes: Sequence[Box]) -> int:
        everyone = Readers(0, pattern.size, -1 if reads_own else rank)
        readers = everyone if pattern.is_multicast else Readers(peer, 1)
        return pipeline.send(_in_input(steps, *boxes), readers)

    mailing = Mailing(steps, pattern, window, send=send)
    # Each rank begins after itself, so that they do not all read from one peer at once.
    for source in sorted(map(int, pattern.receives), key=lambda x: (x - rank) % pattern.size):
        if source != rank or reads_own:
            (box,) = pattern.receives[source]
            span = span_of(steps, steps.in_output(box), Spec(box.shape, pattern.outputs[0].dtype))
            place_among_readers = (rank, pattern.size) if pattern.is_multicast else (0, 1)
            pipeline.receive(span, mailing.opening(source), *place_among_readers)
    meeting.describe(steps)
    _run(steps, window, pattern.signature, [pipeline], [] if reads_own else own)


def lower_reduction(steps: Steps, pattern: Reduction, window: Window, may_keep: bool) -> None:
    """Each rank folds its whole result, from a message of each of its sources."""
    rank, size = pattern.rank, pattern.size
    pipeline = Pipeline(steps, may_keep and _may_interleave(steps))
    parts = [_in_input(steps, *part) if part else NOTHING for part in pattern.parts]
    if pattern.spread is Spread.SCATTER:
        _send_parts(steps, pipeline, parts)
    else:
        first_reader = 0 if pattern.spread is Spread.ALL else rank + 1
        readers = Readers(first_reader, size - first_reader, rank)
        steps.payload_bytes = ENTRY_BYTES
        if readers.ranks:
            _write_entry(steps, 0, pipeline.send(parts[0], readers), parts[0])
    _fold_part(steps, pattern, pipeline, parts[pattern.own_part], pattern.spread)
    meeting.describe(steps)
    _run(steps, window, pattern.signature, [pipeline])


def lower_in_two_stages(steps: Steps, pattern: Reduction, window: Window) -> None:
    """An all-reduce without a capture, as a reduce-scatter and an all-gather."""
    rank, size, itemsize = pattern.rank, pattern.size, pattern.dtype.itemsize
    (box,), result = pattern.parts[0], steps.arrays.outputs[pattern.targets[0]]
    ends = [index * box.size // size * itemsize for index in range(size + 1)]
    spec = Spec((box.size,), pattern.dtype)

    def parts_of(whole: layout.Span) -> list[layout.Span]:
        return [whole._replace(first=a, nbytes=b - a) for a, b in itertools.pairwise(ends)]

    scatter, gather = Pipeline(steps, keeps_inputs=True), Pipeline(steps, keeps_inputs=True)
    parts = parts_of(_in_input(steps, box))
    results = parts_of(span_of(steps, Grid.packed(result.place, spec.shape, itemsize), spec))
    _send_parts(steps, scatter, parts)
    _fold_part(steps, pattern, scatter, parts[rank], Spread.SCATTER)
    # A rank sends no part to itself, which leaves that entry of its directory free.
    _write_entry(steps, rank, gather.send(results[rank], Readers(0, size, rank)), results[rank])
    for source in (*range(rank + 1, size), *range(rank)):
        gather.receive(results[source], _opening(source, source, results[source]), rank, size)
    # A rank that captures its input cannot take part, so it must find a mismatch.
    meeting.describe(steps, " with copy_input=False")
    _run(steps, window, wrapped(pattern.signature + 2), [scatter, gather])


def _may_interleave(steps: Steps) -> bool:
    """Whether outputs may be written before all inputs have been read."""
    arrays, pattern = steps.arrays, steps.pattern
    return not (arrays.overlapping or (arrays.has_overlap and (pattern.fills or pattern.blanks)))


def _run(
    steps: Steps,
    window: Window,
    signature: int,
    pipelines: Sequence[Pipeline],
    own_copies: Sequence[tuple[Box, Box]] = (),
) -> None:
    pattern: Pattern = steps.pattern
    steps.add_prologues()
    for pipeline in pipelines:
        pipeline.begin()
    meeting.publish(steps, signature)
    may_interleave = _may_interleave(steps)
    if may_interleave:
        steps.settle()
    # Under a limit on addresses, a peer's payload must first be mapped.
    may_receive = may_interleave and not window.address_limit
    if may_receive:
        steps.prepare_to_read(pattern.peers)
    pipelines[0].capture(signature, pattern.peers if may_receive else None)
    steps.keep(own_copies)
    steps.settle()
    meeting.await_peers(steps, signature, pattern.peers)
    steps.prepare_to_read(pattern.peers)
    for pipeline in pipelines:
        pipeline.complete()


def _in_input(steps: Steps, box: Box) -> layout.Span:
    spec = Spec(box.shape, steps.pattern.inputs[box.array].dtype)
    return span_of(steps, steps.arrays.inputs[box.array].of(box), spec)


def _send_parts(steps: Steps, pipeline: Pipeline, parts: Sequence[layout.Span]) -> None:
    """The payload begins with a directory that has an entry for each rank."""
    rank, steps.payload_bytes = steps.pattern.rank, len(parts) * ENTRY_BYTES
    for peer in (*range(rank + 1, len(parts)), *range(rank)):
        if parts[peer] is not NOTHING:
            _write_entry(steps, peer, pipeline.send(parts[peer], Readers(peer, 1)), parts[peer])


def _write_entry(steps: Steps, entry: int, offset: int, span: layout.Span) -> None:
    steps.write(layout.DirectoryEntry(offset, span.nbytes), Place(SEND, entry * ENTRY_BYTES))


def _opening(source: int, entry: int, span: layout.Span) -> layout.Open:
    return layout.Open(source, entry, False, span.nbytes, source)


def _fold_part(
    steps: Steps, pattern: Reduction, pipeline: Pipeline, own: layout.Span, spread: Spread
) -> None:
    rank, size = pattern.rank, pattern.size
    if own is NOTHING or not pattern.source_count:
        return
    for source in range(pattern.source_count):
        if source == rank:
            continue
        if spread is Spread.SCATTER:
            pipeline.receive(own, _opening(source, rank, own), 0, 1)
        else:
            first_reader = 0 if spread is Spread.ALL else source + 1
            opening = _opening(source, 0, own)
            pipeline.receive(own, opening, rank - first_reader, size - first_reader)
    kernel = fold_kernel(pattern.op, pattern.dtype, pattern.dtype)
    target = steps.arrays.outputs[pattern.targets[0]].place.plus(own.first)
    position = rank if rank < pattern.source_count else -1
    pipeline.reduce(kernel, own, position, target, pattern.divisor)
