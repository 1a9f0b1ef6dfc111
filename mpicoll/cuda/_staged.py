"""The staged route: pinned copies on a host transport. Peers cannot tell them from NumPy's."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from mpicoll._calls.collective import Inputs
from mpicoll._config import Config
from mpicoll._engine.channel import Channel
from mpicoll._engine.operation import Operation
from mpicoll._engine.plan import Plan, choose_transport
from mpicoll._engine.runtime import entry_point
from mpicoll._model.pattern import Messages, Movement, Pattern, Spec, c_strides, whole
from mpicoll._native.layout import CACHE_LINE, PREPARE_PLAN, RECEIVE, SEND
from mpicoll._transports.mpi_calls import Span
from mpicoll._transports.placement import Grid, Place
from mpicoll.cuda._packing import among_peers, packed, without_own
from mpicoll.cuda._schedule import Schedule, Workspace
from mpicoll.cuda._work import Task, copies

#: An array of the host's plan. One that is never read has no place.
_Pinned = tuple[Spec, Place | None]


class Staged(Schedule):
    is_staged = True
    _host_pattern: Pattern
    _inputs: list[_Pinned]
    _outputs: list[_Pinned]

    def lower(self, channel: Channel, config: Config) -> Schedule:
        pattern = self._host_pattern
        strides = [
            c_strides(shape, dtype.itemsize * (place is not None))
            for (shape, dtype), place in self._inputs
        ]
        # MPI may read the pinned copies where they are. Whether a peer's process_vm_readv may
        # depends on NVIDIA's driver, so the window takes them only if the caller says so.
        if choose_transport(channel, config, pattern.name, pattern.is_among_neighbours) == "mpi":
            config = dataclasses.replace(config, copy_input=False)
        self.plan = Plan.lowered(channel, pattern, strides, config).seal()
        self._prepare_plan = entry_point(PREPARE_PLAN)
        return self.seal()

    def new_workspace(self) -> Workspace:
        own = Workspace(self)
        own.inputs, own.outputs = (
            kind([own.array(spec, place) if place else _unread(spec) for spec, place in arrays])
            for kind, arrays in ((Inputs, self._inputs), (tuple, self._outputs))
        )
        return own

    def bind(self, workspace: Workspace, bases: list[int], arrays: Any, tag: str) -> Operation:
        operation: Operation = self._prepare_plan(
            self.plan, workspace.inputs, workspace.outputs, None, tag, None
        )
        return operation


def _unread(spec: Spec) -> np.ndarray:
    return np.ndarray(*spec, bytes(spec.dtype.itemsize), strides=(0,) * len(spec.shape))


class StagedArrays(Staged):
    """Whole arrays go to the host and back."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        pattern = self._host_pattern = self.pattern
        read = set(pattern.given)
        if isinstance(pattern, Movement) and not pattern.op:  # a broadcast's receivers read none
            read = {box.array for boxes in pattern.sends.values() for box in boxes}
        self._inputs, self._outputs, down, up = [], [], [], []
        for index in pattern.given:
            shape, dtype = spec = pattern.inputs[index]
            place = self.reserve(SEND, spec.nbytes, CACHE_LINE) if index in read else None
            self._inputs.append((spec, place))
            if place:
                sides = Grid.packed(place, shape, dtype.itemsize), self.arrays.inputs[index]
                down.append(Task(shape, dtype.itemsize, sides))
        for index in pattern.results:
            shape, dtype = spec = pattern.outputs[index]
            place = self.reserve(RECEIVE, spec.nbytes, CACHE_LINE)
            self._outputs.append((spec, place))
            host, boxes = Grid.packed(place, shape, dtype.itemsize), [whole(shape, index)]
            if isinstance(pattern, Movement) and pattern.op and index in self.arrays.in_place:
                boxes = [*itertools.chain(*pattern.receives.values())]  # the rest is the caller's
            for box in boxes:
                sides = self.in_output(box), self.within(host, box)
                up.append(Task(box.shape, dtype.itemsize, sides))
        self.capture, self.finish = copies(self.gpu, down), copies(self.gpu, up)


class StagedEdges(Staged):
    """Only what neighbours need leaves the device, which of a halo is a small part."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        pattern, (sent, received) = cast(Movement, self.pattern), among_peers(self)
        self._inputs, sends = self._as_arrays(pattern.sends, sent, SEND, pattern.inputs)
        self._outputs, receives = self._as_arrays(
            pattern.receives, received, RECEIVE, pattern.outputs
        )
        self._host_pattern = dataclasses.replace(
            pattern,
            inputs=tuple(spec for spec, _ in self._inputs),
            outputs=tuple(spec for spec, _ in self._outputs),
            sends=sends,
            receives=receives,
            fills=(),
            blanks=(),
            op="",
            initial=(),
        )

    def _as_arrays(
        self, messages: Messages, spans: dict[int, Span], base: int, specs: Sequence[Spec]
    ) -> tuple[list[_Pinned], Messages]:
        """Each box as an array, since peers compare the boxes' shapes."""
        messages, numbers = without_own(messages, self.pattern.rank), itertools.count()
        arrays: list[_Pinned] = [
            (Spec(box.shape, specs[box.array].dtype), grid.place)
            for box, _, grid in packed(messages, spans, base, specs)
        ]
        renumbered = {
            peer: [whole(box.shape, next(numbers)) for box in boxes]
            for peer, boxes in messages.items()
        }
        return arrays or [(Spec((0,), specs[0].dtype), Place(base))], renumbered
