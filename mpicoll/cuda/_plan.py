"""A plan for device arrays, which takes everything but its schedule from the runtime."""

from __future__ import annotations

import dataclasses
from typing import Any

from mpicoll._engine.plan import Plan
from mpicoll._model.arithmetic import accumulation_dtype
from mpicoll._model.pattern import Flow, Movement, Reduction, Spec
from mpicoll._transports.schedule import Schedule
from mpicoll.cuda._staged import StagedArrays, StagedEdges


class DevicePlan(Plan):
    """The counterpart of a host plan. It takes inputs of any layout, a premul_sum's multiplied."""

    def __init__(self, host: Plan, device: Any, route: str) -> None:
        pattern = host.pattern
        if isinstance(pattern, Reduction) and pattern.op == "premul_sum":
            products = (Spec(shape, accumulation_dtype(dtype)) for shape, dtype in pattern.inputs)
            pattern = dataclasses.replace(pattern, inputs=tuple(products))
        super().__init__(host.channel, pattern, host.strides, host.config)
        self._device, self._route = device, route
        if route != "staged":
            self.transport = f"cuda-{route}"

    def lower(self) -> Schedule:
        pattern, device, channel = self.pattern, self._device, self.channel
        if self._route == "staged":
            if isinstance(pattern, Movement) and pattern.flow is Flow.NEIGHBOURS:
                return StagedEdges(device, channel, pattern, self.config)
            return StagedArrays(device, channel, pattern, self.config)

        from mpicoll.cuda import _aware  # it imports Numba, which takes a second

        direct = self._route == "direct"
        if isinstance(pattern, Movement):
            return _aware.DeviceMovement(device, channel, pattern, self.transport, direct)
        assert isinstance(pattern, Reduction)
        reduction = _aware.DirectReduction if direct else _aware.MovedReduction
        return reduction(device, channel, pattern, self.transport)
