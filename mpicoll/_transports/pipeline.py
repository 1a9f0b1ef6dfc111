"""The steps for a call whose messages cross the window in pieces, by `kernels.pipelining`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mpicoll import _tuning
from mpicoll._model.lengths import larger, round_up
from mpicoll._model.pattern import Spec
from mpicoll._native import layout
from mpicoll._native.layout import CACHE_LINE, NOWHERE, WORD
from mpicoll._native.word_types import NO_ADDRESS, Address
from mpicoll._transports.placement import Grid, Place
from mpicoll._transports.steps import Steps, merged_loops

_PROGRESS_BYTES = layout.size_of(layout.PipelineProgress)


class Readers(NamedTuple):
    """The ranks that read a message: so many from `first` on, but not `skipped`."""

    first: int
    ranks: int
    skipped: int = -1


#: A part of a reduction that has no box.
NOTHING = layout.Span(NOWHERE, 0, 0, 0, 1, 0, 0)


def span_of(steps: Steps, grid: Grid, spec: Spec) -> layout.Span:
    """All the bytes of a box."""
    assert not grid.rows
    loops, item_bytes = merged_loops(spec.shape, grid.strides, grid.strides), spec.dtype.itemsize
    if loops and loops[0].source_stride == item_bytes:
        item_bytes *= loops.pop(0).extent
    table = steps.constant(word for loop in loops or [layout.Loop(1, 0, 0)] for word in loop)
    return layout.Span(*grid.place, 0, spec.nbytes, item_bytes, table.offset, len(loops))


class Pipeline:
    """Say what it sends and receives, and then add its three stages to the steps."""

    def __init__(self, steps: Steps, keeps_inputs: bool) -> None:
        """If it `keeps_inputs`, each message has room for a few pieces, and waits for more."""
        self._steps, self._keeps_inputs = steps, keeps_inputs
        self._outgoing: list[Sequence[int]] = []
        self._incoming: list[Sequence[int]] = []
        self._kernel, self._divisor, self._target = NO_ADDRESS, 1, Place(NOWHERE)
        self._own_source, self._own_span = -1, NOTHING
        self._place = Place(NOWHERE)

    def send(self, span: layout.Span, readers: Readers) -> int:
        """Make room for a message at the end of the payload. Gives the offset of its data."""
        steps, most_pieces = self._steps, span.nbytes // _tuning.LEAST_PIECE_BYTES + 1
        head = readers.ranks * CACHE_LINE + most_pieces * WORD
        data, room = round_up(steps.payload_bytes + head, CACHE_LINE), span.nbytes
        if self._keeps_inputs:
            room = -larger(-room, -_tuning.MOST_PLACES_WITHOUT_CAPTURE * _tuning.MOST_PIECE_BYTES)
        steps.payload_bytes = data + room
        self._outgoing.append([*layout.Outgoing(data, room, *readers), *span])
        return data

    def receive(self, span: layout.Span, opening: layout.Open, reader: int, readers: int) -> None:
        """This rank is that one of the message's readers. A reduction uses only `span.nbytes`."""
        self._incoming.append([*layout.Incoming(opening.peer, reader, readers), *span, *opening])

    def reduce(
        self, kernel: Address, own: layout.Span, own_source: int, target: Place, divisor: int
    ) -> None:
        """Fold the incoming messages, with `own` at that position among them, unless it is -1."""
        self._kernel, self._own_span, self._own_source = kernel, own, own_source
        self._target, self._divisor = target, divisor

    def begin(self) -> None:
        """It comes before the PUBLISH."""
        steps, messages = self._steps, len(self._outgoing) + len(self._incoming)
        head = layout.Pipeline(
            least_bytes=_tuning.PIPELINED_BYTES,
            least_piece_bytes=_tuning.LEAST_PIECE_BYTES,
            most_piece_bytes=_tuning.MOST_PIECE_BYTES,
            least_places=_tuning.LEAST_PLACES,
            cached_bytes=_tuning.STREAMING_BYTES,
            stores=steps.stores,
            keeps_inputs=self._keeps_inputs,
            progress=steps.arrays.buffer((messages + 1) * _PROGRESS_BYTES).offset,
            outgoing=self._constant([word for words in self._outgoing for word in words]),
            outgoing_count=len(self._outgoing),
            incoming=self._constant([word for words in self._incoming for word in words]),
            incoming_count=len(self._incoming),
            kernel=self._kernel,
            own_source=self._own_source,
            target=self._target.base,
            target_offset=self._target.offset,
            divisor=self._divisor,
        )
        self._place = steps.constant([*head, *self._own_span])
        steps.is_pipelined = True
        steps.keeps_inputs |= self._keeps_inputs
        steps.needs_thread |= self._keeps_inputs
        self._add_stage(layout.BEGIN)

    def capture(self, signature: int, peers: Sequence[int] | None) -> None:
        """It follows the PUBLISH. Given `peers`, it also receives once those have arrived."""
        awaited = [*layout.Await(signature, len(peers)), *peers] if peers else []
        self._add_stage(layout.CAPTURE, self._constant(awaited) if awaited else 0)

    def complete(self) -> None:
        """It follows the AWAIT."""
        self._add_stage(layout.COMPLETE)

    def _add_stage(self, stage: int, peers: int = 0) -> None:
        fields = layout.PipelineStage(stage, self._place.offset, peers)
        self._steps.run("pipelining.advance", *fields)

    def _constant(self, words: Sequence[int]) -> int:
        return self._steps.constant(words).offset
