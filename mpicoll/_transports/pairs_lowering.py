"""From a pattern to messages between all pairs of ranks, which `pairs` describes.

Our kernels fold a reduction's messages in one pass, where a library takes several and allocates
buffers for them. What would load one rank's link with many large messages is left to MPI.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll import _tuning
from mpicoll._model.pattern import Box, Flow, Movement, Pattern, Reduction, Spread
from mpicoll._native import layout
from mpicoll._native.word_types import Address
from mpicoll._transports import mpi_lowering, pairs
from mpicoll._transports.delivery import Delivery
from mpicoll._transports.mpi_calls import MpiCalls, Span
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps, fold_kernel, message_bytes
from mpicoll._transports.topology import Link


def lower(steps: Steps, link: Link, copy_input: bool) -> None:
    pattern, has_threads = steps.pattern, link.topology.has_threads
    is_halved = has_threads and _gains_by_two_rounds(pattern)
    if not (is_halved or _takes_one_round(pattern)):
        gate = (pairs.Checked if has_threads else pairs.Accompanied)(steps, link)
        return mpi_lowering.lower(steps, link, copy_input, gate)
    steps.add_prologues()
    copy_input = mpi_lowering.must_capture(steps, copy_input)
    if isinstance(pattern, Movement):
        return _move(steps, link, pattern, copy_input)
    assert isinstance(pattern, Reduction)
    reduction = _Reduction(steps, link, pattern, copy_input)
    return reduction.in_two_rounds() if is_halved else reduction.in_one_round()


def _takes_one_round(pattern: Pattern) -> bool:
    """Whether each rank's link then carries no more than it must, or else only a little."""
    if isinstance(pattern, Reduction):
        is_lopsided = pattern.spread is not Spread.SCATTER or not all(pattern.parts)
        nbytes = _bytes_of([box for part in pattern.parts for box in part], pattern.wire)
    elif isinstance(pattern, Movement):
        is_lopsided = pattern.flow is Flow.BROADCAST
        nbytes = sum(message_bytes(boxes, pattern.outputs) for boxes in pattern.receives.values())
    else:
        return False
    peers = pattern.size - 1
    return not is_lopsided or peers == 1 or bool(nbytes * peers <= _tuning.REPEATED_BYTES)


def _gains_by_two_rounds(pattern: Pattern) -> bool:
    if not (isinstance(pattern, Reduction) and pattern.spread is Spread.ALL):
        return False
    is_long = bool(_bytes_of(pattern.parts[0], pattern.wire) >= _tuning.ONE_ROUND_BYTES)
    return is_long or not _takes_one_round(pattern)


def _bytes_of(boxes: Sequence[Box], dtype: np.dtype[Any]) -> int:
    return sum(box.size for box in boxes) * dtype.itemsize


def _move(steps: Steps, link: Link, pattern: Movement, copy_input: bool) -> None:
    rank, messages, delivery = pattern.rank, pairs.Messages(steps, link), Delivery(steps, pattern)
    if not pattern.is_multicast:
        for peer in filter(pattern.sends.__contains__, messages.peers):
            lying = None if copy_input else steps.lying_in_input(pattern.sends[peer])
            steps.keeps_inputs |= bool(lying)
            _send(steps, messages, [peer], pattern.sends[peer], lying)
    elif rank in pattern.receives:  # its own copy in the output serves as the capture
        lying = steps.lying_in_output(pattern.receives[rank])
        _send(steps, messages, messages.peers, pattern.sends[rank], lying)
    places: dict[int, Place] = {}
    for peer in filter(pattern.receives.__contains__, reversed(messages.peers)):
        boxes = pattern.receives[peer]
        nbytes = message_bytes(boxes, pattern.outputs)
        if not pattern.op and (target := steps.lying_in_output(boxes)):
            messages.receive_into(peer, target, nbytes)
        else:
            places[peer] = messages.receive(peer, nbytes)
    messages.exchange(matches_first=link.topology.has_threads and pattern.is_multicast)
    delivery.finish(places.get)


def _send(
    steps: Steps,
    messages: pairs.Messages,
    peers: Sequence[int],
    boxes: Sequence[Box],
    lying: Place | None,
) -> None:
    nbytes = message_bytes(boxes, steps.pattern.inputs)
    if lying:
        messages.send(peers, lying, nbytes)
    else:
        steps.pack(boxes, messages.outbox(peers, nbytes))


