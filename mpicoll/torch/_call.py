"""A collective call on tensors, as autograd and compiled graphs remember it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import launch
from mpicoll._calls.reduce_op import ReduceOp
from mpicoll._calls.request import Describe, Request, call_name
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll.torch._memory import to_numpy
from mpicoll.torch._work import backlogs


class Part(NamedTuple):
    """One input's share of a call. In a graph, its integers may be symbolic."""

    describe: Describe
    arguments: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def written(self) -> tuple[Any, ...]:
        """The public function's name and then the arguments, for a match statement."""
        return call_name(self.describe), *self.arguments


class Call(NamedTuple):
    name: str
    group: ProcessGroup
    tag: str
    config: Config | None
    parts: tuple[Part, ...]

    def start(self, tensors: Sequence[torch.Tensor], factor: Any) -> list[AsyncCollectiveTensor]:
        """`factor` is that of a premul_sum, or None."""
        if backlog := backlogs.get(self.group):
            backlog.settle()
        if isinstance(factor, torch.Tensor):
            factor = to_numpy(self.name, factor)
        premultiplier = None if factor is None else ReduceOp("premul_sum", factor)
        requests = [
            Request(part.describe, to_numpy(self.name, tensor), part.arguments, premultiplier)
            for part, tensor in zip(self.parts, tensors, strict=True)
        ]
        return launch.launch_all(self.name, requests, self.group, self.tag, self.config)
