"""Everything about a call that can be worked out once and reused."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

from mpicoll import _tuning
from mpicoll._config import Config
from mpicoll._diagnosis import trace
from mpicoll._engine import background
from mpicoll._engine.channel import Channel
from mpicoll._engine.operation import Operation, Waitable
from mpicoll._model import fusion
from mpicoll._model.pattern import Pattern, Reduction, Spread
from mpicoll._native.memory import pool
from mpicoll._transports.copies import Strides
from mpicoll._transports.mpi_schedule import MpiSchedule
from mpicoll._transports.schedule import Buffers, Schedule
from mpicoll._transports.window_schedule import WindowSchedule, announcer

Starter = Callable[["Plan", Buffers, Buffers, str, FrameType], Waitable]


def choose_transport(channel: Channel, config: Config, call: str) -> str:
    """The choice ignores the message size: ranks that disagree on that must still meet."""
    if config.transport == "shm" and not channel.window:
        raise ValueError(
            f"{call}: transport='shm' cannot serve group {channel.name!r}, since "
            f"{channel.why_no_window}; use transport='auto' or 'mpi'"
        )
    return "shm" if channel.window and config.transport != "mpi" else "mpi"


class Plan:
    """A pattern on an open channel. `plan.start(plan, inputs, outputs, tag, caller)` runs it."""

    post: Callable[[int, Buffers, Buffers], Any]
    poll: Callable[[Any, int], int]
    job: Callable[[Any], tuple[int, int, int] | None]

    def __init__(
        self, channel: Channel, pattern: Pattern, strides: Strides, config: Config
    ) -> None:
        channel.check_usable()
        self.channel, self.pattern, self.strides, self.config = channel, pattern, strides, config
        self.transport = choose_transport(channel, config, pattern.name)
        self.timeout = config.timeout
        #: Makes the first output, which is the only one unless the plan is fused.
        self.allocate = pool.allocator(*pattern.outputs[0])
        #: Plans with the same bucket can be fused.
        self.bucket = channel.buckets.setdefault(
            (fusion.kinship(pattern), self.transport, config.check), object()
        )
        input_bytes = math.prod(pattern.inputs[0].shape) * pattern.outputs[0].dtype.itemsize
        #: What it adds to a bucket of batch(), or None if it starts alone. Equal on all ranks.
        self.batch_bytes = (
            input_bytes if pattern.uniform and input_bytes < _tuning.FUSED_INPUT_BYTES else None
        )
        #: Whether the output may be the very array that is passed as the input.
        self.can_overwrite_input = (
            isinstance(pattern, Reduction)
            and (pattern.spread, pattern.inputs) == (Spread.ALL, pattern.outputs)
            and config.copy_input
        )
        self.background: background.ProgressThread | None = None
        # A plan that is only ever fused with others is never lowered.
        self.start: Starter = Plan._lower_and_start

    def lower(self) -> Schedule:
        """Subclasses for other kinds of memory bring their own transport."""
        window = self.channel.window
        if window and self.transport == "shm":
            return WindowSchedule(window, self.pattern, self.strides)
        announce = announcer(window, self.pattern, self.transport) if window else None
        channel, copy_input = self.channel, self.config.copy_input
        return MpiSchedule(
            channel.comm, self.pattern, self.strides, copy_input, channel.is_on_one_node, announce
        )

    def _lower_and_start(
        self, inputs: Buffers, outputs: Buffers, tag: str, caller: FrameType
    ) -> Waitable:
        self.channel.check_usable()
        schedule = self.lower()
        self.post, self.poll, self.job = schedule.post, schedule.poll, schedule.job
        if self.pattern.nbytes >= _tuning.BACKGROUND_BYTES:
            self.background = background.thread()
        start: Starter = (trace.TracedOperation if trace.is_enabled() else Operation).start
        if self.config.check:
            from mpicoll._engine.check import checked  # a check is itself run by a plan

            start = checked(self, start)
        self.start = start
        return start(self, inputs, outputs, tag, caller)


def fused_plan(name: str, members: Sequence[Plan], strides: Strides) -> Plan:
    """One plan for members of the same bucket, with the shortest of their timeouts."""
    first = members[0]
    timeouts = [member.timeout for member in members if member.timeout is not None]
    copy_input = any(member.config.copy_input for member in members)
    config = Config(first.transport, copy_input, min(timeouts, default=None), first.config.check)
    pattern = fusion.fuse(name, [member.pattern for member in members])
    return Plan(first.channel, pattern, strides, config)