class _Reduction:
    def __init__(self, steps: Steps, link: Link, pattern: Reduction, copy_input: bool) -> None:
        self._steps, self._link, self._pattern, self._copy_input = steps, link, pattern, copy_input
        self._messages, self._wire = pairs.Messages(steps, link), pattern.wire
        self._own = pattern.parts[pattern.own_part]

    def in_one_round(self) -> None:
        """Each rank gets its part from all that contribute to it, and folds them in rank order."""
        pattern, messages = self._pattern, self._messages
        for peer in messages.peers if pattern.spread is Spread.SCATTER else ():
            part = pattern.parts[peer]
            if lying := self._in_input(part):
                messages.send([peer], lying, _bytes_of(part, self._wire))
            else:
                outbox = messages.outbox([peer], _bytes_of(part, self._wire))
                self._steps.pack(part, outbox, self._wire)
        own, nbytes = self._captured(), _bytes_of(self._own, self._wire)
        if pattern.spread is not Spread.SCATTER:
            later = range(pattern.rank + 1, pattern.size)
            messages.send(messages.peers if pattern.spread is Spread.ALL else later, own, nbytes)
        sources = self._exchange(own, nbytes)
        if self._own and sources:
            self._steps.finish_reduction(self._kernel(), sources, self._wire.itemsize)

    def in_two_rounds(self) -> None:
        """An all-reduce as a reduce-scatter and an all-gather."""
        steps, pattern, peers = self._steps, self._pattern, self._messages.peers
        items, own = sum(box.size for box in self._own), self._captured()
        ends = [index * items // pattern.size for index in range(pattern.size + 1)]
        sent, folded = (
            [Span(a * itemsize, (b - a) * itemsize) for a, b in itertools.pairwise(ends)]
            for itemsize in (self._wire.itemsize, pattern.dtype.itemsize)
        )
        for peer in peers:
            self._messages.send([peer], own.plus(sent[peer].offset), sent[peer].nbytes)
        share, total = sent[pattern.rank], folded[pattern.rank]
        sources = self._exchange(own.plus(share.offset), share.nbytes)

        outputs = [steps.arrays.outputs[target].place for target in pattern.targets]
        result = outputs[0] if len(outputs) == 1 else steps.arrays.buffer(folded[-1].end)
        target = result.plus(total.offset)
        steps.combine(self._kernel(), sources, target, share.nbytes, pattern.divisor)
        first, calls = steps.requests, MpiCalls(steps, self._link.comm, result, result)
        calls.point_to_point(dict.fromkeys(peers, total), {peer: folded[peer] for peer in peers})
        steps.test(first)
        for box, output in zip(self._own, outputs, strict=True) if len(outputs) > 1 else ():
            steps.move(result, output, nbytes := _bytes_of([box], pattern.dtype))
            result = result.plus(nbytes)

    def _exchange(self, own: Place, nbytes: int) -> list[layout.Source]:
        places = [
            own if source == self._pattern.rank else self._messages.receive(source, nbytes)
            for source in range(self._pattern.source_count)
        ]
        self._messages.exchange(matches_first=self._link.topology.has_threads)
        return [layout.Source(layout.OWN, *place) for place in places]

    def _captured(self) -> Place:
        """Where this rank's own part lies. The result is written only once that has been sent."""
        steps, pattern = self._steps, self._pattern
        if lying := self._in_input(self._own):
            return lying
        is_source = pattern.source_count > pattern.rank
        if is_source and len(self._own) == 1 and self._wire == pattern.dtype:
            steps.keep(pattern.own_copies)
            return steps.arrays.outputs[pattern.targets[0]].place
        buffer = steps.arrays.buffer(_bytes_of(self._own, self._wire))
        steps.pack(self._own, buffer, self._wire)
        return buffer

    def _in_input(self, part: Sequence[Box]) -> Place | None:
        may_read = not self._copy_input and self._pattern.inputs[0].dtype == self._wire
        lying = self._steps.lying_in_input(part) if may_read else None
        self._steps.keeps_inputs |= bool(lying)
        return lying

    def _kernel(self) -> Address:
        return fold_kernel(self._pattern.op, self._wire, self._pattern.dtype)
