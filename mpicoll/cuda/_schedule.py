"""One operation on device arrays, in the order that all routes share.

1. The call queues its capture on the caller's stream, and blocks until that stream has done it.
   CuPy's pool hands out blocks on which that stream may still have work, so only from then on
   may MPI or another stream touch the call's memory.
2. It starts the communication. From here on the peers need nothing more from this rank.
3. The wait queues the finish on a stream of ours, once the communication is complete.

Work is given `bases`: the addresses of a Workspace at SEND, RECEIVE and SCRATCH, and from
FIRST_ARRAY on those of the inputs and then of the outputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._engine.operation import Operation
from mpicoll._engine.plan import Plan
from mpicoll._model.pattern import Box, Pattern, Spec
from mpicoll._native.layout import FIRST_ARRAY, RECEIVE, SCRATCH, SEND
from mpicoll._transports.placement import Grid, Out, Place, Placement, Strides
from mpicoll.cuda import _device, _pinned
from mpicoll.cuda._device import Gpu, cupy
from mpicoll.cuda._work import Work

#: A schedule keeps idle workspaces up to this size in all. Beyond it the pools' cost is no matter.
_KEPT_BYTES = 256 << 10
_SMALLEST_BLOCK = 512  # of CuPy's pools


class Workspace:
    """The buffers of one operation. CuPy's pools know nothing of MPI or of our stream."""

    __slots__ = ("bases", "blocks", "inputs", "outputs")
    #: Those of a plan on the host.
    inputs: Any
    outputs: Any

    def __init__(self, schedule: Schedule) -> None:
        self.bases, blocks = [0] * FIRST_ARRAY, dict[int, Any]()
        self.blocks = blocks
        for base, nbytes in schedule.sizes.items():
            on_host = schedule.is_staged and base != SCRATCH
            if on_host:
                self.blocks[base] = _pinned.take(nbytes)
                self.bases[base] = self.blocks[base].ctypes.data
            elif nbytes or base != SCRATCH:  # MPI takes two equal buffers for MPI_IN_PLACE
                self.blocks[base] = cupy.cuda.alloc(nbytes or 1)
                self.bases[base] = self.blocks[base].ptr

    def array(self, spec: Spec, place: Place) -> np.ndarray:
        return np.ndarray(*spec, self.blocks[place.base], place.offset)


class Schedule:
    is_staged: bool
    #: The steps that communicate.
    plan: Plan

    def __init__(self, gpu: Gpu, pattern: Pattern, strides: Strides, outs: Sequence[Out]) -> None:
        self.gpu, self.pattern, self.arrays = gpu, pattern, Placement(pattern, strides, outs)
        self.sizes = {SEND: 0, RECEIVE: 0, SCRATCH: 0}
        #: What reads the inputs; what writes without a peer, after all inputs of the call have
        #: been read; and what turns the received data into the outputs.
        self.capture: list[Work] = []
        self.settle: list[Work] = []
        self.finish: list[Work] = []
        self.idle: list[Workspace] = []
        self.most_idle = 0
        self._constants: list[Any] = []

    def seal(self) -> Schedule:
        self.most_idle = _KEPT_BYTES // max(sum(self.sizes.values()), _SMALLEST_BLOCK)
        return self

    def new_workspace(self) -> Workspace:
        return Workspace(self)

    def bind(self, workspace: Workspace, bases: list[int], arrays: Any, tag: str) -> Operation:
        """An operation that is yet to be launched. It keeps alive all that it touches."""
        raise NotImplementedError

    # For planning

    def reserve(self, base: int, nbytes: int, alignment: int = 1) -> Place:
        start = -(-self.sizes[base] // alignment) * alignment
        self.sizes[base] = start + nbytes
        return Place(base, start)

    def constant(self, values: np.ndarray) -> int:
        """Its address on the device."""
        self._constants.append(_device.uploaded(values, cupy.cuda.get_current_stream().ptr))
        return int(self._constants[-1].data.ptr)

    def within(self, grid: Grid, box: Box) -> Grid:
        own = grid.of(box)
        return own if box.rows is None else own._replace(rows=self.constant(box.rows))

    def in_input(self, box: Box) -> Grid:
        return self.within(self.arrays.inputs[box.array], box)

    def in_output(self, box: Box) -> Grid:
        return self.within(self.arrays.results[box.array], box)
