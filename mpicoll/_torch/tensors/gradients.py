"""The backward rules, for the sum of all ranks' losses.

Each rule is one collective on the upstream gradient, its adjoint, and then a step that finishes
the gradient. Eager mode and compiled graphs share them, and differ in the `run` that they pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from mpicoll._calls.collective import Adjoint, by_name
from mpicoll._model.arithmetic import Custom
from mpicoll._torch.tensors.call import Call, Part

#: Makes a call on tensors, and returns its finished results.
Run = Callable[[Call, Sequence[torch.Tensor]], Sequence[torch.Tensor]]

_REDUCTIONS = ("all_reduce", "reduce_scatter_single", "reduce", "scan")


def no_gradient(call: str, condition: str = "") -> TypeError:
    return TypeError(
        f"{call}: this call has no gradient{condition}, but was given a tensor that requires one; "
        "pass x.detach(), or call it under torch.no_grad()"
    )


def check_differentiable(call: Call) -> None:
    part = call.parts[0]
    if part.collective.adjoint is None:
        raise no_gradient(call.name)
    if isinstance(_op(part), Custom) or _record(call, part) is None:
        raise no_gradient(call.name, f" with reduceOp={part.arguments[0]}")


def wanted_results(of_inputs: Sequence[bool], of_factor: bool, count: int) -> list[bool]:
    """Which of so many results have a gradient, given which inputs do."""
    if len(of_inputs) > count:
        return [any(of_inputs)]
    return [of_factor or own for own in of_inputs]


def reads_inputs(call: Call, factor: torch.Tensor | None) -> bool:
    """Whether `finish` needs the values of the inputs."""
    if factor is not None:
        return factor.requires_grad
    return _op(call.parts[0]) in ("min", "max", "product")


def adjoint(
    call: Call, upstream: Sequence[torch.Tensor], wanted: Sequence[bool]
) -> tuple[Call, list[torch.Tensor]]:
    """The collective that carries back the gradients of the `wanted` parts, and its inputs."""
    back = adjoint_call(call, wanted)
    gradients = [
        gradient for gradient, is_wanted in zip(upstream, wanted, strict=True) if is_wanted
    ]
    if call.name in ("reduce", "gather") and call.group.rank() != call.parts[0].arguments[1]:
        gradients = [_zeros(gradients[0], back.parts[0])]
    if back.parts[0].second is not None:
        gradients.insert(0, gradients[0].new_zeros(back.parts[0].shape))
    return back, gradients


def adjoint_call(call: Call, wanted: Sequence[bool]) -> Call:
    parts = [
        _first_adjoint(call, part)
        for part, is_wanted in zip(call.parts, wanted, strict=True)
        if is_wanted
    ]
    name = parts[0].collective.name + "_coalesced" * (len(parts) > 1)
    tag = " ".join(filter(None, ("backward of", call.name, call.tag)))
    return Call(name, call.group, tag, call.config, tuple(parts))


def _record(call: Call, part: Part) -> Any:
    describe: Any = part.collective.adjoint
    return describe(part.shape, call.group.rank(), call.group.size(), *part.arguments)


def _first_adjoint(call: Call, part: Part) -> Part:
    record: Adjoint = _record(call, part)
    name, arguments, shape, second, _ = record
    return Part(by_name[name], arguments, shape, part.dtype, second, part.device)


def finish(
    call: Call,
    carried: Sequence[torch.Tensor],
    wanted: Sequence[bool],
    inputs: Sequence[torch.Tensor],
    factor: torch.Tensor | None,
    run: Run,
) -> tuple[list[torch.Tensor | None], torch.Tensor | None]:
    """The gradients of the inputs and of the factor, from the results of the adjoint.

    Of a part's two inputs it gives the second's. The first's is the upstream gradient.
    """
    gradients: list[torch.Tensor | None] = [None] * len(wanted)
    of_factor = None
    indices = [index for index, is_wanted in enumerate(wanted) if is_wanted]
    for index, total in zip(indices, carried, strict=True):
        part = call.parts[index]
        if call.name in ("broadcast", "scatter") and call.group.rank() != _source(part):
            gradients[index] = _zeros(total, part)
            continue
        for name, arguments in _record(call, part).then:
            total = _further(call, name, arguments, total, run)
        # A 0-d input was gathered as (1,), and an empty second one may have any shape.
        total = total.reshape(part.shape if part.second is None else part.second)
        match _op(part):
            case "avg" if part.collective.name != "all_reduce":
                total = total / call.group.size()
            case "min" | "max" as op:
                total = _shared_among_extremes(call, op, inputs[index], total, run)
            case "product":
                total = total * _product_of_others(call, inputs[index], run).conj()
            case "premul_sum" if factor is not None:
                if factor.requires_grad:
                    wide = torch.promote_types(total.dtype, factor.dtype)
                    share = (total.to(wide) * inputs[index].conj()).sum_to_size(factor.shape)
                    share = _cast(share, factor.dtype).to(factor.device)
                    of_factor = share if of_factor is None else of_factor + share
                total = _cast(total * factor.conj().to(total.device), part.dtype)
        gradients[index] = total
    return gradients, of_factor


def _op(part: Part) -> str | None:
    return part.arguments[0] if part.collective.name in _REDUCTIONS else None


def _source(part: Part) -> Any:
    return part.arguments[part.collective.name == "scatter"]


def _zeros(empty: torch.Tensor, like: Part) -> torch.Tensor:
    """Made from a rooted call's empty result, so that all ranks' graphs stay alike."""
    return empty.sum().expand(like.shape)


def _cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (tensor if dtype.is_complex else tensor.real).to(dtype)


def _further(
    call: Call, name: str, arguments: tuple[Any, ...], tensor: torch.Tensor, run: Run
) -> torch.Tensor:
    part = Part(
        by_name[name], arguments, tuple(tensor.shape), tensor.dtype, None, str(tensor.device)
    )
    tag = f"backward of {call.name}"
    return run(Call(name, call.group, tag, call.config, (part,)), [tensor])[0]


def _shared_among_extremes(
    call: Call, op: str, own: torch.Tensor, total: torch.Tensor, run: Run
) -> torch.Tensor:
    # The forward result cannot serve: it may be scattered, or have been overwritten.
    extreme = _further(call, "all_reduce", (op,), own.detach(), run)
    holds = (own == extreme) | own.isnan()
    holders = _further(call, "all_reduce", ("sum",), holds.int(), run)
    return torch.where(holds, total / holders, 0)


def _product_of_others(call: Call, own: torch.Tensor, run: Run) -> torch.Tensor:
    """Dividing the result by `own` would fail at zeros."""
    everyone = _further(call, "all_gather_single", (0, None), own[None], run)
    rank = call.group.rank()
    return everyone[:rank].prod(0) * everyone[rank + 1 :].prod(0)
