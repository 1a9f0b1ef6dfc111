"""The direct and moved routes, on which a CUDA-aware MPI gets device buffers."""

from __future__ import annotations

from typing import Any

from mpicoll._config import Config
from mpicoll._engine import background
from mpicoll._engine.channel import Channel
from mpicoll._engine.plan import Plan
from mpicoll._model import arithmetic
from mpicoll._model.pattern import Movement, Pattern, Reduction, Spread, c_strides
from mpicoll._native.layout import FIRST_ARRAY
from mpicoll._transports import mpi_lowering, mpi_ops
from mpicoll._transports.mpi_calls import MpiCalls, Span
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps
from mpicoll.cuda import _device, _kernels
from mpicoll.cuda._device import Buffers, DeviceArray
from mpicoll.cuda._launching import launcher
from mpicoll.cuda._packing import Fills, Layout, keep_own_message, part_of, places, without_own
from mpicoll.cuda._schedule import DeviceSchedule


class _OnDeviceBuffers(DeviceSchedule):
    """What is sent and received are flat device arrays."""

    def __init__(self, device: Any, channel: Channel, pattern: Pattern) -> None:
        super().__init__(device)
        # Any MPI call may advance our requests, and Open MPI then crashes in a thread that has no
        # CUDA context (its issue 627).
        background.stop()
        self._fills, self._channel, self._steps = (
            Fills(pattern, device),
            channel,
            Steps(pattern, [c_strides(x.shape, x.dtype.itemsize) for x in pattern.inputs]),
        )
        self._calls = MpiCalls(
            self._steps, channel.comm, Place(FIRST_ARRAY), Place(FIRST_ARRAY + 1)
        )

    def sealed(self, config: Config, transport: str) -> DeviceSchedule:
        mpi_lowering.AtOnce(self._steps, self._channel, transport).after()
        self._steps.test()
        self._plan = Plan(self._channel, self._steps, config, transport).seal()
        return self

    def _for_steps(self, captured: DeviceArray) -> Buffers:
        return (_device.mpi_buffer(captured),)


class DeviceMovement(_OnDeviceBuffers):
    def __init__(self, device: Any, channel: Channel, pattern: Movement, direct: bool) -> None:
        super().__init__(device, channel, pattern)
        self._pattern, rank = pattern, pattern.rank
        dtype = pattern.outputs[0].dtype
        # A multicast works in place: this rank's message lies among those that it receives.
        sends = {} if pattern.is_multicast else without_own(pattern.sends, rank)
        receives = pattern.receives if pattern.is_multicast else without_own(pattern.receives, rank)
        self._sends = Layout(sends, dtype)
        self._receives = Layout(dict(sorted(receives.items())), dtype)
        in_output = mpi_lowering.spans_within(dict(sorted(receives.items())), pattern.outputs)
        self._needs_finish = in_output is None
        into = self._into = self._receives.spans if in_output is None else in_output

        if direct:
            mpi_lowering.post_movement(self._calls, pattern.flow, self._sends.spans, into)
        elif pattern.is_multicast:
            out = {peer: into[rank] for peer in pattern.sends if peer != rank}
            others = {peer: span for peer, span in into.items() if peer != rank}
            self._calls.point_to_point(out, others)
        else:
            self._calls.point_to_point(self._sends.spans, into)

    def _capture(self, inputs: Buffers, outputs: Buffers) -> tuple[DeviceArray, DeviceArray]:
        pattern = self._pattern
        self._fills.apply(outputs)
        receive = self._receives.empty() if self._needs_finish else outputs[0].ravel()
        if not pattern.is_multicast:
            keep_own_message(pattern, inputs, outputs)
            return self._sends.pack(inputs), receive
        if pattern.rank in self._into:
            own = part_of(receive, self._into[pattern.rank])
            for box, place in places(pattern.sends[pattern.rank], own):
                _device.copy(place, _device.window(inputs[box.array], box))
        return receive, receive

    def _finish(self, receive: DeviceArray, outputs: Buffers) -> None:
        self._receives.unpack(receive, outputs)


