"""The non-blocking MPI calls, on flat byte buffers of any length.

Libraries without large counts take C ints. Data movement describes a long range with a derived
datatype, which each rank may decide alone. Reductions are split, at places that all ranks know.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from mpicoll import _tuning
from mpicoll._mpi import MPI

#: Point-to-point messages of a group share a tag: MPI keeps them in the order of the calls.
DATA_TAG = 0

#: An MPI call with all its arguments. It may be made again once its request has completed.
Call = Callable[[], "MPI.Request"]
#: Gives the calls of an operation, for a send and a receive buffer.
Binder = Callable[[Any, Any], list[Call]]


class Span(NamedTuple):
    offset: int = 0
    nbytes: int = 0

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


@contextlib.contextmanager
def _long_datatypes() -> Iterator[Callable[[Span], MPI.Datatype]]:
    """A maker of datatypes that each cover a span. MPI keeps them alive while they are in use."""
    made: list[MPI.Datatype] = []

    def make(span: Span) -> MPI.Datatype:
        piece_bytes = _tuning.MAX_COUNT // 2
        pieces, rest = divmod(span.nbytes, piece_bytes)
        made.append(MPI.BYTE.Create_contiguous(piece_bytes))
        places = [span.offset, span.end - rest]
        made.append(MPI.Datatype.Create_struct([pieces, rest], places, [made[-1], MPI.BYTE]))
        return made[-1].Commit()

    try:
        yield make
    finally:
        for datatype in made:
            datatype.Free()


def _on_span(call: Callable[..., MPI.Request], buffer: Any, span: Span, *rest: int) -> Call:
    if span.nbytes <= _tuning.MAX_COUNT:
        return partial(call, [buffer[span.offset : span.end], MPI.BYTE], *rest)

    def long_call() -> MPI.Request:
        with _long_datatypes() as covering:
            return call([buffer, 1, covering(span)], *rest)

    return long_call


def barrier(comm: MPI.Intracomm) -> Binder:
    return lambda send, receive: [comm.Ibarrier]


def broadcast(comm: MPI.Intracomm, root: int, span: Span) -> Binder:
    """In place, in the receive buffer."""
    return lambda send, receive: [_on_span(comm.Ibcast, receive, span, root)]


def all_gather(comm: MPI.Intracomm, spans: Sequence[Span]) -> Binder:
    """In place, in the receive buffer, where the spans follow each other in rank order."""
    offsets, counts = zip(*spans, strict=True)
    if sum(counts) > _tuning.MAX_COUNT:
        rank = comm.Get_rank()
        others = {peer: span for peer, span in enumerate(spans) if peer != rank}
        bind = point_to_point(comm, dict.fromkeys(others, spans[rank]), others)
        return lambda send, receive: bind(receive, receive)
    is_even = len(set(counts)) == 1
    call: Callable[..., MPI.Request] = comm.Iallgather if is_even else comm.Iallgatherv
    layout = counts[0] if is_even else (counts, offsets)
    return lambda send, receive: [partial(call, MPI.IN_PLACE, [receive, layout, MPI.BYTE])]


def all_to_all(comm: MPI.Intracomm, sends: dict[int, Span], receives: dict[int, Span]) -> Binder:
    """Always Ialltoallw: no rank knows the others' sizes, so all need a call that takes any."""
    sides = [[side.get(peer, Span()) for peer in range(comm.size)] for side in (sends, receives)]

    def describe(spans: list[Span], covering: Any) -> tuple[Any, ...]:
        entries = [
            (span.nbytes, span.offset, MPI.BYTE)
            if span.end <= _tuning.MAX_COUNT
            else (1, 0, covering(span))
            for span in spans
        ]
        return tuple(zip(*entries, strict=True))

    if all(span.end <= _tuning.MAX_COUNT for spans in sides for span in spans):
        out, into = (describe(spans, None) for spans in sides)
        return lambda send, receive: [partial(comm.Ialltoallw, [send, *out], [receive, *into])]

    def long_call(send: Any, receive: Any) -> MPI.Request:
        with _long_datatypes() as covering:
            out, into = (describe(spans, covering) for spans in sides)
            return comm.Ialltoallw([send, *out], [receive, *into])

    return lambda send, receive: [partial(long_call, send, receive)]


def point_to_point(
    comm: MPI.Intracomm, sends: dict[int, Span], receives: dict[int, Span]
) -> Binder:
    def bind(send: Any, receive: Any) -> list[Call]:
        return [
            _on_span(call, buffer, span, peer, DATA_TAG)
            for call, buffer, spans in ((comm.Irecv, receive, receives), (comm.Isend, send, sends))
            for peer, span in spans.items()
        ]

    return bind


def elementwise(
    call: Callable[..., MPI.Request],
    op: MPI.Op,
    datatype: MPI.Datatype,
    span: Span,
    *,
    root: tuple[int] | tuple[()] = (),
    receives: bool = True,
    in_place: bool = False,
    piece_bytes: int = sys.maxsize,
) -> Binder:
    """Iallreduce, Ireduce, Iscan or Iexscan of a span, into the start of the receive buffer."""
    step = min(piece_bytes, _tuning.MAX_COUNT) // datatype.size * datatype.size
    pieces = [(at, min(at + step, span.nbytes)) for at in range(0, max(span.nbytes, 1), step)]

    def bind(send: Any, receive: Any) -> list[Call]:
        return [
            partial(
                call,
                MPI.IN_PLACE if in_place else [send[span.offset + at : span.offset + to], datatype],
                [receive[at:to], datatype] if receives else None,
                op,
                *root,
            )
            for at, to in pieces
        ]

    return bind


def reduce_scatter(
    comm: MPI.Intracomm, op: MPI.Op, datatype: MPI.Datatype, spans: Sequence[Span]
) -> Binder:
    """Span r of the send buffer is reduced into rank r's receive buffer."""
    counts = [span.nbytes // datatype.size for span in spans]
    if spans[-1].end > _tuning.MAX_COUNT or sum(map(bool, counts)) <= 1:
        binders = [
            elementwise(comm.Ireduce, op, datatype, span, root=(root,), receives=root == comm.rank)
            for root, span in enumerate(spans)
            if span.nbytes
        ]
        return lambda send, receive: [call for bind in binders for call in bind(send, receive)]
    total, own = sum(counts), counts[comm.rank]
    if len(set(counts)) == 1:
        return lambda send, receive: [
            partial(comm.Ireduce_scatter_block, [send, own, datatype], [receive, own, datatype], op)
        ]
    return lambda send, receive: [
        partial(comm.Ireduce_scatter, [send, total, datatype], [receive, own, datatype], counts, op)
    ]
