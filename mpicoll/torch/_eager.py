"""Calls outside a compiled graph, and their node in autograd's graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from mpicoll._arrays.lazy import AsyncCollectiveTensor, wait_tensor
from mpicoll._calls.batch import outside_batch
from mpicoll.torch import _gradients
from mpicoll.torch._call import Call
from mpicoll.torch._lazy import LazyTensor


def needs_gradient(call: str, values: Sequence[Any]) -> bool:
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise TypeError(f"{call}: forward-mode derivatives are not supported; use backward()")
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def start(call: Call, tensors: Sequence[torch.Tensor], factor: Any = None) -> list[LazyTensor]:
    if not needs_gradient(call.name, (*tensors, factor)):
        return [LazyTensor.of(result) for result in call.start(tensors, factor)]
    _gradients.check_differentiable(call)
    results = call.start(tensors, factor)
    # The backward pass reads copies, since the caller may overwrite what it has passed.
    if isinstance(factor, torch.Tensor):
        factor = factor.clone()
    elif factor is not None:
        factor = torch.tensor(np.array(wait_tensor(factor)), device="cpu")
    if _gradients.reads_inputs(call, factor):
        tensors = [tensor.clone() for tensor in tensors]
    return list(_Collective.apply(call, results, factor, *tensors))


def _run(call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    with outside_batch():
        return [result.wait() for result in start(call, tensors)]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        started: list[AsyncCollectiveTensor],
        factor: torch.Tensor | None,
        *tensors: torch.Tensor,
    ) -> tuple[LazyTensor, ...]:
        results = tuple(map(LazyTensor.of, started))
        ctx.call = call
        ctx.wanted = [ctx.needs_input_grad[2] or own for own in ctx.needs_input_grad[3:]]
        ctx.save_for_backward(factor, *(tensors if _gradients.reads_inputs(call, factor) else ()))
        ctx.mark_non_differentiable(
            *(result for result, wanted in zip(results, ctx.wanted, strict=True) if not wanted)
        )
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        factor, *inputs = ctx.saved_tensors
        carried = _run(*_gradients.adjoint(ctx.call, upstream, ctx.wanted))
        gradients, of_factor = _gradients.finish(
            ctx.call, carried, ctx.wanted, inputs, factor, _run
        )
        return None, None, of_factor, *gradients
