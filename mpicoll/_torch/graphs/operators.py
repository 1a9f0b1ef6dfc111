"""The two nodes of a collective in a graph: `mpicoll::start` and `mpicoll::wait`.

`start` returns a ticket, a number that `wait` exchanges for the results. The compiler thus never
holds memory that is still being written, and may copy or reuse whatever it does hold.

The ticket is a float tensor so that autograd passes along it. The backward of `wait` starts the
adjoint collective and hands its ticket to the backward of `start`, which waits for it. What lay
between the two nodes in the forward pass then overlaps the backward collective as well.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mpicoll._calls.batch import outside_batch
from mpicoll._model.pattern import Spec
from mpicoll._torch import private
from mpicoll._torch.graphs import encoding
from mpicoll._torch.tensors import gradients
from mpicoll._torch.tensors.call import Call
from mpicoll._torch.tensors.lazy import Started
from mpicoll._torch.tensors.memory import NUMPY_DTYPES, check_tensor

_library = torch.library.Library("mpicoll", "DEF")
# Without the first tag, a call on constants would be run once, while it is traced.
_TAGS = (torch.Tag.nondeterministic_seeded, torch.Tag.flexible_layout, torch.Tag.pt2_compliant_tag)
_library.define(
    "start(Tensor[] inputs, Tensor? factor, str call, SymInt[] numbers) -> Tensor", tags=_TAGS
)
#: `after` is not read. It holds what the compiler must compute before it waits.
#: Nor is `first`, the first of a part's two inputs, which is there to get the upstream gradient.
_library.define(
    "wait(Tensor ticket, Tensor[] after, Tensor? first, str call, SymInt[] numbers) -> Tensor[]",
    tags=_TAGS,
)

_started: dict[float, list[Started]] = {}
_tickets = itertools.count(1)  # a zero that autograd makes up must redeem nothing


def run_encoded(
    text: str, numbers: list[int], count: int, tensors: Sequence[torch.Tensor], factor: Any
) -> list[torch.Tensor]:
    """`count` is the number of results. Dynamo traces this."""
    factor = None if factor is None else _as_tensor(factor)
    first = None
    if len(tensors) > count and _may_need_gradient(tensors[0]):
        first = tensors[0].clone()  # since the wait may come after it has been overwritten
    ticket = torch.ops.mpicoll.start.default(tensors, factor, text, numbers)
    return list(torch.ops.mpicoll.wait.default(ticket, [], first, text, numbers))


def _may_need_gradient(tensor: torch.Tensor) -> bool:
    """Only torch.compile traces anew when that changes. Other tracers' graphs take any input."""
    if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
        return torch.is_grad_enabled() and tensor.requires_grad
    return True


def _as_tensor(factor: Any) -> torch.Tensor:
    if isinstance(factor, torch.Tensor):
        return factor
    if isinstance(factor, float):  # a product, so that a factor which varies stays symbolic
        return torch.ones((), dtype=torch.float64, device="cpu") * factor
    if isinstance(factor, int):
        return torch.full((), factor, dtype=torch.int64, device="cpu")
    return torch.as_tensor(np.asarray(factor), device="cpu")


def run(call: Call, tensors: Sequence[torch.Tensor], factor: Any = None) -> list[torch.Tensor]:
    return run_encoded(*encoding.encode(call), len(call.parts), tensors, factor)


def _start(
    inputs: list[torch.Tensor], factor: torch.Tensor | None, text: str, numbers: list[int]
) -> torch.Tensor:
    with outside_batch():
        results = encoding.decode_cached(text, tuple(numbers)).start(inputs, factor)
    ticket = float(next(_tickets))
    _started[ticket] = results
    return torch.from_numpy(np.array(ticket))


def _wait(ticket: torch.Tensor, *_: Any) -> list[torch.Tensor]:
    started = _started.pop(ticket.item())
    for _, source in started:
        source.wait()
    return [buffer for buffer, _ in started]


