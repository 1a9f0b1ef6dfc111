"""Finding and making the plan of a call on device arrays."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpicoll._calls import entry, planning
from mpicoll._calls.collective import Inputs, Part, Unplanned
from mpicoll._calls.outs import check_fit
from mpicoll._calls.planning import PARTS, Layouts, Piece
from mpicoll._config import Config
from mpicoll._engine import background, plan_cache
from mpicoll._engine.check import precede_with_check
from mpicoll._engine.plan import Plan
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.arithmetic import Custom
from mpicoll._model.dtypes import is_native
from mpicoll._model.pattern import Pattern
from mpicoll._transports import device_routes
from mpicoll._transports.placement import Out
from mpicoll.cuda._aware import OnDeviceBuffers
from mpicoll.cuda._device import DeviceArray, Gpu, outline
from mpicoll.cuda._schedule import Schedule
from mpicoll.cuda._staged import StagedArrays, StagedEdges


class Share(NamedTuple):
    """One operation of a call."""

    schedule: Schedule
    #: Its arrays, among the call's inputs followed by its outputs.
    places: list[int]
    #: The part with which it joins a bucket of a `batch()`, if it does.
    joins_as: tuple[Part, ...] = ()


class DevicePlan:
    """Its parts are described as for NumPy arrays, so errors and fusion are the same."""

    def __init__(
        self,
        gpu: Gpu,
        name: str,
        parts: Sequence[Part],
        layouts: Layouts,
        group: ProcessGroup,
        tag: str,
        config: Config | None,
    ) -> None:
        device_routes.own_policy()  # raises for a bad MPICOLL_CUDA_ROUTE
        self._patterns, places = planning.describe_all(name, parts, layouts.inputs, group)
        self.results = planning.result_specs(self._patterns)
        if layouts.outs:
            strides = [out.strides for out in layouts.outs]
            check_fit(name, self.results, layouts.out_specs, strides)
        background.use_cuda_context(gpu.context)
        self.config = planning.open_group(group, self._patterns[0], tag, config)
        self.gpu, self.name, self.group, self.channel = gpu, name, group, group._channel
        self.parts, self._layouts = parts, layouts
        self._singles = planning.single_pieces(parts, self._patterns, places)

    @functools.cached_property
    def shares(self) -> list[Share]:
        buckets: dict[object, list[int]] = {}
        for at, pattern in enumerate(self._patterns):
            buckets.setdefault(planning.bucket_of(pattern, self.group, self.config), []).append(at)
        return [self._share(members) for members in buckets.values()]

    @functools.cached_property
    def shares_in_batch(self) -> list[Share]:
        """Small arrays join NumPy's buckets, where latency counts and bandwidth does not."""
        patterns = enumerate(self._patterns)
        return [self._share([at], planning.joins_batches(pattern)) for at, pattern in patterns]

    def _share(self, members: list[int], joins: bool = False) -> Share:
        piece = planning.joined_pieces([self._singles[at] for at in members])
        pattern = planning.fused(self.name, [self._patterns[at] for at in members])
        strides = [self._layouts.strides[at] for at in piece.inputs]
        places = piece.inputs + [len(self._layouts.inputs) + at for at in piece.outputs]
        arguments = self.gpu, pattern, strides, self._outs_of(piece)
        if joins:
            return Share(StagedArrays(*arguments).seal(), places, piece.parts)
        schedule = self._lowered(pattern, arguments)
        if self.config.check:
            precede_with_check(schedule.plan)
        return Share(schedule, places)

    def _outs_of(self, piece: Piece) -> list[Out]:
        outs = [self._layouts.outs[at] for at in piece.outputs if self._layouts.outs]
        return [x._replace(over=piece.inputs.index(x.over)) if x.over >= 0 else x for x in outs]

    def _lowered(self, pattern: Pattern, arguments: tuple[Any, ...]) -> Schedule:
        channel, config = self.channel, self.config
        if any(out.overlaps_others for out in self._layouts.outs):
            config = dataclasses.replace(config, copy_input=True)
        policy = device_routes.STAGED if config.transport == "shm" else channel.cuda_policy
        if (route := policy.route_of(pattern)) != "staged":
            return OnDeviceBuffers(*arguments).lower(channel, config, route)
        has_edges = pattern.is_among_neighbours and type(getattr(pattern, "op", "")) is not Custom
        return (StagedEdges if has_edges else StagedArrays)(*arguments).lower(channel, config)


def find(
    gpu: Gpu, subject: Any, inputs: Any, outs: Sequence[DeviceArray], *call: Any
) -> DevicePlan:
    """The native look-up of NumPy's calls, for the arguments of `entry.launch`. Or Unplanned."""
    plan: DevicePlan = entry.prepare(
        subject,
        Inputs(map(outline, inputs)) if type(inputs) is Inputs else outline(inputs),
        tuple(map(outline, outs)) if outs else (),
        *call,
        gpu,
    ).plan.notes
    return plan


def plan_for(
    gpu: Gpu,
    name: str,
    parts: Sequence[Part],
    inputs: Sequence[DeviceArray],
    outs: Sequence[DeviceArray],
    *options: Any,
) -> DevicePlan:
    """For checked parts. `options` are the group, tag and config."""
    try:
        return find(gpu, PARTS, Inputs(inputs), outs, *options, name, parts)
    except Unplanned as miss:
        _check_byte_order(name, inputs)
        key, operands = miss.args
    layouts = Layouts.read(inputs, outs, iter(memoryview(operands).cast("q")))
    return remember(DevicePlan(gpu, name, parts, layouts, *options), key, operands)


def _check_byte_order(call: str, inputs: Sequence[DeviceArray]) -> None:
    for array in inputs:
        if not is_native(array.dtype):
            raise TypeError(
                f"{call}: the input has dtype {array.dtype}, whose byte order a GPU cannot read; "
                "convert it on the host before copying it there"
            )


def remember(own: DevicePlan, key: bytes, operands: bytes) -> DevicePlan:
    if key:
        plan = Plan.without_steps(own.channel, own.name, own.config)
        plan.notes = own
        plan_cache.add(key, plan.seal(planning.fixed(memoryview(operands).cast("q").tolist())))
    return own
