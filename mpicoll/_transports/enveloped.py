"""Calls on the MPI transport whose data fits into the envelope that compares them."""

from __future__ import annotations

from mpicoll._model.arithmetic import Custom, accumulation_dtype, simplify
from mpicoll._model.pattern import Flow, Movement, Pattern, Reduction, Spread
from mpicoll._native import catalogue, layout
from mpicoll._transports.checks import ENVELOPE_ROOM, Envelope
from mpicoll._transports.steps import Steps, fold_kernel, message_bytes
from mpicoll._transports.topology import Link


def serves(pattern: Pattern) -> bool:
    """Envelopes meet in any order, which suits neither scans nor custom ops."""
    if isinstance(pattern, Reduction):
        if isinstance(pattern.op, Custom) or pattern.spread not in (Spread.ALL, Spread.SCATTER):
            return False
        items = sum(box.size for part in pattern.parts for box in part)
        return bool(items * accumulation_dtype(pattern.dtype).itemsize <= ENVELOPE_ROOM)
    if isinstance(pattern, Movement) and (pattern.is_multicast or pattern.flow is Flow.BARRIER):
        nbytes = sum(message_bytes(x, pattern.outputs) for x in pattern.receives.values())
        return bool(nbytes <= ENVELOPE_ROOM)
    return False


def lower(steps: Steps, link: Link) -> None:
    if isinstance(steps.pattern, Reduction):
        _reduce(steps, link, steps.pattern)
    else:
        assert isinstance(steps.pattern, Movement)
        _gather(steps, link, steps.pattern)


def _reduce(steps: Steps, link: Link, pattern: Reduction) -> None:
    """All ranks get all parts, and each keeps its own."""
    wire = accumulation_dtype(pattern.dtype)
    envelope, starts = Envelope(steps, link, simplify(pattern.op, wire)), [0]
    for part in pattern.parts:
        steps.pack(part, envelope.sent.plus(starts[-1]), wire)
        starts.append(starts[-1] + sum(box.size for box in part) * wire.itemsize)
    _exchange(steps, envelope)
    kernel = fold_kernel(catalogue.stand_in(pattern.op, wire), wire, pattern.dtype)
    total = layout.Source(layout.OWN, *envelope.received.plus(starts[pattern.own_part]))
    steps.finish_reduction(kernel, [total], wire.itemsize)


def _gather(steps: Steps, link: Link, pattern: Movement) -> None:
    envelope, starts = Envelope(steps, link, catalogue.GATHERING), [0]
    messages = sorted(pattern.receives.items())
    for source, boxes in messages:
        if source == pattern.rank:
            steps.pack(pattern.sends[source], envelope.sent.plus(starts[-1]))
        starts.append(starts[-1] + message_bytes(boxes, pattern.outputs))
    _exchange(steps, envelope)
    for (_, boxes), start in zip(messages, starts, strict=False):
        steps.unpack(boxes, envelope.received.plus(start))


def _exchange(steps: Steps, envelope: Envelope) -> None:
    steps.settle()
    envelope.before()
    envelope.after()