def _fake_start(
    inputs: list[torch.Tensor], factor: torch.Tensor | None, text: str, numbers: list[Any]
) -> torch.Tensor:
    private.keep_order_in_inductor(torch.ops.mpicoll.start.default)
    private.keep_order_in_inductor(torch.ops.mpicoll.wait.default)
    examples = [n.node.hint if isinstance(n, torch.SymInt) else n for n in numbers]
    if None not in examples:  # else they depend on data, and are checked when the graph runs
        call = encoding.decode(text, examples)
        for tensor in inputs:
            check_tensor(call.name, tensor)
        for part in call.parts:
            spec: Any = Spec(part.shape, NUMPY_DTYPES[part.dtype])
            if part.second is not None:
                spec = spec, Spec(part.second, NUMPY_DTYPES[inputs[1].dtype])
            part.collective.describe(spec, call.group, *part.arguments)
    return inputs[0].new_empty((), dtype=torch.float64, device="cpu")


def _fake_wait(
    ticket: torch.Tensor, after: Any, first: Any, text: str, numbers: list[int]
) -> list[torch.Tensor]:
    call = encoding.decode(text, numbers)
    rank, size = call.group.rank(), call.group.size()
    return [
        ticket.new_empty(part.result_shape(rank, size), dtype=part.dtype, device=part.device)
        for part in call.parts
    ]


def _remember_start(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    tensors, factor, text, numbers = inputs
    ctx.call = encoding.decode(text, numbers)
    of_inputs = [tensor.requires_grad for tensor in tensors]
    of_factor = factor is not None and factor.requires_grad
    ctx.wanted = gradients.wanted_results(of_inputs, of_factor, len(ctx.call.parts))
    gradients.check_differentiable(ctx.call)
    read = tensors if gradients.reads_inputs(ctx.call, factor) else ()
    if factor is not None:
        factor = factor.clone().requires_grad_(factor.requires_grad)
    ctx.save_for_backward(factor, *(tensor.clone() for tensor in read))


def _remember_wait(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
    ticket, after, first, *_ = inputs
    ctx.has_first, ctx.after_count = first is not None, len(after)
    ctx.call, ctx.wanted = ticket.grad_fn.call, ticket.grad_fn.wanted  # the start's `ctx`
    ctx.mark_non_differentiable(
        *(result for result, wanted in zip(output, ctx.wanted, strict=True) if not wanted)
    )


def _backward_of_wait(ctx: Any, upstream: list[torch.Tensor]) -> tuple[Any, ...]:
    call, inputs = gradients.adjoint(ctx.call, upstream, ctx.wanted)
    ticket = torch.ops.mpicoll.start.default(inputs, None, *encoding.encode(call))
    return ticket, [None] * ctx.after_count, upstream[0] if ctx.has_first else None, None, None


def _backward_of_start(ctx: Any, ticket: torch.Tensor) -> tuple[Any, ...]:
    if torch.is_grad_enabled() and ticket.requires_grad:
        raise RuntimeError(f"{ctx.call.name}: compiled code has no second derivatives")
    factor, *inputs = ctx.saved_tensors
    call = gradients.adjoint_call(ctx.call, ctx.wanted)
    carried = torch.ops.mpicoll.wait.default(ticket, [], None, *encoding.encode(call))
    found, of_factor = gradients.finish(ctx.call, carried, ctx.wanted, inputs, factor, run)
    of_first = [None] * (ctx.call.parts[0].second is not None)  # the wait has given it
    return [*of_first, *found], of_factor, None, None


for _name, _kernel, _fake, _remember, _backward in (
    ("start", _start, _fake_start, _remember_start, _backward_of_start),
    ("wait", _wait, _fake_wait, _remember_wait, _backward_of_wait),
):
    _qualified = f"mpicoll::{_name}"
    _library.impl(_name, _kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(_qualified, _fake, lib=_library)
    torch.library.register_autograd(_qualified, _backward, setup_context=_remember, lib=_library)
    # Nodes with this effect are never dropped, merged, recomputed or reordered among themselves.
    private.register_effect(_library, _qualified, private.ORDERED)
