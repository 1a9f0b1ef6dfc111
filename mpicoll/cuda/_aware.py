"""The direct and moved routes, on which a CUDA-aware MPI gets device buffers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from mpicoll._config import Config
from mpicoll._engine.channel import Channel
from mpicoll._engine.operation import Operation
from mpicoll._engine.plan import Plan
from mpicoll._model import arithmetic
from mpicoll._model.pattern import Box, Messages, Movement, Reduction, Spec, Spread, c_strides
from mpicoll._native.layout import FIRST_ARRAY, RECEIVE, SEND
from mpicoll._transports import checks, mpi_lowering, mpi_ops
from mpicoll._transports.mpi_calls import MpiCalls, Span
from mpicoll._transports.placement import Grid, Place
from mpicoll._transports.steps import Steps
from mpicoll.cuda import _kernels
from mpicoll.cuda._device import Address, address_for_mpi
from mpicoll.cuda._packing import (
    ALIGNMENT,
    among_peers,
    filling,
    packed,
    packing,
    reserve_spans,
    unpacking,
    without_own,
)
from mpicoll.cuda._schedule import Schedule, Workspace
from mpicoll.cuda._work import Task, copies, folds


class OnDeviceBuffers(Schedule):
    is_staged = False

    def lower(self, channel: Channel, config: Config, route: str) -> Schedule:
        pattern, transport = self.pattern, f"cuda-{route}"
        #: The bases from which MPI counts the spans that it sends, and those that it receives.
        self._send, self._receive = SEND, RECEIVE
        steps = Steps(pattern, [c_strides(x.shape, x.dtype.itemsize) for x in pattern.inputs])
        calls = MpiCalls(steps, channel.comm, Place(FIRST_ARRAY), Place(FIRST_ARRAY + 1))
        gate = checks.gate_for(steps, channel, transport)
        gate.before()
        first = steps.requests
        if isinstance(pattern, Reduction):
            (self._reduce if route == "direct" else self._move_and_fold)(calls, pattern)
        elif cast(Movement, pattern).is_multicast:
            self._multicast(calls, cast(Movement, pattern), route)
        else:
            self._move(calls, cast(Movement, pattern), route, config.copy_input)
        if pattern.is_among_neighbours and self._receive == RECEIVE:
            steps.nbytes = max(self.sizes[SEND], self.sizes[RECEIVE])
        gate.after()
        steps.test(first)
        self.plan = Plan(channel, steps, config, transport).seal()
        return self.seal()

    def bind(self, workspace: Workspace, bases: list[int], arrays: Any, tag: str) -> Operation:
        receive = address_for_mpi(bases[self._receive], Address)
        receive.owner = workspace, arrays
        return self.plan.bind((address_for_mpi(bases[self._send]),), (receive,), tag)

    def _lying_in(self, messages: Messages, specs: Sequence[Spec], grid: Grid) -> Any:
        """The messages' spans within the caller's array, if MPI can use that as it is."""
        if self.arrays.overlapping or not specs[0].nbytes:
            return None
        return mpi_lowering.spans_within(messages, specs, grid)

    def _move(self, calls: MpiCalls, pattern: Movement, route: str, copy_input: bool) -> None:
        given, result = self.arrays.inputs[0], self.arrays.results[0]
        sent = received = None
        if not (copy_input or self.arrays.has_overlap):
            sent = self._lying_in(without_own(pattern.sends, pattern.rank), pattern.inputs, given)
        if not pattern.op:
            receives = without_own(pattern.receives, pattern.rank)
            received = self._lying_in(receives, pattern.outputs, result)
        self._send = SEND if sent is None else given.base
        self._receive = RECEIVE if received is None else result.base
        sent, received = among_peers(self, sent, received)
        if route == "direct":
            mpi_lowering.post_movement(calls, pattern.flow, sent, received)
        else:
            calls.point_to_point(sent, received)

    def _multicast(self, calls: MpiCalls, pattern: Movement, route: str) -> None:
        """It works in place: this rank's message lies among those that it receives."""
        rank, receives = pattern.rank, dict(sorted(pattern.receives.items()))
        spans = self._lying_in(receives, pattern.outputs, self.arrays.results[0])
        if spans is None:
            spans = reserve_spans(self, RECEIVE, receives, pattern.outputs)
            self.finish = copies(self.gpu, unpacking(self, receives, spans))
        else:
            self._receive = self.arrays.results[0].base
        self._send = self._receive
        if rank in spans and (self._receive == RECEIVE or not self.arrays.in_place):
            own = packing(self, {rank: pattern.sends[rank]}, spans, self._receive)
            self.capture = copies(self.gpu, own)
        if route == "direct":
            mpi_lowering.post_movement(calls, pattern.flow, {}, spans)
        else:
            sent = {peer: spans[rank] for peer in pattern.sends if peer != rank}
            calls.point_to_point(sent, {peer: x for peer, x in spans.items() if peer != rank})

    def _reduce(self, calls: MpiCalls, pattern: Reduction) -> None:
        """MPI reduces. The fold of its one row divides, rounds, and makes the ranks' NaNs equal."""
        given, wire = pattern.inputs[0].dtype, arithmetic.accumulation_dtype(pattern.dtype)
        parts, specs = dict(enumerate(pattern.parts)), [Spec((), wire)] * len(pattern.inputs)
        spans = reserve_spans(self, SEND, parts, specs)
        tasks = [
            Task(box.shape, size, (grid, self.in_input(box)))
            for box, size, grid in packed(parts, spans, SEND, specs)
        ]
        if given == wire:
            self.capture = copies(self.gpu, tasks)
        else:
            self.capture = folds(self.gpu, _kernels.fold("sum", wire, given, given), tasks)
        self.reserve(RECEIVE, spans[pattern.own_part].nbytes)
        op, datatype = mpi_ops.op_and_datatype(arithmetic.simplify(pattern.op, wire))
        calls.reduce(pattern.spread, op, datatype, list(spans.values()))
        self._fold_rows(pattern, wire, 1, 0)

    def _move_and_fold(self, calls: MpiCalls, pattern: Reduction) -> None:
        """Row r comes from rank r. All ranks fold the rows in that order, and so get equal bits."""
        rank, wire, own = pattern.rank, pattern.inputs[0].dtype, pattern.parts[pattern.own_part]
        rows: Messages = dict.fromkeys(range(pattern.source_count), own)
        into = reserve_spans(self, RECEIVE, rows, pattern.inputs, ALIGNMENT)
        parts: dict[int, list[Box]] = {rank: own}
        if pattern.spread is Spread.SCATTER:
            parts = dict(enumerate(pattern.parts))
        # The others lie behind the rows. So does the only part of an exclusive scan.
        apart = {peer: boxes for peer, boxes in parts.items() if peer != rank or rank not in rows}
        spans = into | reserve_spans(self, RECEIVE, apart, pattern.inputs, ALIGNMENT)
        self._send, self.capture = RECEIVE, copies(self.gpu, packing(self, parts, spans, RECEIVE))
        if pattern.spread is not Spread.SCATTER:
            first = 0 if pattern.spread is Spread.ALL else rank + 1
            spans = dict.fromkeys(range(first, pattern.size), spans[rank])
        calls.point_to_point(*(_to_peers(side, rank) for side in (spans, into)))
        self._fold_rows(pattern, wire, len(rows), into[1].offset if len(rows) > 1 else 0)

    def _fold_rows(self, pattern: Reduction, wire: np.dtype[Any], count: int, stride: int) -> None:
        self.settle = copies(self.gpu, filling(self))
        tasks, place = [], Place(RECEIVE)
        # Rank 0 of an exclusive scan has only its fill, and `reduce` may have no box.
        for _, target in pattern.own_copies if pattern.source_count else ():
            shape = pattern.outputs[target.array].shape
            sources = (Grid.packed(at, shape, wire.itemsize) for at in (place, place.plus(stride)))
            tasks.append(Task(shape, 0, (self.arrays.results[target.array], *sources)))
            place = place.plus(target.size * wire.itemsize)
        kernel = _kernels.fold(pattern.op, pattern.dtype, wire, wire)
        self.finish = folds(self.gpu, kernel, tasks, count - 1, stride, pattern.divisor)


def _to_peers(spans: dict[int, Span], rank: int) -> dict[int, Span]:
    return {peer: span for peer, span in spans.items() if peer != rank and span.nbytes}
