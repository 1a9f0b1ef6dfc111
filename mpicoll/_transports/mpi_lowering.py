"""From a pattern to MPI calls, with the copies before and after them."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Sequence

from mpicoll import _mpi, _tuning
from mpicoll._model import arithmetic
from mpicoll._model.lengths import is_always
from mpicoll._model.pattern import (
    Box,
    Flow,
    Messages,
    Movement,
    Reduction,
    Shape,
    Spec,
    Spread,
    c_strides,
)
from mpicoll._mpi import MPI
from mpicoll._native import layout
from mpicoll._native.layout import RECEIVE, SEND
from mpicoll._native.loader import load
from mpicoll._transports import mpi_ops, window_lowering
from mpicoll._transports.mpi_calls import MpiCalls, Span
from mpicoll._transports.steps import Place, Steps, fold_kernel, message_bytes, offset_of
from mpicoll._transports.window import Link


def lower(steps: Steps, link: Link, copy_input: bool) -> None:
    steps.fill()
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
    messages: Messages, arrays: Sequence[Spec], strides: Shape | None = None
) -> dict[int, Span] | None:
    """The messages' spans within a lone array, if each lies there as it travels."""
    if len(arrays) != 1 or any(len(boxes) != 1 for boxes in messages.values()):
        return None
    itemsize = arrays[0].dtype.itemsize
    packed = c_strides(arrays[0].shape, itemsize)
    if strides is not None and not _is_packed(arrays[0].shape, strides, itemsize):
        return None
    if not all(_is_packed(box.shape, packed, itemsize) for (box,) in messages.values()):
        return None
    return {
        peer: Span(offset_of(box, packed), box.size * itemsize) for peer, (box,) in messages.items()
    }


def _is_packed(shape: Shape, strides: Shape, itemsize: int) -> bool:
    axes = zip(shape, strides, c_strides(shape, itemsize), strict=True)
    return all(is_always(n == 1) or stride == packed for n, stride, packed in axes)


def _consecutive(sizes: Iterable[int]) -> list[Span]:
    listed = list(sizes)
    return list(map(Span, itertools.accumulate(listed, initial=0), listed))


def _packed(messages: Messages, arrays: Sequence[Spec]) -> tuple[dict[int, Span], int]:
    spans = _consecutive(message_bytes(boxes, arrays) for boxes in messages.values())
    return dict(zip(messages, spans, strict=True)), spans[-1].end if spans else 0


def _lower_movement(steps: Steps, link: Link, pattern: Movement, copy_input: bool) -> None:
    rank, sends, receives = pattern.rank, pattern.sends, dict(sorted(pattern.receives.items()))
    if not pattern.is_multicast:
        steps.keep(sends.get(rank, ()), receives.get(rank, ()))
        sends, receives = (
            {peer: boxes for peer, boxes in messages.items() if peer != rank}
            for messages in (sends, receives)
        )
    send, receive = Place(SEND), Place(steps.output(0))
    if (into := spans_within(receives, pattern.outputs)) is None:
        receive, (into, steps.receive_bytes) = Place(RECEIVE), _packed(receives, pattern.outputs)

    out: dict[int, Span] = {}
    if pattern.is_multicast:  # it works in place
        if rank in into:
            steps.pack(sends[rank], receive.plus(into[rank].offset))
    elif not (copy_input or pattern.paired) and (
        own := spans_within(sends, pattern.inputs, steps.strides[0])
    ):
        send, out, steps.keeps_inputs = Place(steps.input(0)), own, True
    else:
        out, steps.send_bytes = _packed(sends, pattern.inputs)
        for peer, boxes in sends.items():
            steps.pack(boxes, send.plus(out[peer].offset))

    post_movement(MpiCalls(steps, link.comm, send, receive), pattern.flow, out, into)
    await_requests(steps, link)
    if receive.base == RECEIVE:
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
    send, receive = Place(SEND), Place(steps.output(0) if is_direct else RECEIVE)
    steps.receive_bytes = 0 if is_direct else spans[pattern.own_part].nbytes

    parts = {index: part for index, part in enumerate(pattern.parts) if part}
    may_read_input = not copy_input and pattern.inputs[0].dtype == wire
    if may_read_input and spans_within(parts, pattern.inputs, steps.strides[0]):
        send, steps.keeps_inputs = Place(steps.input(0)), True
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
    await_requests(steps, link)

    kernel = unify = offset = 0
    if mpi_ops.leaves_nans_unequal(plain) and pattern.spread is Spread.ALL:
        unify = load("reduce.unify_nans", plain.element).address
    if own and (not is_direct or pattern.divisor > 1 or wire.kind == "b"):  # a bool becomes 0 or 1
        # With a single source the op is never applied, so all ops share the kernel of one.
        kernel = fold_kernel("min" if wire == arithmetic.LOCATED else "sum", wire, pattern.dtype)
    for output, box in zip(pattern.targets, own if kernel or unify else (), strict=False):
        source = (0, 0 if is_direct else -1, offset, box.size, wire.itemsize)
        target = (steps.output(output), pattern.dtype.itemsize, pattern.divisor, layout.CACHED)
        steps.add(layout.FOLD, layout.Fold(kernel, unify, *source, *target))
        offset += box.size * wire.itemsize