class _DeviceReduction(_OnDeviceBuffers):
    """It receives rows of this rank's part, which a kernel folds into the outputs."""

    def __init__(self, device: Any, channel: Channel, pattern: Reduction, rows: int) -> None:
        super().__init__(device, channel, pattern)
        self._pattern, self._rows = pattern, rows
        self._parts = Layout(dict(enumerate(pattern.parts)), pattern.inputs[0].dtype)
        self._boxes = pattern.parts[pattern.own_part]
        self._row_items = sum(box.size for box in self._boxes)
        self._wire = self._wire_dtype()
        self._fold = launcher(_kernels.fold(pattern.op, self._wire, pattern.dtype), device.id)

    def _wire_dtype(self) -> Any:
        return self._parts.dtype

    def _new_rows(self) -> DeviceArray:
        return _device.empty((self._rows * self._row_items,), self._wire)

    def _finish(self, receive: DeviceArray, outputs: Buffers) -> None:
        if not self._pattern.source_count:  # rank 0 of an exclusive scan has its fill
            return
        stride, start = self._fold.items_in(self._row_items * self._wire.itemsize), 0
        for output, box in zip(outputs, self._boxes, strict=False):  # `reduce` may have no box
            self._fold((output, receive[start:]), stride, self._rows, self._pattern.divisor)
            start += box.size


class DirectReduction(_DeviceReduction):
    """MPI reduces. The fold of its one row divides, rounds, and makes the ranks' NaNs equal."""

    def __init__(self, device: Any, channel: Channel, pattern: Reduction) -> None:
        super().__init__(device, channel, pattern, rows=1)
        given = self._parts.dtype
        self._widen = launcher(_kernels.widen(given), device.id) if given != self._wire else None
        op, datatype = mpi_ops.op_and_datatype(arithmetic.simplify(pattern.op, self._wire))
        spans = list(Layout(self._parts.messages, self._wire).spans.values())
        self._calls.reduce(pattern.spread, op, datatype, spans)

    def _wire_dtype(self) -> Any:
        return arithmetic.accumulation_dtype(self._pattern.dtype)

    def _capture(self, inputs: Buffers, outputs: Buffers) -> tuple[DeviceArray, DeviceArray]:
        self._fills.apply(outputs)
        send = packed = self._parts.pack(inputs)
        if self._widen:
            send = _device.empty(packed.shape, self._wire)
            self._widen((send, packed), 0, 1, 1)
        return send, self._new_rows()


class MovedReduction(_DeviceReduction):
    """Row r comes from rank r. All ranks fold the rows in that order, and so get equal bits."""

    def __init__(self, device: Any, channel: Channel, pattern: Reduction) -> None:
        super().__init__(device, channel, pattern, rows=pattern.source_count)
        rank, spans = pattern.rank, self._parts.spans
        self._own_part = spans[pattern.own_part]
        row_bytes = self._own_part.nbytes
        rows = {source: Span(source * row_bytes, row_bytes) for source in range(self._rows)}
        self._own_row = rows.get(rank)  # an exclusive scan has none
        if pattern.spread is not Spread.SCATTER:
            first = 0 if pattern.spread is Spread.ALL else rank + 1
            spans = dict.fromkeys(range(first, pattern.size), spans[0])
        out, into = (
            {peer: span for peer, span in side.items() if peer != rank and span.nbytes}
            for side in (spans, rows)
        )
        self._calls.point_to_point(out, into)

    def _capture(self, inputs: Buffers, outputs: Buffers) -> tuple[DeviceArray, DeviceArray]:
        self._fills.apply(outputs)
        send, receive = self._parts.pack(inputs), self._new_rows()
        if self._own_row is not None:
            _device.copy(part_of(receive, self._own_row), part_of(send, self._own_part))
        return send, receive


def schedule_for(device: Any, channel: Channel, pattern: Pattern, route: str) -> _OnDeviceBuffers:
    if isinstance(pattern, Movement):
        return DeviceMovement(device, channel, pattern, route == "direct")
    assert isinstance(pattern, Reduction)
    return (DirectReduction if route == "direct" else MovedReduction)(device, channel, pattern)
