"""Large reductions on a few nodes of one rank each, as messages between all pairs.

It sends no more than MPI's collectives do. Our kernel then folds the messages in one pass, where
a library takes several and allocates buffers for them.
"""

from __future__ import annotations

import itertools

from mpicoll import _tuning
from mpicoll._model.arithmetic import accumulation_dtype
from mpicoll._model.pattern import Reduction, Spread
from mpicoll._native import layout
from mpicoll._transports.checks import Gate
from mpicoll._transports.mpi_calls import MpiCalls, Span
from mpicoll._transports.mpi_lowering import consecutive, must_capture, spans_within
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps, fold_kernel


def serves(pattern: Reduction) -> bool:
    """All ranks decide alike."""
    return (
        pattern.size <= _tuning.PAIRWISE_NODES
        and pattern.spread in (Spread.ALL, Spread.SCATTER)
        and len(pattern.targets) == 1
        and all(pattern.parts)  # or else it has one root, which a tree serves better
        and pattern.op != "premul_sum"
        and pattern.inputs[0].dtype == pattern.dtype
        and accumulation_dtype(pattern.dtype) == pattern.dtype
    )


def lower(steps: Steps, pattern: Reduction, gate: Gate, copy_input: bool) -> None:
    rank, size, itemsize = pattern.rank, pattern.size, pattern.dtype.itemsize
    peers = [*range(rank + 1, size), *range(rank)]
    parts = consecutive(box.size * itemsize for (box,) in pattern.parts)
    steps.add_prologues()
    result = target = steps.arrays.outputs[pattern.targets[0]].place
    send = _capture(steps, pattern, parts, must_capture(steps, copy_input))
    # Two ranks send each other no more if both fold everything, which saves them a second round.
    is_short = size == 2 and parts[0].nbytes < _tuning.ONE_ROUND_BYTES
    gathers = pattern.spread is Spread.ALL and not is_short
    if gathers:
        ends = [index * pattern.parts[0][0].size // size * itemsize for index in range(size + 1)]
        parts = [Span(first, end - first) for first, end in itertools.pairwise(ends)]
        target = result.plus(parts[rank].offset)
    elif pattern.spread is Spread.ALL:
        parts *= size
    own = parts[rank]
    arrivals = dict(zip(peers, consecutive([own.nbytes] * len(peers)), strict=True))
    inbox = steps.arrays.buffer(own.nbytes * len(peers))

    steps.settle()
    gate.before()
    gate.after()  # since messages with the call's own tag need not wait for their turn
    _exchange(
        steps, MpiCalls(steps, gate.comm, send, inbox), {x: parts[x] for x in peers}, arrivals
    )
    sources = [
        inbox.plus(arrivals[x].offset) if x != rank else send.plus(own.offset) for x in range(size)
    ]
    kernel = fold_kernel(pattern.op, pattern.dtype, pattern.dtype)
    folded = [layout.Source(layout.OWN, *place) for place in sources]
    steps.combine(kernel, folded, target, own.nbytes, pattern.divisor)
    if gathers:
        calls = MpiCalls(steps, gate.comm, result, result)
        _exchange(steps, calls, dict.fromkeys(peers, own), {x: parts[x] for x in peers})


def _capture(steps: Steps, pattern: Reduction, parts: list[Span], copy_input: bool) -> Place:
    """Where the parts lie, one after another."""
    given, boxes = steps.arrays.inputs[0], dict(enumerate(pattern.parts))
    if not copy_input and spans_within(boxes, pattern.inputs, given):
        steps.keeps_inputs = True
        return given.place
    if pattern.spread is Spread.ALL:  # the result is written only once this has been sent
        steps.keep(pattern.own_copies)
        return steps.arrays.outputs[pattern.targets[0]].place
    buffer = steps.arrays.buffer(parts[-1].end)
    for part, span in zip(pattern.parts, parts, strict=True):
        steps.pack(part, buffer.plus(span.offset), pattern.dtype)
    return buffer


def _exchange(
    steps: Steps, calls: MpiCalls, sends: dict[int, Span], receives: dict[int, Span]
) -> None:
    first = steps.requests
    calls.point_to_point(sends, receives)
    steps.test(first)
