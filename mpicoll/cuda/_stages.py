"""What a call does on its GPU before and after it communicates, and the plan that holds it all.

The steps of every route come in this order:

1. The **capture** reads the inputs, on the caller's stream. The call takes these steps before its
   operation starts, and blocks until that stream has done them. A pool hands out blocks on which
   the stream may still have work, so only from then on may MPI or another stream touch them.
2. The communication, which may have rounds with device work between them.
3. The **finish** writes the outputs, on a stream of ours. The last step awaits its event.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mpicoll._config import Config
from mpicoll._engine.channel import Channel
from mpicoll._engine.plan import Plan
from mpicoll._model.lengths import Formulas, round_up
from mpicoll._model.pattern import Box, Pattern, Shape
from mpicoll._native import layout
from mpicoll._native.device_layout import Event
from mpicoll._native.layout import DEVICE, PINNED
from mpicoll._native.memory.free_list import size_class
from mpicoll._transports.placement import Grid, Out, Place, Placement, Strides, is_packed
from mpicoll._transports.steps import Steps
from mpicoll.cuda._device import Gpu, cupy, uploaded
from mpicoll.cuda._work import Work

_BUFFER_ALIGNMENT = 256  # at which a GPU's copies are fastest

#: The shape, dtype and offset of an array in pinned memory.
Pinned = tuple[Shape, np.dtype[Any], int]


class Stages:
    def __init__(self, gpu: Gpu, pattern: Pattern, strides: Strides, outs: Sequence[Out]) -> None:
        self.gpu, self.pattern, self.arrays = gpu, pattern, Placement(pattern, strides, outs)
        self.sizes = {DEVICE: 0, PINNED: 0}
        self.capture: list[Work] = []
        self.finish: list[Work] = []
        self.constants: list[Any] = []

    def reserve(self, nbytes: int, base: int = DEVICE) -> Place:
        """Even empty buffers stay apart, since MPI takes two equal ones for MPI_IN_PLACE."""
        start = round_up(self.sizes[base], _BUFFER_ALIGNMENT)
        self.sizes[base] = start + max(nbytes, 1)
        return Place(base, start)

    def constant(self, values: np.ndarray) -> int:
        """Its address on the device."""
        self.constants.append(uploaded(values, cupy.cuda.get_current_stream().ptr))
        return int(self.constants[-1].data.ptr)

    def within(self, grid: Grid, box: Box) -> Grid:
        own = grid.of(box)
        return own if box.rows is None else own._replace(rows=self.constant(box.rows))

    def in_input(self, box: Box) -> Grid:
        return self.within(self.arrays.inputs[box.array], box)

    def in_output(self, box: Box) -> Grid:
        return self.within(self.arrays.results[box.array], box)

    def is_packed_output(self, index: int) -> bool:
        shape, dtype = self.pattern.outputs[index]
        return is_packed(shape, self.arrays.results[index].strides, dtype.itemsize)

    def record(self, event: int = 0) -> Work:
        return Work("device.record", Event(self.gpu.driver, event, False))

    def await_event(self, event: int = 0, is_last: bool = False) -> Work:
        return Work("device.await_event", Event(self.gpu.driver, event, is_last))

    def begin(self, steps: Steps) -> Steps:
        """Add the capture, which must be complete."""
        add(steps, self.capture)
        steps.add(layout.PAUSE)
        return steps

    def end(self, steps: Steps) -> None:
        if self.finish:
            add(steps, [*self.finish, self.record(), self.await_event(is_last=True)])


def add(steps: Steps, works: Iterable[Work]) -> None:
    for kernel, fields in works:
        steps.run(kernel, *fields)


class DevicePlan(Plan):
    """`_calls` gives each of its operations the outputs, a pinned block and device scratch."""

    #: If its calls join the buckets of a batch: what the bucket reads and writes in their place.
    pinned_inputs: Sequence[Pinned] = ()
    pinned_outputs: Sequence[Pinned] = ()

    def __init__(
        self, channel: Channel, stages: Stages, steps: Steps, config: Config, transport: str
    ) -> None:
        super().__init__(channel, steps, config, transport)
        pattern, self._constants = stages.pattern, stages.constants
        self.results = [pattern.outputs[index] for index in pattern.results]
        self.device_bytes, self.batch_bytes = stages.sizes[DEVICE], pattern.batch_bytes
        self.pinned_bytes = size_class(stages.sizes[PINNED])
        self.has_outs = stages.arrays.has_outs
        self.device_outputs = 0 if self.has_outs else len(self.results)
        # The driver may wait for a lock that another thread holds while it wants the GIL.
        self.is_lengthy = self.keeps_inputs = True

    def pinned_arrays(self, pinned: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Its `pinned_inputs` and `pinned_outputs` within an operation's block."""
        inputs, outputs = self.pinned_inputs, self.pinned_outputs
        if len(inputs) == len(outputs) == 1:  # the lists would add a tenth to such a call
            (shape, dtype, at), (out_shape, out_dtype, out_at) = inputs[0], outputs[0]
            given = np.ndarray(shape, dtype, pinned, at)
            return (given,), (np.ndarray(out_shape, out_dtype, pinned, out_at),)
        arrays = [np.ndarray(shape, dtype, pinned, at) for shape, dtype, at in (*inputs, *outputs)]
        return tuple(arrays[: len(inputs)]), tuple(arrays[len(inputs) :])

    def seal(self, formulas: Formulas | None = None, likes: Sequence[int] = ()) -> Plan:
        super().seal(formulas)
        self.dtypes = ()  # so that the native code makes no outputs on the host
        return self
