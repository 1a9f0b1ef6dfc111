"""Steps that make MPI's non-blocking calls, on flat byte buffers of any length.

Libraries without large counts take C ints. Data movement describes a long range with a derived
datatype, which each rank may decide alone. Reductions are split, at places that all ranks know.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpicoll import _mpi, _tuning
from mpicoll._model.lengths import Length, all_equal, any_of, is_always, wrapped
from mpicoll._model.pattern import Spread
from mpicoll._mpi import MPI
from mpicoll._native import capi, layout
from mpicoll._native.loader import load
from mpicoll._native.records import runtime
from mpicoll._native.word_types import Address
from mpicoll._transports import mpi_ops, overruns
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps

_ELEMENTWISE = {Spread.ALL: "Iallreduce", Spread.SCAN: "Iscan", Spread.EXCLUSIVE_SCAN: "Iexscan"}

#: A Place stands for a tag that depends on the call's sequence number.
Tag = int | Place | None


class Span(NamedTuple):
    offset: int = 0
    nbytes: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


def padded_send(steps: Steps, nbytes: int) -> MPI.Datatype | None:
    """The datatype of which one element sends so many bytes sooner, if there is one."""
    if not steps.pads_sends:
        return None
    if is_always(nbytes > _tuning.ENVELOPE_BYTES) and nbytes <= _tuning.MOST_PADDED_BYTES:
        return mpi_ops.padded_datatype(nbytes, owner=steps)
    return None


def isend_for(steps: Steps) -> Address:
    """MPI_Isend, or a kernel in its place that finds for each send what `padded_send` cannot."""
    return _padding_isend() if steps.pads_sends else Address(_mpi.function_address("MPI_Isend"))


@functools.cache
def _padding_isend() -> Address:
    names = "Isend", "Type_contiguous", "Type_create_resized", "Type_commit", "Type_free"
    functions = [_mpi.function_address(f"MPI_{name}") for name in names]
    padding = layout.Padding._make([*functions, wrapped(MPI.BYTE.handle), MPI.PROC_NULL])
    runtime.padding = capi.keep_forever(layout.Words(padding)).address
    return load("padding.isend").address


class MpiCalls:
    """Spans are counted from `send` and from `receive`."""

    def __init__(self, steps: Steps, comm: MPI.Intracomm, send: Place, receive: Place) -> None:
        self._steps, self._comm, self._send, self._receive = steps, comm, send, receive

    def barrier(self) -> None:
        self.call("Ibarrier")

    def broadcast(self, root: int, span: Span) -> None:
        """In place, in the receive buffer."""
        self.call("Ibcast", *self._message(self._receive, span), root)

    def all_gather(self, spans: Sequence[Span]) -> None:
        """In place, in the receive buffer, where the spans follow each other in rank order."""
        offsets, counts = zip(*spans, strict=True)
        in_place = int(MPI.IN_PLACE), 0, MPI.BYTE, self._receive
        if sum(counts) > _tuning.MAX_COUNT:
            rank = self._comm.rank
            others = {peer: span for peer, span in enumerate(spans) if peer != rank}
            within = MpiCalls(self._steps, self._comm, self._receive, self._receive)
            within.point_to_point(dict.fromkeys(others, spans[rank]), others)
        elif all_equal(counts):
            self.call("Iallgather", *in_place, counts[0], MPI.BYTE)
        else:
            self.call("Iallgatherv", *in_place, self._ints(counts), self._ints(offsets), MPI.BYTE)

    def all_to_all(self, sends: dict[int, Span], receives: dict[int, Span]) -> None:
        """No rank knows the others' sizes, so all need Ialltoallw, which takes any."""
        if overruns.are_possible():  # whose Ialltoallw posts just these messages
            return self.point_to_point(sends, receives, skips_empty=True)
        arguments: list[Place] = []
        for buffer, side in ((self._send, sends), (self._receive, receives)):
            spans = [side.get(peer, Span()) for peer in range(self._comm.size)]
            any_long = any_of(span.end > _tuning.MAX_COUNT for span in spans)
            entries = [
                (1, 0, self._covering(span))
                if any_long and span.end > _tuning.MAX_COUNT
                else (span.nbytes, span.offset, MPI.BYTE)
                for span in spans
            ]
            counts, offsets, datatypes = zip(*entries, strict=True)
            width = MPI._sizeof(MPI.Datatype)  # mpi4py extends the sign of a narrow handle
            handles = [wrapped(datatype.handle % 256**width) for datatype in datatypes]
            as_array = self._ints if width == 4 else self._steps.constant
            arguments += buffer, self._ints(counts), self._ints(offsets), as_array(handles)
        self.call("Ialltoallw", *arguments)

    def point_to_point(
        self, sends: dict[int, Span], receives: dict[int, Span], *, skips_empty: bool = False
    ) -> None:
        for name, buffer, spans in ("Irecv", self._receive, receives), ("Isend", self._send, sends):
            for peer, span in spans.items():
                is_skipped = skips_empty * (span.nbytes == 0)
                other = is_skipped * MPI.PROC_NULL + (1 - is_skipped) * peer
                self.post(name, buffer.plus(span.offset), span.nbytes, other)

    def post(self, name: str, place: Place, nbytes: int, peer: int, tag: Tag = None) -> None:
        """An Isend, Issend or Irecv. Without a `tag`, it takes that of the call's data."""
        own = Place(layout.CALL_NUMBER, overruns.first_data_tag(nbytes)) if tag is None else tag
        padded = padded_send(self._steps, nbytes) if name == "Isend" else None
        message = (place, 1, padded) if padded else self._message(place, Span(0, nbytes))
        if name == "Isend" and isinstance(nbytes, Length):
            self._call_at(isend_for(self._steps), *message, peer, own)
        else:
            self.call(name, *message, peer, own)

    def reduce(
        self,
        spread: Spread,
        op: MPI.Op,
        datatype: MPI.Datatype,
        spans: Sequence[Span],
        piece_bytes: int = sys.maxsize,
    ) -> None:
        """`spans` holds the parts in the send buffer. This rank's arrives at `receive`."""
        counts = [span.nbytes // datatype.size for span in spans]
        if spread is not Spread.SCATTER:
            self._elementwise(_ELEMENTWISE[spread], op, datatype, spans[0], piece_bytes)
        elif spans[-1].end > _tuning.MAX_COUNT or sum(count != 0 for count in counts) <= 1:
            for root, span in enumerate(spans):
                if span.nbytes:
                    self._elementwise("Ireduce", op, datatype, span, piece_bytes, root)
        elif all_equal(counts):
            self.call("Ireduce_scatter_block", self._send, self._receive, counts[0], datatype, op)
        else:
            lengths = self._ints(counts)
            self.call("Ireduce_scatter", self._send, self._receive, lengths, datatype, op)

    def _elementwise(
        self, name: str, op: MPI.Op, datatype: MPI.Datatype, span: Span, most: int, *root: int
    ) -> None:
        step = min(most, _tuning.MAX_COUNT) // datatype.size * datatype.size
        pieces = 1 if span.nbytes <= step else operator.index((span.nbytes + step - 1) // step)
        for piece in range(pieces):
            at = piece * step
            count = (step if piece < pieces - 1 else span.nbytes - at) // datatype.size
            in_place = self._send is self._receive
            send = int(MPI.IN_PLACE) if in_place else self._send.plus(span.offset + at)
            self.call(name, send, self._receive.plus(at), count, datatype, op, *root)

    def _message(self, buffer: Place, span: Span) -> tuple[Place, int, MPI.Datatype]:
        if span.nbytes <= _tuning.MAX_COUNT:
            return buffer.plus(span.offset), span.nbytes, MPI.BYTE
        return buffer, 1, self._covering(span)

    def _covering(self, span: Span) -> MPI.Datatype:
        return mpi_ops.long_datatype(int(span.offset), int(span.nbytes), owner=self._steps)

    def _ints(self, numbers: Sequence[int]) -> Place:
        """An array of C ints, each given as its unsigned value."""
        pairs = zip(numbers[::2], [*numbers[1::2], 0], strict=False)
        first, second = (1, 2**32) if sys.byteorder == "little" else (2**32, 1)
        return self._steps.constant(wrapped(a * first + b * second) for a, b in pairs)

    def call(self, name: str, *arguments: Any) -> None:
        """The communicator and the request are added."""
        self._call_at(_mpi.function_address(f"MPI_{name}"), *arguments)

    def _call_at(self, function: int, *arguments: Any) -> None:
        values: Any = [getattr(value, "handle", value) for value in (*arguments, self._comm)]
        request = Place(layout.REQUESTS, self._steps.new_requests(1) * layout.WORD)
        self._steps.call(function, *values, request)
