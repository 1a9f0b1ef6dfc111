"""Lowering a pattern to MPI calls, with the copies before and after them."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable
from typing import NamedTuple

from mpicoll import _tuning
from mpicoll._model import arithmetic
from mpicoll._model.pattern import Flow, Messages, Movement, Reduction, Spec, Spread, whole
from mpicoll._mpi import MPI
from mpicoll._native.layout import CACHED, Folding, Words
from mpicoll._native.loader import load
from mpicoll._transports import mpi_calls, mpi_ops
from mpicoll._transports.copies import (
    CopyTable,
    Strides,
    c_strides,
    contiguous_offset,
    message_bytes,
)
from mpicoll._transports.folds import folding_table, own_folds
from mpicoll._transports.mpi_calls import Binder, Span


class Lowered(NamedTuple):
    bind: Binder
    capture: CopyTable  # its BUFFER is the send buffer, or the receive buffer if there is none
    send_bytes: int | None  # None: MPI reads the input itself, or works in place
    receive_bytes: int | None  # None: MPI writes the output itself
    reads_input: bool = False
    unpack: Words | None = None
    folding: Words | None = None

    @property
    def is_recyclable(self) -> bool:
        """Whether MPI touches only small buffers of ours, which can serve call after call."""
        if self.reads_input or self.receive_bytes is None:
            return False
        return _is_small(self.send_bytes or 0) and _is_small(self.receive_bytes)


def _is_small(nbytes: int) -> bool:
    return nbytes <= _tuning.RECYCLED_BYTES


def _consecutive(sizes: Iterable[int]) -> list[Span]:
    ends = list(itertools.accumulate(sizes, initial=0))
    return [Span(start, end - start) for start, end in itertools.pairwise(ends)]


def _packed(messages: Messages, arrays: tuple[Spec, ...]) -> tuple[dict[int, Span], int]:
    spans = _consecutive(message_bytes(boxes, arrays) for boxes in messages.values())
    return dict(zip(messages, spans, strict=True)), spans[-1].end if spans else 0


def _in_place(
    messages: Messages, arrays: tuple[Spec, ...], strides: Strides
) -> dict[int, Span] | None:
    """The messages' spans within a lone C-ordered array, if each is contiguous there."""
    if len(arrays) != 1 or contiguous_offset([whole(arrays[0].shape)], arrays, strides) is None:
        return None
    spans = {}
    for peer, boxes in messages.items():
        if (offset := contiguous_offset(boxes, arrays, strides)) is None:
            return None
        spans[peer] = Span(offset, message_bytes(boxes, arrays))
    return spans


def _landing(
    pattern: Movement, receives: Messages
) -> tuple[dict[int, Span], int | None, Words | None]:
    """Where messages arrive: the spans, the size of a buffer for them, and how to unpack it."""
    strides = [c_strides(shape, dtype.itemsize) for shape, dtype in pattern.outputs]
    spans, nbytes = _packed(receives, pattern.outputs)
    if not _is_small(nbytes) and (direct := _in_place(receives, pattern.outputs, strides)):
        return direct, None, None
    unpack = CopyTable(pattern)
    for peer, boxes in receives.items():
        unpack.unpack(boxes, spans[peer].offset)
    return spans, nbytes, unpack.build()


def lower_movement(
    comm: MPI.Intracomm, pattern: Movement, strides: Strides, copy_input: bool
) -> Lowered:
    rank, capture = pattern.rank, CopyTable(pattern, strides)
    capture.fill()
    if pattern.flow is Flow.BARRIER:
        return Lowered(mpi_calls.barrier(comm), capture, 0, 0)
    if pattern.is_multicast:
        spans, receive_bytes, unpack = _landing(pattern, dict(sorted(pattern.receives.items())))
        if rank in spans:
            capture.pack(pattern.sends[rank], spans[rank].offset)
        if pattern.flow is Flow.BROADCAST:
            bind = mpi_calls.broadcast(comm, *spans.popitem())
        else:
            bind = mpi_calls.all_gather(comm, list(spans.values()))
        return Lowered(bind, capture, None, receive_bytes, unpack=unpack)

    capture.keep(pattern.sends.get(rank, ()), pattern.receives.get(rank, ()))
    sends, receives = (
        {peer: boxes for peer, boxes in messages.items() if peer != rank}
        for messages in (pattern.sends, pattern.receives)
    )
    into, receive_bytes, unpack = _landing(pattern, receives)
    out, send_bytes = _packed(sends, pattern.inputs)
    binder = mpi_calls.all_to_all if pattern.flow is Flow.ALL_TO_ALL else mpi_calls.point_to_point
    may_read_input = not copy_input and not _is_small(send_bytes)
    if may_read_input and (direct := _in_place(sends, pattern.inputs, strides)):
        return Lowered(binder(comm, direct, into), capture, None, receive_bytes, True, unpack)
    for peer, boxes in sends.items():
        capture.pack(boxes, out[peer].offset)
    return Lowered(binder(comm, out, into), capture, send_bytes, receive_bytes, unpack=unpack)


