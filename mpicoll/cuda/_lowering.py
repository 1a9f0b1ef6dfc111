"""From a pattern on device arrays to a plan, by the route that suits it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from mpicoll._calls import planning
from mpicoll._calls.collective import Device
from mpicoll._config import Config
from mpicoll._engine import background
from mpicoll._engine.channel import Channel
from mpicoll._engine.plan import Plan
from mpicoll._model.pattern import Pattern
from mpicoll._transports import device_routes
from mpicoll._transports.placement import Out, Strides
from mpicoll.cuda import _moved, _pieces, _staged
from mpicoll.cuda._device import Gpu
from mpicoll.cuda._stages import Stages


class Lowering(Device):
    def __init__(self, gpu: Gpu, is_in_batch: bool) -> None:
        self._gpu, self._is_in_batch = gpu, is_in_batch

    def prepare(self) -> None:
        device_routes.own_policy()  # raises for a bad MPICOLL_CUDA_ROUTE
        background.use_cuda_context(self._gpu.context)

    def lowered(
        self,
        channel: Channel,
        pattern: Pattern,
        strides: Strides,
        config: Config,
        outs: Sequence[Out],
    ) -> Plan:
        stages, policy = Stages(self._gpu, pattern, strides, outs), channel.cuda_policy
        if self._is_in_batch and planning.joins_batches(pattern):
            return _staged.lower_for_bucket(stages, channel, config)
        route = "staged" if config.transport == "shm" else policy.route_of(pattern)
        if route != "staged":
            return _moved.lower(stages, channel, config, route)
        if config.transport == "auto" and _pieces.serves(pattern, channel):
            return _pieces.lower(stages, channel, config)
        return _staged.lower(stages, channel, config)


#: There is one for each GPU, and one more for the calls inside a `batch()`.
lowering_for = functools.cache(Lowering)
