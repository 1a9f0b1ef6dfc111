"""The staged route: NumPy's plan, on copies of the data. Peers cannot tell it from NumPy's call.

The copies lie in pinned memory. Large ones lie in the operation's own scratch instead, and cross in
pieces through two pinned buffers.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import cast

from mpicoll import _tuning
from mpicoll._config import Config
from mpicoll._engine.channel import Channel
from mpicoll._engine.plan import choose_transport, lower_on_host
from mpicoll._model.arithmetic import Custom
from mpicoll._model.pattern import Messages, Movement, Pattern, Spec, c_strides, whole
from mpicoll._native.device_layout import EVENT_COUNT, Bounce
from mpicoll._native.layout import DEVICE, PINNED
from mpicoll._transports.placement import Grid, Place, is_packed
from mpicoll._transports.steps import Steps, message_bytes
from mpicoll.cuda._packing import Packed, among_peers, packed, without_own
from mpicoll.cuda._stages import DevicePlan, Pinned, Stages, add
from mpicoll.cuda._work import Task, Work, copies

#: For each array of the host's plan: where its elements lie in C order, or None if none is used.
_Places = list[Place | None]


def lower(stages: Stages, channel: Channel, config: Config) -> DevicePlan:
    pattern = stages.pattern
    if pattern.is_among_neighbours and type(getattr(pattern, "op", "")) is not Custom:
        pattern, inputs, outputs = _stage_edges(stages, cast(Movement, pattern))
    else:
        inputs, outputs = _stage_inputs(stages), _stage_outputs(stages)
    steps = _on_copies(stages, channel, pattern, inputs, outputs)
    # MPI may read the copies where they are, since nothing else changes them.
    is_mpi = choose_transport(channel, config, pattern.name, pattern.is_among_neighbours) == "mpi"
    own = dataclasses.replace(config, copy_input=False) if is_mpi else config
    transport = lower_on_host(stages.begin(steps), channel, own)
    stages.end(steps)
    return DevicePlan(channel, stages, steps, config, transport)


def lower_for_bucket(stages: Stages, channel: Channel, config: Config) -> DevicePlan:
    """Its operations never start. A bucket sends their pinned copies, among NumPy's arrays."""
    pattern = stages.pattern
    inputs, outputs = _stage_inputs(stages, PINNED), _stage_outputs(stages, PINNED)
    steps = stages.begin(Steps(pattern, ()))
    add(steps, stages.finish)
    steps.nbytes = steps.arrays.scratch_bytes = 0
    plan = DevicePlan(channel, stages, steps, config, "none")
    plan.pinned_inputs = _with_specs([pattern.inputs[at] for at in pattern.given], inputs)
    plan.pinned_outputs = _with_specs(plan.results, outputs)
    return plan


def _with_specs(specs: Sequence[Spec], places: _Places) -> list[Pinned]:
    return [(*spec, cast(Place, at).offset) for spec, at in zip(specs, places, strict=True)]


def _base_for(nbytes: int) -> int:
    """Where to pack so much. From DEVICE it then crosses in pieces."""
    return PINNED if nbytes <= _tuning.PINNED_WHOLE_BYTES else DEVICE


def _stage_inputs(stages: Stages, base: int | None = None) -> _Places:
    pattern = stages.pattern
    read = set(pattern.given)
    if isinstance(pattern, Movement) and not pattern.op and base is None:
        read = {box.array for boxes in pattern.sends.values() for box in boxes}
    base = base or _base_for(sum(pattern.inputs[index].nbytes for index in read))
    places: _Places = []
    tasks = []
    for index in pattern.given:
        (shape, dtype), grid = pattern.inputs[index], stages.arrays.inputs[index]
        if index not in read:  # as on the receivers of a broadcast
            places.append(None)
        elif base == DEVICE and is_packed(shape, grid.strides, dtype.itemsize):
            places.append(grid.place)
        else:
            places.append(place := stages.reserve(pattern.inputs[index].nbytes, base))
            sides = Grid.packed(place, shape, dtype.itemsize), grid
            tasks.append(Task(shape, dtype.itemsize, sides))
    stages.capture += copies(stages.gpu, tasks)
    return places


