"""From a pattern to steps on the shared window."""

from __future__ import annotations

from collections.abc import Sequence

from mpicoll import _tuning
from mpicoll._model.arithmetic import accumulation_dtype
from mpicoll._model.digests import digest_of_text
from mpicoll._model.lengths import larger, round_up, wrapped
from mpicoll._model.pattern import (
    Movement,
    Pattern,
    Reduction,
    Spread,
)
from mpicoll._native import layout
from mpicoll._native.layout import CACHE_LINE, SEND, WORD
from mpicoll._transports import tree
from mpicoll._transports.delivery import Delivery
from mpicoll._transports.mailing import Mailing, aligned
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps, fold_kernel
from mpicoll._transports.topology import Topology
from mpicoll._transports.window import Window, description_words


def lower(steps: Steps, topology: Topology, copy_input: bool) -> None:
    pattern, window = steps.pattern, topology.window
    assert window is not None
    describe(steps)
    steps.add_prologues()
    may_lend = topology.may_lend and not copy_input and not steps.arrays.overlapping
    if isinstance(pattern, Movement):
        _lower_movement(steps, pattern, window, may_lend)
    elif isinstance(pattern, Reduction) and tree.serves(pattern) and not window.address_limit:
        tree.lower(steps, pattern, window)  # which reads payloads that may not be mapped yet
    else:
        assert isinstance(pattern, Reduction)
        _lower_reduction(steps, pattern, topology.may_lend, may_lend)


def describe(steps: Steps) -> None:
    """It comes first, since a waiting peer takes the header's line away between distant stores."""
    steps.add(layout.DESCRIBE, description_words(steps.pattern.description))


def announce(steps: Steps, transport: str) -> int:
    """Show the peers that this rank started an operation on another transport.

    They can then name who is missing, and those that chose the window find a mismatch.
    """
    steps.add(layout.DESCRIBE, description_words(f"{steps.pattern.description} on {transport}"))
    signature: int = wrapped(signature_in_flight(steps.pattern) + 1)
    publish(steps, signature)
    return signature


def signature_in_flight(pattern: Pattern) -> int:
    """For a call that has gone to MPI. Rounds that differ only in their marks can finish."""
    if pattern.is_round and not pattern.is_among_neighbours:
        return digest_of_text(f"a round of {getattr(pattern, 'flow', 'counts')}")
    return pattern.signature


def publish(steps: Steps, signature: int) -> None:
    # Neighbours compare each message, which tells which two of them differ.
    balance = 0 if steps.pattern.is_among_neighbours else steps.pattern.balance
    steps.add(layout.PUBLISH, layout.Publish(signature, balance))


def meet_peers(steps: Steps, signature: int, local_ranks: Sequence[int]) -> None:
    publish(steps, signature)
    steps.settle()
    await_peers(steps, signature, local_ranks)
    steps.prepare_to_read(local_ranks)


def await_peers(steps: Steps, signature: int, local_ranks: Sequence[int]) -> None:
    steps.add(layout.PAUSE)
    steps.add(layout.AWAIT, [*layout.Await(signature, len(local_ranks)), *local_ranks])
    steps.readers = local_ranks


def _lower_movement(steps: Steps, pattern: Movement, window: Window, may_lend: bool) -> None:
    # The kernels that take the ghosts of a grid cannot read another process.
    may_lend &= pattern.uniform or not pattern.is_among_neighbours
    if may_lend and steps.stores == layout.STREAMED:  # a fifth quicker beside Linux's own copy
        steps.stores = layout.PREFETCHED
    delivery, mailing = Delivery(steps, pattern), Mailing(steps, pattern, window, may_lend=may_lend)
    meet_peers(steps, pattern.signature, pattern.peers)
    delivery.finish(mailing.open)
    _await_borrowers(steps, mailing.borrowers)


def _await_borrowers(steps: Steps, ranks: Sequence[int]) -> None:
    if ranks:
        steps.keeps_inputs = True
        steps.run("lending.await_borrowers", *layout.Count(len(ranks)), *ranks)


