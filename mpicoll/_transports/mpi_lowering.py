"""From a pattern to MPI calls, with the copies before and after them."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Sequence

from mpicoll import _mpi, _tuning
from mpicoll._model import arithmetic
from mpicoll._model.lengths import any_of
from mpicoll._model.pattern import (
    Box,
    Flow,
    Messages,
    Movement,
    Reduction,
    Spec,
    Spread,
)
from mpicoll._mpi import MPI
from mpicoll._native import layout
from mpicoll._native.layout import RECEIVE, SEND
from mpicoll._native.loader import load
from mpicoll._transports import mpi_ops, tags, window_lowering
from mpicoll._transports.delivery import Delivery
from mpicoll._transports.mpi_calls import MpiCalls, Span
from mpicoll._transports.placement import Grid, Place, is_packed
from mpicoll._transports.steps import Steps, fold_kernel, message_bytes
from mpicoll._transports.window import Link


def lower(steps: Steps, link: Link, copy_input: bool) -> None:
    steps.add_prologues()
    if steps.arrays.has_outs and not copy_input:  # an empty view may lie at the other's address
        specs = *steps.pattern.inputs, *steps.pattern.outputs
        copy_input = steps.arrays.has_overlap or any_of(spec.nbytes == 0 for spec in specs)
    if isinstance(steps.pattern, Reduction):
        _lower_reduction(steps, link, steps.pattern, copy_input)
    else:
        assert isinstance(steps.pattern, Movement)
        _lower_movement(steps, link, steps.pattern, copy_input)


def await_requests(steps: Steps, link: Link, transport: str = "mpi") -> None:
    if link.window:
        window_lowering.announce(steps, transport)
    steps.add(layout.PAUSE)
    steps.add(layout.TEST_MPI, [_mpi.function_address("MPI_Test"), steps.requests])


def spans_within(
    messages: Messages, arrays: Sequence[Spec], grid: Grid | None = None
) -> dict[int, Span] | None:
    """The messages' spans within a lone array, if each lies there as it travels."""
    if len(arrays) != 1 or any(len(boxes) != 1 for boxes in messages.values()):
        return None
    shape, itemsize = arrays[0].shape, arrays[0].dtype.itemsize
    packed = Grid.packed(Place(0), shape, itemsize)
    if grid is not None and not is_packed(shape, grid.strides, itemsize):
        return None
    if not all(
        box.is_plain and is_packed(box.shape, packed.strides, itemsize)
        for (box,) in messages.values()
    ):
        return None
    return {
        peer: Span(packed.of(box).offset, box.size * itemsize) for peer, (box,) in messages.items()
    }


def _consecutive(sizes: Iterable[int]) -> list[Span]:
    listed = list(sizes)
    return list(map(Span, itertools.accumulate(listed, initial=0), listed))


def _packed(messages: Messages, arrays: Sequence[Spec]) -> tuple[dict[int, Span], int]:
    spans = _consecutive(message_bytes(boxes, arrays) for boxes in messages.values())
    return dict(zip(messages, spans, strict=True)), spans[-1].end if spans else 0


def _lower_movement(steps: Steps, link: Link, pattern: Movement, copy_input: bool) -> None:
    rank, sends, receives = pattern.rank, pattern.sends, dict(sorted(pattern.receives.items()))
    arrays, delivery = steps.arrays, None
    if not pattern.is_multicast:
        delivery = Delivery(steps, pattern)
        sends, receives = (
            {peer: boxes for peer, boxes in messages.items() if peer != rank}
            for messages in (sends, receives)
        )
    send, receive, into = Place(SEND), arrays.outputs[0].place, None
    if not (pattern.op or (arrays.tangled and rank in receives)):
        into = spans_within(receives, pattern.outputs, arrays.outputs[0])
    if into is None:
        receive, (into, steps.receive_bytes) = Place(RECEIVE), _packed(receives, pattern.outputs)

    out: dict[int, Span] = {}
    if pattern.is_multicast:  # it works in place
        if rank in into:
            steps.pack(sends[rank], receive.plus(into[rank].offset))
    elif not (copy_input or pattern.paired) and (
        own := spans_within(sends, pattern.inputs, arrays.inputs[0])
    ):
        send, out, steps.keeps_inputs = arrays.inputs[0].place, own, True
    else:
        out, steps.send_bytes = _packed(sends, pattern.inputs)
        for peer, boxes in sends.items():
            steps.pack(boxes, send.plus(out[peer].offset))

    calls = MpiCalls(steps, link.comm, send, receive)
    if pattern.roll_call is None:
        post_movement(calls, pattern.flow, out, into)
    else:
        calls.point_to_point(out, into, tags.FIRST_ROLL_CALL + pattern.roll_call)
    steps.settle()
    await_requests(steps, link)
    if receive.base == RECEIVE and delivery:
        delivery.finish(lambda source: into[source].offset)
    elif receive.base == RECEIVE:
        for peer, boxes in receives.items():
            steps.unpack(boxes, into[peer].offset)


