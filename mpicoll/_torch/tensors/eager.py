"""Calls outside a compiled graph, and their node in autograd's graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from mpicoll._arrays.lazy import wait_tensor
from mpicoll._calls.batch import outside_batch
from mpicoll._torch import private
from mpicoll._torch.tensors import gradients
from mpicoll._torch.tensors.call import Call
from mpicoll._torch.tensors.lazy import LazyTensor, Started


def needs_gradient(call: str, values: Sequence[Any]) -> bool:
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if private.is_in_forward_mode(forward_ad) and any(
        forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors
    ):
        raise TypeError(f"{call}: forward-mode derivatives are not supported; use backward()")
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def start(call: Call, tensors: Sequence[torch.Tensor], factor: Any = None) -> list[LazyTensor]:
    if not needs_gradient(call.name, (*tensors, factor)):
        return [LazyTensor(*started) for started in call.start(tensors, factor)]
    gradients.check_differentiable(call)
    started = call.start(tensors, factor)
    # The backward pass reads copies, since the caller may overwrite what it has passed.
    if isinstance(factor, torch.Tensor):
        factor = factor.clone()
    elif factor is not None:
        factor = torch.tensor(np.array(wait_tensor(factor)), device="cpu")
    if gradients.reads_inputs(call, factor):
        tensors = [tensor.clone() for tensor in tensors]
    return list(_Collective.apply(call, started, factor, *tensors))


def _run(call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    with outside_batch():
        return [result.wait() for result in start(call, tensors)]


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: Call,
        started: list[Started],
        factor: torch.Tensor | None,
        *tensors: torch.Tensor,
    ) -> tuple[LazyTensor, ...]:
        results = tuple([LazyTensor(*each) for each in started])
        ctx.call = call
        of_factor, *of_inputs = ctx.needs_input_grad[2:]
        ctx.wanted = gradients.wanted_results(of_inputs, of_factor, len(results))
        if gradients.reads_inputs(call, factor):
            ctx.save_for_backward(factor, *tensors)
        else:
            ctx.save_for_backward(factor)
        if not all(ctx.wanted):
            ctx.mark_non_differentiable(
                *(result for result, wanted in zip(results, ctx.wanted, strict=True) if not wanted)
            )
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        call, (factor, *inputs) = ctx.call, ctx.saved_tensors
        carried = _run(*gradients.adjoint(call, upstream, ctx.wanted))
        found, of_factor = gradients.finish(call, carried, ctx.wanted, inputs, factor, _run)
        of_first = upstream if call.parts[0].second is not None else ()
        return None, None, of_factor, *of_first, *found


def connect(
    results: Sequence[LazyTensor], tensors: Sequence[torch.Tensor], adjoint: Callable[..., Any]
) -> list[LazyTensor]:
    """Have autograd take `results` for a linear function of `tensors`.

    `adjoint` takes the list of their gradients, and gives that of the tensors'.
    """
    return list(_Linear.apply([(x._buffer, x._source) for x in results], adjoint, *tensors))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, started: list[Started], adjoint: Any, *_: Any) -> tuple[LazyTensor, ...]:
        ctx.adjoint = adjoint
        return tuple([LazyTensor(*each) for each in started])

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        with outside_batch():
            return None, None, *ctx.adjoint(list(upstream))
