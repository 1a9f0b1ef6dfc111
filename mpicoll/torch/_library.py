"""PyTorch as an ArrayLibrary of the core."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.distributed._functional_collectives import _are_we_tracing

from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import collective
from mpicoll._calls.reduce_op import ReduceOp
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.arithmetic import Custom
from mpicoll.torch import _eager, _operators
from mpicoll.torch._call import Call, Part
from mpicoll.torch._gradients import no_gradient
from mpicoll.torch._lazy import LazyOutTensor, LazyTensor
from mpicoll.torch._memory import check_tensor, is_literal, to_numpy


def as_array(value: torch.Tensor) -> torch.Tensor:
    return value


def launch(
    name: str,
    parts: Sequence[collective.Part],
    tensors: Sequence[torch.Tensor],
    premultiplier: ReduceOp | None,
    group: ProcessGroup,
    tag: str,
    config: Config | None,
) -> list[Any]:
    shaped = []
    for part, tensor in zip(parts, tensors, strict=True):
        check_tensor(name, tensor)
        shaped.append(Part(part.collective, part.arguments, tuple(tensor.shape), tensor.dtype))
    call = Call(name, group, tag, config, tuple(shaped))
    factor = None if premultiplier is None else premultiplier._factor
    if _is_traced(name):
        if any(isinstance(argument, Custom) for argument in parts[0].arguments):
            raise TypeError(
                f"{name}: a custom op cannot be traced; call it outside the traced code"
            )
        return _operators.run(call, tensors, factor)
    return _eager.start(call, tensors, factor)


def _is_traced(call: str) -> bool:
    """By torch.export or make_fx, which run this code and record only operators."""
    if torch._C._is_tracing():
        raise TypeError(f"{call}: torch.jit.trace cannot record this call; use torch.compile")
    return torch._C._len_torch_dispatch_stack() > 0 and _are_we_tracing()


def to_host(call: str, array: torch.Tensor) -> np.ndarray:
    if _is_traced(call):
        raise TypeError(f"{call}: this call cannot be traced; make it outside the traced code")
    if _eager.needs_gradient(call, [array]):
        raise no_gradient(call)
    return to_numpy(call, array)


def from_host(result: AsyncCollectiveTensor, like: torch.Tensor) -> LazyTensor:
    return LazyTensor.of(result)


def writable(call: str, out: torch.Tensor) -> np.ndarray:
    if _eager.needs_gradient(call, [out]):
        raise TypeError(
            f"{call}: out is a tensor that requires a gradient, which autograd could not follow; "
            "use the call's own result, or call it under torch.no_grad()"
        )
    if not is_literal(out):
        raise ValueError(f"{call}: out is a conjugated or negated view; pass out.resolve_conj()")
    return to_host(call, out)


def in_out(result: AsyncCollectiveTensor, out: torch.Tensor) -> LazyTensor:
    if not out.is_inference():
        torch.autograd.graph.increment_version(out)  # so that autograd notices the change
    return LazyOutTensor(out, result)