def post_movement(calls: MpiCalls, flow: Flow, out: dict[int, Span], into: dict[int, Span]) -> None:
    if flow is Flow.BARRIER:
        calls.barrier()
    elif flow is Flow.BROADCAST:
        calls.broadcast(*next(iter(into.items())))
    elif flow is Flow.ALL_GATHER:
        calls.all_gather(list(into.values()))
    elif flow is Flow.ALL_TO_ALL:
        calls.all_to_all(out, into)
    else:
        calls.point_to_point(out, into)


def _lower_reduction(steps: Steps, link: Link, pattern: Reduction, copy_input: bool) -> None:
    wire = arithmetic.accumulation_dtype(pattern.dtype)
    plain = arithmetic.simplify(pattern.op, wire)
    spans = _consecutive(sum(box.size for box in part) * wire.itemsize for part in pattern.parts)
    own: list[Box] = pattern.parts[pattern.own_part] if pattern.source_count else []
    # MPI may scribble on the buffer of an exclusive scan's rank 0, whose output is filled already.
    is_direct = len(own) == 1 and wire == pattern.dtype
    inputs, outputs = steps.arrays.inputs, steps.arrays.outputs
    send, receive = Place(SEND), outputs[pattern.targets[0]].place if is_direct else Place(RECEIVE)
    steps.receive_bytes = 0 if is_direct else spans[pattern.own_part].nbytes

    parts = {index: part for index, part in enumerate(pattern.parts) if part}
    may_read_input = not copy_input and pattern.inputs[0].dtype == wire
    if may_read_input and spans_within(parts, pattern.inputs, inputs[0]):
        send, steps.keeps_inputs = inputs[0].place, True
    else:
        # MPICH would begin by copying the send buffer. Open MPI takes three times as long in place.
        if pattern.spread is Spread.ALL and MPI.get_vendor()[0] == "MPICH":
            send = receive
        else:
            steps.send_bytes = spans[-1].end
        for part, span in zip(pattern.parts, spans, strict=True):
            steps.pack(part, send.plus(span.offset), wire)

    piece = sys.maxsize
    if link.is_on_one_node and pattern.spread is not Spread.SCATTER:
        piece = max(
            pattern.size * _tuning.PIECE_BYTES_PER_RANK, spans[0].nbytes // _tuning.MAX_PIECES
        )
    calls = MpiCalls(steps, link.comm, send, receive)
    calls.reduce(pattern.spread, *mpi_ops.op_and_datatype(plain), spans, piece)
    steps.settle()
    await_requests(steps, link)

    kernel = unify = offset = 0
    if mpi_ops.leaves_nans_unequal(plain) and pattern.spread is Spread.ALL:
        unify = load("reduce.unify_nans", plain.element).address
    if own and (not is_direct or pattern.divisor > 1 or plain.is_on_truths):
        # With a single source the op is never applied, so all ops share the kernel of one.
        stand_in = "lor" if plain.is_on_truths else "min" if wire.kind in "MmV" else "sum"
        kernel = fold_kernel(stand_in, wire, pattern.dtype)
    for output, box in zip(pattern.targets, own if kernel or unify else (), strict=False):
        source = (0, 0 if is_direct else -1, offset, box.size, wire.itemsize)
        target = (*outputs[output].place, pattern.dtype.itemsize, pattern.divisor, layout.CACHED)
        steps.add(layout.FOLD, layout.Fold(kernel, unify, *source, *target))
        offset += box.size * wire.itemsize
