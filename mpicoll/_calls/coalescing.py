"""The operations of a call on several arrays: one for each bucket."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

import numpy as np

from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import planning
from mpicoll._engine.plan import Plan
from mpicoll._errors import CollectiveMismatch
from mpicoll._groups.process_group import ProcessGroup

_new = object.__new__  # a third of the cost of calling the class


class _Part(NamedTuple):
    plan: Plan
    inputs: list[int]
    outputs: list[int]


class Coalesced:
    def __init__(self, name: str, plans: Sequence[Plan], group: ProcessGroup) -> None:
        ends = list(itertools.accumulate((len(plan.strides) for plan in plans), initial=0))
        buckets: dict[object, list[int]] = {}
        for index, plan in enumerate(plans):
            buckets.setdefault(plan.bucket, []).append(index)
        self._allocators = [plan.allocate for plan in plans]
        self._parts = []
        for members in buckets.values():
            plan = plans[members[0]]
            if len(members) > 1:
                plan = planning.plan_fusion(
                    name, [plans[at] for at in members], group, copied=False
                )
            inputs = [index for at in members for index in range(ends[at], ends[at + 1])]
            self._parts.append(_Part(plan, inputs, members))

    def start(
        self, inputs: Sequence[np.ndarray], tag: str, caller: FrameType
    ) -> list[AsyncCollectiveTensor]:
        """`inputs` holds those of each plan in turn."""
        outputs = [allocate() for allocate in self._allocators]
        results = [_new(AsyncCollectiveTensor) for _ in outputs]
        for plan, sources, targets in self._parts:
            own_inputs = tuple([inputs[at] for at in sources])
            own_outputs = tuple([outputs[at] for at in targets])
            try:
                operation = plan.start(plan, own_inputs, own_outputs, tag, caller)
            except BaseException as error:
                if plan is not self._parts[0].plan and not isinstance(error, CollectiveMismatch):
                    plan.channel.fall_out_of_step(error)  # the earlier parts have been sent
                raise
            for at in targets:
                result = results[at]
                result._array, result._pending = outputs[at], operation
        return results
