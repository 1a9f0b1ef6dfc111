"""The flat buffers of a Reduction, and the steps that begin a call whose messages are ours."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from mpicoll._config import Config
from mpicoll._engine.channel import Channel
from mpicoll._engine.plan import choose_transport
from mpicoll._model.pattern import Box, Reduction, c_strides
from mpicoll._transports import checks, device_rounds, pairs
from mpicoll._transports.device_rounds import Flat
from mpicoll._transports.placement import Grid, Place
from mpicoll._transports.relay import Accompanied, Relay
from mpicoll._transports.steps import Steps
from mpicoll.cuda import _kernels
from mpicoll.cuda._packing import filling
from mpicoll.cuda._stages import Stages
from mpicoll.cuda._work import Task, copies, folds


def _laid_out(boxes: Sequence[Box], place: Place, dtype: np.dtype[Any]) -> list[tuple[Box, Grid]]:
    grids = []
    for box in boxes:
        grids.append((box, Grid.packed(place, box.shape, dtype.itemsize)))
        place = place.plus(box.size * dtype.itemsize)
    return grids


def target_of(stages: Stages) -> Flat:
    """Where this rank's results are formed: in the output, or in scratch that the finish copies."""
    pattern = cast(Reduction, stages.pattern)
    items, dtype = device_rounds.wanted_by(pattern)[pattern.rank], pattern.dtype
    # Rank 0 of an exclusive scan has only its fill, and `reduce` may have no box.
    boxes = [box for _, box in pattern.own_copies] if pattern.source_count else []
    if len(boxes) == 1 and stages.is_packed_output(boxes[0].array):
        return Flat.holding(items, stages.arrays.results[boxes[0].array].place, dtype)
    place = stages.reserve(len(items) * dtype.itemsize)
    wholes = [box._replace(shape=pattern.outputs[box.array].shape) for box in boxes]
    tasks = [
        Task(box.shape, dtype.itemsize, (stages.arrays.results[box.array], grid))
        for box, grid in _laid_out(wholes, place, dtype)
    ]
    stages.finish += copies(stages.gpu, tasks)
    return Flat.holding(items, place, dtype)


def captured(stages: Stages, wire: np.dtype[Any], target: Flat | None = None) -> Flat:
    """The parts one after another, as `wire`. An all-reduce may offer its `target` for them."""
    pattern, arrays = cast(Reduction, stages.pattern), stages.arrays
    given, boxes = pattern.inputs[0].dtype, [box for part in pattern.parts for box in part]
    is_output = target is not None and target.place.base == arrays.results[0].base
    if target is None or target.dtype != wire or (is_output and arrays.overlapping):
        place, is_output = stages.reserve(sum(box.size for box in boxes) * wire.itemsize), False
    else:
        place = target.place
    if is_output and arrays.in_place:  # `out` is the input
        return Flat(place, wire)
    tasks = [
        Task(box.shape, wire.itemsize, (grid, stages.in_input(box)))
        for box, grid in _laid_out(boxes, place, wire)
    ]
    if given == wire:
        stages.capture += copies(stages.gpu, tasks)
    else:
        stages.capture += folds(stages.gpu, _kernels.fold("sum", wire, given, given), tasks)
    stages.capture += copies(stages.gpu, filling(stages))
    return Flat(place, wire)


def gated(
    stages: Stages, channel: Channel, config: Config, route: str
) -> tuple[Steps, checks.Gate, str]:
    """The steps so far, the gate at which the ranks compare their calls, and the transport's name.

    It is the gate that NumPy's call would meet, so that a rank whose call takes another route, for
    its size or its kind of array, is found to differ.
    """
    pattern, name = stages.pattern, f"cuda-{route}"
    transport = choose_transport(channel, config, pattern.name, pattern.is_among_neighbours)
    is_own = transport in ("nodes", "pairs") and not pattern.is_among_neighbours
    # The host must not fill the outputs. Without a window, only the signature shows the route.
    changes: dict[str, Any] = {"fills": (), "blanks": (), "signed_as": f"{pattern.name} on {name}"}
    if is_own:
        changes["local"] = ", ".join(filter(None, (pattern.local, f"on {name}")))
    strides = [c_strides(shape, dtype.itemsize) for shape, dtype in pattern.inputs]
    window = channel.topology.window
    steps = stages.begin(Steps(dataclasses.replace(pattern, **changes), strides, (), window))
    if transport == "pairs":
        return steps, pairs.Accompanied(steps, channel), transport
    if is_own:
        return steps, Accompanied(Relay(steps, channel.topology), channel.comm), transport
    return steps, checks.gate_for(steps, channel, name), name