def lower_reduction(
    comm: MPI.Intracomm, pattern: Reduction, strides: Strides, copy_input: bool, on_one_node: bool
) -> Lowered:
    wire = arithmetic.accumulation_dtype(pattern.dtype)
    plain = arithmetic.simplify(pattern.op, wire)
    op, datatype = mpi_ops.op_and_datatype(plain)
    spans = _consecutive(sum(box.size for box in part) * wire.itemsize for part in pattern.parts)
    is_small = _is_small(spans[-1].end)
    copy_input = copy_input or is_small
    reads_input = not copy_input and _is_sent_as_is(pattern, strides)
    # MPICH would begin by copying the send buffer. Open MPI takes three times as long in place.
    in_place = pattern.spread is Spread.ALL and copy_input and MPI.get_vendor()[0] == "MPICH"
    capture = CopyTable(pattern, strides)
    if not reads_input:
        for part, span in zip(pattern.parts, spans, strict=True):
            capture.pack(part, span.offset, wire)
    capture.fill()

    if pattern.spread is Spread.SCATTER:
        bind = mpi_calls.reduce_scatter(comm, op, datatype, spans)
    else:
        call = {Spread.ALL: comm.Iallreduce, Spread.SCAN: comm.Iscan}.get(
            pattern.spread, comm.Iexscan
        )
        piece = _piece_bytes(pattern, spans[0].nbytes) if on_one_node else sys.maxsize
        bind = mpi_calls.elementwise(
            call, op, datatype, spans[0], in_place=in_place, piece_bytes=piece
        )

    # MPI may scribble on the buffer of an exclusive scan's rank 0, whose output is filled already.
    direct = len(pattern.outputs) == 1 and wire == pattern.dtype and pattern.source_count > 0
    direct = direct and not is_small
    kernel = unify = 0
    if mpi_ops.leaves_nans_unequal(plain) and pattern.spread is Spread.ALL:
        unify = load("reduce.unify_nans", plain.element).address
    if not direct or pattern.divisor > 1 or wire.kind == "b":  # a lone bool is still made 0 or 1
        # With a single source the op is never applied, so all ops share the kernel of one.
        any_op = "min" if wire == arithmetic.LOCATED else "sum"
        kernel = arithmetic.fold_kernel(any_op, wire, pattern.dtype)
    folding = None
    if kernel or unify:
        how = Folding(kernel, pattern.divisor, stores=CACHED, in_place=-1, prepare=unify)
        folding = folding_table(how, own_folds(pattern, wire, 0))
    send_bytes = None if reads_input or in_place else spans[-1].end
    receive_bytes = None if direct else spans[pattern.own_part].nbytes
    return Lowered(bind, capture, send_bytes, receive_bytes, reads_input, folding=folding)


def _piece_bytes(pattern: Reduction, nbytes: int) -> int:
    return max(pattern.size * _tuning.PIECE_BYTES_PER_RANK, nbytes // _tuning.MAX_PIECES)


def _is_sent_as_is(pattern: Reduction, strides: Strides) -> bool:
    if pattern.inputs[0].dtype != arithmetic.accumulation_dtype(pattern.dtype):
        return False
    parts = {index: part for index, part in enumerate(pattern.parts) if part}
    return _in_place(parts, pattern.inputs, strides) is not None
