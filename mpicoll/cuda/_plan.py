"""Choosing the schedule of a pattern on device arrays."""

from __future__ import annotations

import dataclasses
from typing import Any

from mpicoll._config import Config
from mpicoll._engine.channel import Channel
from mpicoll._engine.check import precede_with_check
from mpicoll._model.arithmetic import accumulation_dtype
from mpicoll._model.pattern import Flow, Movement, Pattern, Reduction, Spec
from mpicoll._transports import device_routes
from mpicoll.cuda._schedule import DeviceSchedule
from mpicoll.cuda._staged import StagedArrays, StagedEdges


def schedule_for(device: Any, channel: Channel, pattern: Pattern, config: Config) -> DeviceSchedule:
    """It takes inputs of any layout, a premul_sum's multiplied."""
    channel.check_usable()
    policy = device_routes.STAGED if config.transport == "shm" else channel.cuda_policy
    route = policy.route_of(pattern)
    if isinstance(pattern, Reduction) and pattern.op == "premul_sum":
        products = (Spec(shape, accumulation_dtype(dtype)) for shape, dtype in pattern.inputs)
        pattern = dataclasses.replace(pattern, inputs=tuple(products))
    schedule: DeviceSchedule
    if route != "staged":
        from mpicoll.cuda import _aware  # it imports Numba, which takes a second

        schedule = _aware.schedule_for(device, channel, pattern, route).sealed(
            config, f"cuda-{route}"
        )
    elif isinstance(pattern, Movement) and pattern.flow is Flow.NEIGHBOURS:
        schedule = StagedEdges(device, channel, pattern, config)
    else:
        schedule = StagedArrays(device, channel, pattern, config)
    if config.check:
        precede_with_check(schedule._plan)
    return schedule
