"""From a pattern to MPI calls, with the copies before and after them."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Sequence

from mpicoll import _tuning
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
    WideAllToAll,
)
from mpicoll._mpi import MPI
from mpicoll._native import catalogue, layout
from mpicoll._native.loader import load
from mpicoll._transports import checks, enveloped, mpi_ops
from mpicoll._transports.checks import Gate
from mpicoll._transports.delivery import Delivery
from mpicoll._transports.mpi_calls import MpiCalls, Span
from mpicoll._transports.placement import Grid, Place, is_packed
from mpicoll._transports.scattering import RECEIVES, SENDS, ThrottledCalls, staggered
from mpicoll._transports.steps import Steps, fold_kernel, message_bytes
from mpicoll._transports.topology import Link

_INT_BYTES = 4


def lower(steps: Steps, link: Link, copy_input: bool, gate: Gate | None = None) -> None:
    pattern = steps.pattern
    steps.add_prologues()
    if not (gate or link.window) and enveloped.serves(pattern):
        return enveloped.lower(steps, link)
    if isinstance(pattern, WideAllToAll):
        return _lower_wide(steps, link, gate)
    copy_input, gate = must_capture(steps, copy_input), gate or checks.gate_for(steps, link)
    if isinstance(pattern, Reduction):
        _lower_reduction(steps, link, gate, pattern, copy_input)
    else:
        assert isinstance(pattern, Movement)
        _lower_movement(steps, link, gate, pattern, copy_input)


def must_capture(steps: Steps, copy_input: bool) -> bool:
    if copy_input or not steps.arrays.has_outs:
        return copy_input
    specs = *steps.pattern.inputs, *steps.pattern.outputs
    # An empty view may lie at the other array's address, which MPI would take for an overlap.
    return steps.arrays.has_overlap or any_of(spec.nbytes == 0 for spec in specs)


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


def consecutive(sizes: Iterable[int]) -> list[Span]:
    listed = list(sizes)
    return list(map(Span, itertools.accumulate(listed, initial=0), listed))


def _packed(messages: Messages, arrays: Sequence[Spec]) -> tuple[dict[int, Span], int]:
    spans = consecutive(message_bytes(boxes, arrays) for boxes in messages.values())
    return dict(zip(messages, spans, strict=True)), spans[-1].end if spans else 0


def _lower_movement(
    steps: Steps, link: Link, gate: Gate, pattern: Movement, copy_input: bool
) -> None:
    rank, sends, receives = pattern.rank, pattern.sends, dict(sorted(pattern.receives.items()))
    arrays, delivery = steps.arrays, None
    if not pattern.is_multicast:
        delivery = Delivery(steps, pattern)
        sends, receives = (
            {peer: boxes for peer, boxes in messages.items() if peer != rank}
            for messages in (sends, receives)
        )
    receive, into = arrays.outputs[0].place, None
    if not (pattern.op or (arrays.overlapping and rank in receives)):
        into = spans_within(receives, pattern.outputs, arrays.outputs[0])
    is_direct = into is not None
    if into is None:
        into, nbytes = _packed(receives, pattern.outputs)
        receive = arrays.buffer(nbytes)

    send, out = receive, None
    if pattern.is_multicast:  # it works in place
        if rank in into:
            steps.pack(sends[rank], receive.plus(into[rank].offset))
    elif not copy_input and (out := spans_within(sends, pattern.inputs, arrays.inputs[0])):
        send, steps.keeps_inputs = arrays.inputs[0].place, True
    else:
        out, nbytes = _packed(sends, pattern.inputs)
        send = arrays.buffer(nbytes)
        for peer, boxes in sends.items():
            steps.pack(boxes, send.plus(out[peer].offset))

    steps.settle()
    gate.before()
    first, out, topology = steps.requests, out or {}, link.topology
    if pattern.flow is Flow.ALL_TO_ALL:  # which is single messages on Open MPI
        out, into = staggered(out, topology, rank, SENDS), staggered(into, topology, rank, RECEIVES)
    # `checks_first` says that this is Open MPI, with a thread and without a common window.
    is_throttled = pattern.flow is Flow.ALL_TO_ALL and topology.checks_first
    calls = (ThrottledCalls if is_throttled else MpiCalls)(steps, gate.comm, send, receive)
    post_movement(calls, pattern.flow, out, into)
    posted = steps.requests
    gate.after()
    if isinstance(calls, ThrottledCalls):
        calls.finish()
    steps.test(first, posted)
    if delivery and not is_direct:
        delivery.finish(lambda source: receive.plus(into[source].offset))
    for peer, boxes in () if delivery or is_direct else receives.items():
        steps.unpack(boxes, receive.plus(into[peer].offset))


def _finish_requests(steps: Steps, gate: Gate, first: int) -> None:
    end = steps.requests
    gate.after()
    steps.test(first, end)


def _lower_wide(steps: Steps, link: Link, gate: Gate | None) -> None:
    """Its inputs are temporaries of `exchange`, so MPI reads them where they lie."""
    pattern, arrays = steps.pattern, steps.arrays
    (_, *row), dtype = pattern.inputs[0]
    send, receive, steps.keeps_inputs = arrays.inputs[0].place, arrays.outputs[0].place, True
    gate = gate or checks.gate_for(steps, link)
    calls = MpiCalls(steps, gate.comm, send, receive)
    datatype = mpi_ops.row_datatype(int(Spec(tuple(row), dtype).nbytes))
    if pattern.is_round:
        call = "Ialltoall", send, 1, datatype, receive, 1, datatype
    else:
        table = arrays.inputs[1].place
        lists = [table.plus(index * pattern.size * _INT_BYTES) for index in range(4)]
        call = "Ialltoallv", send, *lists[:2], datatype, receive, *lists[2:], datatype  # type: ignore[assignment]
    gate.before()
    first = steps.requests
    calls.call(*call)
    _finish_requests(steps, gate, first)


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


def _lower_reduction(
    steps: Steps, link: Link, gate: Gate, pattern: Reduction, copy_input: bool
) -> None:
    wire = arithmetic.accumulation_dtype(pattern.dtype)
    plain, arrays = arithmetic.simplify(pattern.op, wire), steps.arrays
    spans = consecutive(sum(box.size for box in part) * wire.itemsize for part in pattern.parts)
    own: list[Box] = pattern.parts[pattern.own_part] if pattern.source_count else []
    # MPI may scribble on the buffer of an exclusive scan's rank 0, whose output is filled already.
    is_direct, nbytes = len(own) == 1 and wire == pattern.dtype, spans[pattern.own_part].nbytes
    receive = arrays.outputs[pattern.targets[0]].place if is_direct else arrays.buffer(nbytes)

    parts = {index: part for index, part in enumerate(pattern.parts) if part}
    may_read_input = not copy_input and pattern.inputs[0].dtype == wire
    if may_read_input and spans_within(parts, pattern.inputs, arrays.inputs[0]):
        send, steps.keeps_inputs = arrays.inputs[0].place, True
    else:
        works_in_place = pattern.spread is Spread.ALL and reduces_best_in_place()
        send = receive if works_in_place else arrays.buffer(spans[-1].end)
        for part, span in zip(pattern.parts, spans, strict=True):
            steps.pack(part, send.plus(span.offset), wire)

    piece = sys.maxsize
    if link.is_on_one_node and pattern.spread is not Spread.SCATTER:
        piece = max(
            pattern.size * _tuning.PIECE_BYTES_PER_RANK, spans[0].nbytes // _tuning.MAX_PIECES
        )
    steps.settle()
    gate.before()
    first, calls = steps.requests, MpiCalls(steps, gate.comm, send, receive)
    calls.reduce(pattern.spread, *mpi_ops.op_and_datatype(plain), spans, piece)
    _finish_requests(steps, gate, first)

    if pattern.spread is Spread.ALL:
        unify_nans(steps, plain, receive, nbytes)
    if own and (not is_direct or pattern.divisor > 1 or plain.is_on_truths):
        kernel = fold_kernel(catalogue.stand_in(pattern.op, wire), wire, pattern.dtype)
        steps.finish_reduction(kernel, [layout.Source(layout.OWN, *receive)], wire.itemsize)


def reduces_best_in_place() -> bool:
    """MPICH would begin by copying the send buffer. Open MPI takes three times as long in place."""
    return MPI.get_vendor()[0] == "MPICH"


def unify_nans(steps: Steps, plain: arithmetic.Arithmetic, result: Place, nbytes: int) -> None:
    if mpi_ops.leaves_nans_unequal(plain):
        steps.call(load("reduce.unify_nans", plain.element).address, result, nbytes)
