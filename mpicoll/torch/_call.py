"""A collective call on tensors, as autograd and compiled graphs remember it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import collective, entry
from mpicoll._calls.reduce_op import ReduceOp
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll.torch._memory import to_numpy
from mpicoll.torch._work import backlogs


class Part(NamedTuple):
    """One input's share of a call. In a graph, its integers may be symbolic."""

    collective: collective.Collective
    arguments: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype

    def result_shape(self, rank: int, size: int) -> tuple[int, ...]:
        return self.collective.result_shape(self.shape, rank, size, *self.arguments)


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
        premultiplier = None if factor is None else ReduceOp.PREMUL_SUM(factor)
        parts = [collective.Part(*part[:2]) for part in self.parts]
        arrays = [to_numpy(self.name, tensor) for tensor in tensors]
        options = self.group, self.tag, self.config
        return entry.launch_parts(self.name, parts, arrays, premultiplier, *options)