def _stage_outputs(stages: Stages, base: int | None = None) -> _Places:
    pattern = stages.pattern
    base = base or _base_for(sum(pattern.outputs[index].nbytes for index in pattern.results))
    places: _Places = []
    tasks = []
    for index in pattern.results:
        shape, dtype = spec = pattern.outputs[index]
        boxes = [whole(shape, index)]
        if isinstance(pattern, Movement) and pattern.op and index in stages.arrays.in_place:
            boxes = [*itertools.chain(*pattern.receives.values())]  # the rest is the caller's
        elif base == DEVICE and stages.is_packed_output(index):
            places.append(stages.arrays.results[index].place)
            continue
        places.append(place := stages.reserve(spec.nbytes, base))
        staged = Grid.packed(place, shape, dtype.itemsize)
        for box in boxes:
            sides = stages.in_output(box), stages.within(staged, box)
            tasks.append(Task(box.shape, dtype.itemsize, sides))
    stages.finish += copies(stages.gpu, tasks)
    return places


def _stage_edges(stages: Stages, pattern: Movement) -> tuple[Pattern, _Places, _Places]:
    """Only what neighbours need leaves the device, which of a halo is a small part."""
    sides = (pattern.sends, pattern.inputs), (pattern.receives, pattern.outputs)
    sizes = [
        sum(message_bytes(boxes, specs) for boxes in without_own(messages, pattern.rank).values())
        for messages, specs in sides
    ]
    sent, received = among_peers(stages, _base_for(max(sizes)))
    inputs, in_places, sends = _as_arrays(pattern.rank, *sides[0], sent)
    outputs, out_places, receives = _as_arrays(pattern.rank, *sides[1], received)
    on_host = dataclasses.replace(
        pattern,
        inputs=inputs,
        outputs=outputs,
        sends=sends,
        receives=receives,
        fills=(),
        blanks=(),
        op="",
        initial=(),
    )
    return on_host, in_places, out_places


def _as_arrays(
    rank: int, messages: Messages, specs: Sequence[Spec], buffer: Packed
) -> tuple[tuple[Spec, ...], _Places, Messages]:
    """Each box as an array, since peers compare the boxes' shapes."""
    messages, numbers = without_own(messages, rank), itertools.count()
    if not (boxes := list(packed(messages, buffer, specs))):
        return (Spec((0,), specs[0].dtype),), [buffer.place], messages
    renumbered = {
        peer: [whole(box.shape, next(numbers)) for box in own] for peer, own in messages.items()
    }
    arrays = tuple(Spec(box.shape, specs[box.array].dtype) for box, _, _ in boxes)
    return arrays, [grid.place for _, _, grid in boxes], renumbered


def _on_copies(
    stages: Stages, channel: Channel, pattern: Pattern, inputs: _Places, outputs: _Places
) -> Steps:
    """Empty Steps, whose arrays are the copies. Those that still lie on the device are bounced."""
    strides = [c_strides(shape, dtype.itemsize) for shape, dtype in pattern.inputs]
    steps = Steps(pattern, [strides[at] for at in pattern.given], (), channel.topology.window)
    bounces: dict[str, list[Work]] = {}
    arrays, piece_bytes, buffers = steps.arrays, _tuning.STAGED_PIECE_BYTES, Place(PINNED)
    if any(place and place.base != PINNED for place in (*inputs, *outputs)):
        buffers = stages.reserve(EVENT_COUNT * piece_bytes, PINNED)

    def on_host(spec: Spec, place: Place | None, kernel: str) -> Grid:
        if place is None:
            return Grid(PINNED, 0, (0,) * len(spec.shape))
        if place.base == PINNED:
            return Grid.packed(place, spec.shape, spec.dtype.itemsize)
        grid = arrays.temporary(spec)
        numbers = grid.offset, spec.nbytes, buffers.offset, piece_bytes
        fields = Bounce(stages.gpu.driver, *place, *numbers)
        bounces.setdefault(kernel, []).append(Work(kernel, fields))
        return grid

    for index, place in zip(pattern.given, inputs, strict=True):
        arrays.inputs[index] = on_host(pattern.inputs[index], place, "device.download")
    for index, place in zip(pattern.results, outputs, strict=True):
        grid = on_host(pattern.outputs[index], place, "device.upload")
        arrays.outputs[index] = arrays.results[index] = grid
    stages.capture += bounces.get("device.download", ())
    stages.finish[:0] = bounces.get("device.upload", ())
    return steps
