"""A collective call on tensors, as autograd and compiled graphs remember it."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from mpicoll._calls import collective, entry
from mpicoll._calls.reduce_op import ReduceOp
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._torch.tensors.lazy import Started
from mpicoll._torch.tensors.memory import from_numpy, to_numpy

#: For the groups of the backend: what must be over before their next call starts.
before_call: dict[ProcessGroup, Callable[[], None]] = {}


@functools.cache
def on_cuda() -> Any:
    """It imports CuPy."""
    return importlib.import_module("mpicoll._torch.tensors.cuda")


class Part(NamedTuple):
    """One result's share of a call. In a graph, its integers may be symbolic."""

    collective: collective.Collective
    arguments: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    #: The shape of a second input, which travels and is combined with the first.
    second: tuple[int, ...] | None = None
    device: str = "cpu"

    def result_shape(self, rank: int, size: int) -> tuple[int, ...]:
        return self.collective.result_shape(self.shape, rank, size, *self.arguments)


def shaped(parts: Sequence[collective.Part], tensors: Sequence[torch.Tensor]) -> list[Part]:
    """Dynamo traces this."""
    second = tuple(tensors[1].shape) if len(tensors) > len(parts) else None
    return [
        Part(
            part.collective,
            part.arguments,
            tuple(tensor.shape),
            tensor.dtype,
            second,
            str(tensor.device),
        )
        for part, tensor in zip(parts, tensors, strict=False)
    ]


class Call(NamedTuple):
    name: str
    group: ProcessGroup
    tag: str
    config: Config | None
    parts: tuple[Part, ...]

    def start(
        self, tensors: Sequence[torch.Tensor], factor: Any, cuda_outs: Sequence[torch.Tensor] = ()
    ) -> list[Started]:
        """`factor` is that of a premul_sum, or None."""
        if len(self.parts) > 1 and isinstance(self.parts[0].collective, collective.OnHost):
            # The adjoint of a list of halos. Movements that combine cannot be fused.
            singles = [self._replace(name=x.collective.name, parts=(x,)) for x in self.parts]
            return [call.start([x], factor)[0] for call, x in zip(singles, tensors, strict=True)]
        if settle := before_call.get(self.group):
            settle()
        if isinstance(factor, torch.Tensor):
            factor = to_numpy(self.name, factor)
        premultiplier = None if factor is None else ReduceOp.PREMUL_SUM(factor)
        parts = [collective.Part(part.collective, part.arguments) for part in self.parts]
        options = premultiplier, self.group, self.tag, self.config
        if not all(tensor.is_cpu for tensor in tensors):
            if len(devices := {str(tensor.device) for tensor in tensors}) > 1:
                raise ValueError(
                    f"{self.name}: the inputs lie on {' and '.join(sorted(devices))}; "
                    "move them to one device, or make a call for each"
                )
            return on_cuda().start(self.name, parts, tensors, options, cuda_outs)
        arrays = [to_numpy(self.name, tensor) for tensor in tensors]
        results = entry.launch_parts(self.name, parts, arrays, *options)
        return [(from_numpy(result._array), result) for result in results]
