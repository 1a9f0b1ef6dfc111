"""From a pattern to steps on the shared window."""

from __future__ import annotations

from mpicoll import _tuning
from mpicoll._model.lengths import larger, round_up
from mpicoll._model.pattern import Movement, Reduction, Spread
from mpicoll._native import layout
from mpicoll._native.layout import CACHE_LINE, SEND
from mpicoll._transports import tree, window_pipelines
from mpicoll._transports.delivery import Delivery
from mpicoll._transports.mailing import Mailing, aligned
from mpicoll._transports.meeting import describe, meet_peers
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps, fold_kernel
from mpicoll._transports.topology import Topology
from mpicoll._transports.window import Window


def lower(steps: Steps, topology: Topology, copy_input: bool) -> None:
    pattern, window = steps.pattern, topology.window
    assert window is not None
    # Peers then wait for each other's reading, which a rank that is elsewhere leaves to its thread.
    may_keep = topology.has_threads and not copy_input
    if isinstance(pattern, Movement):
        _lower_movement(steps, pattern, window, may_keep)
    else:
        assert isinstance(pattern, Reduction)
        _lower_reduction(steps, pattern, window, may_keep)


def _lower_movement(steps: Steps, pattern: Movement, window: Window, may_keep: bool) -> None:
    if window_pipelines.serves_movement(pattern):
        return window_pipelines.lower_movement(steps, pattern, window, may_keep)
    describe(steps)
    steps.add_prologues()
    delivery, mailing = Delivery(steps, pattern), Mailing(steps, pattern, window)
    meet_peers(steps, pattern.signature, pattern.peers)
    delivery.finish(mailing.open)


def _lower_reduction(steps: Steps, pattern: Reduction, window: Window, may_keep: bool) -> None:
    # A tree reads payloads that may not be mapped yet.
    has_tree = tree.serves(pattern) and not window.address_limit
    if not has_tree and window_pipelines.serves_reduction(pattern):
        if not _is_shared(pattern):
            return window_pipelines.lower_reduction(steps, pattern, window, may_keep)
        if may_keep and pattern.nbytes >= _tuning.TWO_STAGE_BYTES:
            return window_pipelines.lower_in_two_stages(steps, pattern, window)
    describe(steps)
    steps.add_prologues()
    if has_tree:
        tree.lower(steps, pattern, window)
    else:
        _fold_payloads(steps, pattern)


def _is_shared(pattern: Reduction) -> bool:
    """Dividing the work saves each rank the reading of all inputs but two."""
    nbytes = sum(box.size for box in pattern.parts[0]) * pattern.wire.itemsize
    saved = nbytes * (pattern.size - 2)
    return pattern.spread is Spread.ALL and bool(saved >= _tuning.SHARED_REDUCTION_BYTES)


def _fold_payloads(steps: Steps, pattern: Reduction) -> None:
    """The payload is the parts in order, laid out alike on every rank."""
    wire, own, shared = pattern.wire, pattern.parts[pattern.own_part], _is_shared(pattern)
    part_bytes = [sum(box.size for box in part) * wire.itemsize for part in pattern.parts]
    to_all, is_as_sent = pattern.spread is Spread.ALL, wire == pattern.dtype
    starts, offset = [], 0
    for nbytes in part_bytes:
        starts.append(offset := aligned(offset, nbytes))
        offset += nbytes
    # Nobody else reads a rank's own part of a scatter, so it is captured only where it ends up.
    private = pattern.spread is Spread.SCATTER and is_as_sent
    in_place = private or (
        to_all and is_as_sent and not shared and _wants_own_copy(steps, pattern, part_bytes[0])
    )
    for index, (part, start) in enumerate(zip(pattern.parts, starts, strict=True)):
        if index == pattern.own_part and in_place:
            steps.keep(pattern.own_copies)
        if index != pattern.own_part or not private:
            steps.pack(part, Place(SEND, start), wire)

    reads_target = steps.stores == layout.STREAMED and (shared or in_place)
    folds, start = [], starts[pattern.own_part]
    for output, box in zip(pattern.targets, own if pattern.source_count else (), strict=False):
        fold = layout.Fold(
            kernel=fold_kernel(pattern.op, wire, pattern.dtype),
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
    meet_peers(steps, pattern.signature, pattern.peers)
    for kind in (layout.CLAIM, layout.COLLECT) if shared else (layout.FOLD,):
        for fold in folds:
            steps.add(kind, fold)


def _wants_own_copy(steps: Steps, pattern: Reduction, nbytes: int) -> bool:
    is_free = len(steps.arrays.in_place) == len(pattern.targets)  # `out` is the input
    return bool(
        nbytes >= _tuning.PRIVATE_COPY_BYTES and (is_free or nbytes < _tuning.STREAMING_BYTES)
    )


def _chunk_bytes(nbytes: int, ranks: int) -> int:
    share = larger(nbytes // ranks, _tuning.MIN_CHUNK_BYTES)
    return -larger(-share, -_tuning.MAX_CHUNK_BYTES)