def _lower_reduction(
    steps: Steps, pattern: Reduction, peers_may_lend: bool, may_lend: bool
) -> None:
    """The payload is the parts in order, laid out alike on every rank."""
    wire = accumulation_dtype(pattern.dtype) if pattern.op == "premul_sum" else pattern.dtype
    own = pattern.parts[pattern.own_part]
    part_bytes = [sum(box.size for box in part) * wire.itemsize for part in pattern.parts]
    to_all, is_as_sent = pattern.spread is Spread.ALL, wire == pattern.dtype
    starts, offset = [], 0
    for nbytes in part_bytes:
        starts.append(offset := aligned(offset, nbytes))
        offset += nbytes
    # All ranks decide this alike. Each then decides for itself whether it lends.
    is_lendable = peers_may_lend and is_as_sent and len(pattern.targets) == 1 and pattern.size > 1
    is_lendable = is_lendable and bool(sum(part_bytes) >= _tuning.LENT_BYTES)
    if is_lendable and may_lend and (lent := _lying_in_order(steps, pattern)):
        result = steps.arrays.outputs[pattern.targets[0]].place
        steps.run("lending.lend_input", *layout.LendInput(*lent, *result))
        meet_peers(steps, pattern.signature, pattern.peers)
        _borrow(
            steps, pattern, part_bytes, starts, lent.plus(sum(part_bytes[: pattern.own_part])), 0
        )
        return _await_borrowers(steps, pattern.peers)

    # Dividing the work saves each rank the reading of all inputs but two.
    shared = to_all and bool(part_bytes[0] * (pattern.size - 2) >= _tuning.SHARED_REDUCTION_BYTES)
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
    kinds = (layout.CLAIM, layout.COLLECT) if shared else (layout.FOLD,)
    if is_lendable:
        formed = steps.arrays.outputs[pattern.targets[0]].place
        source = formed if in_place else Place(SEND, starts[pattern.own_part])
        _borrow(steps, pattern, part_bytes, starts, source, len(kinds))
    for kind in kinds:
        for fold in folds:
            steps.add(kind, fold)


def _lying_in_order(steps: Steps, pattern: Reduction) -> Place | None:
    """Where the parts lie one after another in an input that this call leaves alone."""
    if pattern.spread in (Spread.SCAN, Spread.EXCLUSIVE_SCAN) and steps.arrays.has_overlap:
        return None
    parts = [part for part in pattern.parts if part]
    places = [steps.lying_in_input(part) for part in parts]
    if pattern.prologues or None in places:
        return None
    start, end = places[0], places[0]
    for part, place in zip(parts, places, strict=True):
        if place != end:
            return None
        end = end and end.plus(part[0].size * pattern.dtype.itemsize)
    return start


def _borrow(
    steps: Steps,
    pattern: Reduction,
    part_bytes: list[int],
    starts: list[int],
    own: Place,
    folds: int,
) -> None:
    """`own` is this rank's source, and `folds` the number of steps that it may stand in for."""
    steps.needs_thread = True
    if not (pattern.source_count and pattern.parts[pattern.own_part]):
        return
    itemsize, index = pattern.dtype.itemsize, pattern.own_part
    block_bytes = min(_tuning.LENT_BLOCK_BYTES, _tuning.LENT_BLOCKS_BYTES // pattern.size)
    block_bytes = max(block_bytes // itemsize, 1) * itemsize
    borrow = layout.Borrow(
        fold_kernel(pattern.op, pattern.dtype, pattern.dtype),
        folds * (layout.size_of(layout.Step) + len(layout.Fold._fields) * WORD),
        *(pattern.source_count, pattern.spread is Spread.ALL, *own),
        *(starts[index], sum(part_bytes[:index]), part_bytes[index], block_bytes),
        steps.arrays.buffer(pattern.source_count * block_bytes).offset,
        *(*steps.arrays.outputs[pattern.targets[0]].place, pattern.divisor),
    )
    steps.run("lending.reduce", *borrow)


def _wants_own_copy(steps: Steps, pattern: Reduction, nbytes: int) -> bool:
    is_free = len(steps.arrays.in_place) == len(pattern.targets)  # `out` is the input
    return bool(
        nbytes >= _tuning.PRIVATE_COPY_BYTES and (is_free or nbytes < _tuning.STREAMING_BYTES)
    )


def _chunk_bytes(nbytes: int, ranks: int) -> int:
    share = larger(nbytes // ranks, _tuning.MIN_CHUNK_BYTES)
    return -larger(-share, -_tuning.MAX_CHUNK_BYTES)
