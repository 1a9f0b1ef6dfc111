"""PyTorch as an ArrayLibrary of the core."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.autograd import forward_ad

from mpicoll._arrays import adapters
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import collective, entry, outs
from mpicoll._calls.reduce_op import Premultiplier, ReduceOp
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import resolve_group
from mpicoll._model.arithmetic import Custom
from mpicoll._torch import private
from mpicoll._torch.private import count_modes, is_jit_tracing, is_profiling
from mpicoll._torch.tensors import conversions, eager, profiling
from mpicoll._torch.tensors.call import Call, before_call, on_cuda, shaped
from mpicoll._torch.tensors.gradients import no_gradient
from mpicoll._torch.tensors.lazy import LazyOutTensor, LazyTensor, of_new_result
from mpicoll._torch.tensors.memory import check_tensor, from_numpy, has_memory, is_literal, to_numpy

_OPS_WITH_A_FACTOR = frozenset((Premultiplier, dist.ReduceOp))


def as_array(value: torch.Tensor) -> torch.Tensor:
    return value


def _shortcut(
    subject: Any, tensor: Any, outputs: Any, group: Any, tag: str, config: Any, arguments: Any
) -> Any:
    """A call that nothing records or watches is NumPy's call on the same memory."""
    is_list = type(tensor) is collective.Inputs
    if (tensor[0] if is_list else tensor).is_cuda:
        return _cuda_shortcut(subject, tensor, outputs, group, tag, config, arguments)
    if (
        is_list
        or outputs is not None
        or (tensor.requires_grad and torch.is_grad_enabled())
        or (arguments and type(arguments[0]) in _OPS_WITH_A_FACTOR)
        or count_modes()
        or is_jit_tracing()
        or is_profiling()
        or private.is_in_forward_mode(forward_ad)
    ):
        return None
    if type(group) is not ProcessGroup:
        group = resolve_group(subject.name, group)
    if settle := before_call.get(group):
        settle()
    array = to_numpy(subject.name, tensor)
    result = entry.launch(subject, array, None, group, tag, config, *arguments)
    return of_new_result(from_numpy(result._array), result)


def _cuda_shortcut(
    subject: Any, inputs: Any, out: Any, group: Any, tag: str, config: Any, arguments: Any
) -> Any:
    """Likewise CuPy's call. It alone takes `out`, which the host cannot write."""
    name, is_list = subject.name, type(inputs) is collective.Inputs
    if type(out) is entry.Binding or _is_traced(name):
        return None
    if out is None and arguments and type(arguments[0]) in _OPS_WITH_A_FACTOR:
        return None
    values = inputs if is_list else (inputs,)
    given = [] if out is None else outs.listed(name, out, is_list)
    if isinstance(subject, collective.OnHost):  # a second input may be a number or a list
        values = list(filter(torch.is_tensor, values))
    tensors = [*values, *given]
    if not all(torch.is_tensor(x) and x.device == values[0].device for x in tensors):
        return None
    if eager.needs_gradient(name, tensors) or not all(map(is_literal, given)):
        return None
    if settle := before_call.get(group := resolve_group(name, group)):
        settle()
    for each in given:
        _note_change(each)
    return on_cuda().launch(subject, inputs, given, group, tag, config, *arguments)


def launch(
    name: str,
    parts: Sequence[collective.Part],
    tensors: Sequence[torch.Tensor],
    premultiplier: ReduceOp | None,
    group: ProcessGroup,
    tag: str,
    config: Config | None,
) -> list[Any]:
    for tensor in tensors:
        check_tensor(name, tensor)
    call = Call(name, group, tag, config, tuple(shaped(parts, tensors)))
    factor = None if premultiplier is None else premultiplier._factor
    if _is_traced(name):
        if any(isinstance(argument, Custom) for argument in parts[0].arguments):
            raise TypeError(
                f"{name}: a custom op cannot be traced; call it outside the traced code"
            )
        return importlib.import_module("mpicoll._torch.graphs.operators").run(call, tensors, factor)
    if is_profiling():
        with profiling.event(name, tensors):
            return eager.start(call, tensors, factor)
    return eager.start(call, tensors, factor)


def _is_traced(call: str) -> bool:
    """By torch.export or make_fx, which run this code and record only operators."""
    if is_jit_tracing():
        raise TypeError(f"{call}: torch.jit.trace cannot record this call; use torch.compile")
    return count_modes() > 0 and private.are_we_tracing()


def _refuse_tracing(call: str) -> None:
    if _is_traced(call):
        raise TypeError(f"{call}: this call cannot be traced; make it outside the traced code")


def check_startable(call: str, array: torch.Tensor) -> None:
    if array.is_cuda:
        on_cuda().check_startable(call, array.device)


def to_host(call: str, array: torch.Tensor) -> np.ndarray:
    _refuse_tracing(call)
    if eager.needs_gradient(call, [array]):
        raise no_gradient(call)
    return to_numpy(call, array)


def from_host(result: AsyncCollectiveTensor, like: torch.Tensor) -> LazyTensor:
    if like.is_cuda:
        return LazyTensor(*on_cuda().from_host(result, like.device))
    return LazyTensor(from_numpy(result._array), result)


def writable(call: str, out: torch.Tensor, name: str) -> np.ndarray:
    if eager.needs_gradient(call, [out]):
        raise TypeError(
            f"{call}: {name} is a tensor that requires a gradient, which autograd could not "
            "follow; make a plain call without out, or call it under torch.no_grad()"
        )
    if not is_literal(out):
        raise ValueError(f"{call}: {name} is a conjugated or negated view; pass its resolve_conj()")
    if out.is_cuda:
        raise TypeError(
            f"{call}: a CUDA tensor is taken as out only if the inputs lie on its device and need "
            "no gradient, and never by bind; use the call's own result"
        )
    return to_host(call, out)


def in_out(result: AsyncCollectiveTensor, out: torch.Tensor) -> LazyTensor:
    _note_change(out)
    return LazyOutTensor(out, result)


def _note_change(out: torch.Tensor) -> None:
    if not out.is_inference():
        torch.autograd.graph.increment_version(out)  # so that autograd notices it


# For a call whose adjoint depends on the data


def detached(call: str, tensor: torch.Tensor) -> torch.Tensor:
    eager.needs_gradient(call, [tensor])  # which refuses a tangent that would be lost
    return tensor.detach()


def connect(
    results: list[LazyTensor], tensors: list[torch.Tensor], adjoint: Callable[..., Any]
) -> list[LazyTensor]:
    return eager.connect(results, tensors, adjoint) if torch.is_grad_enabled() else results


# For results of PyTorch's own collectives


def is_lazy(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, private.TheirLazyTensor)


def wait(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, LazyTensor):
        return tensor.wait()
    if is_lazy(tensor) or (count_modes() and private.are_we_tracing()):
        return private.wait_operator(tensor)
    if private.count_pending() and has_memory(tensor) and tensor.layout is torch.strided:
        private.wait_operator(tensor.detach())
    return tensor


def as_lazy(tensor: torch.Tensor) -> torch.Tensor:
    if is_lazy(tensor):
        return tensor
    if count_modes() and private.are_we_tracing():
        return wait(tensor)
    check_tensor("AsyncCollectiveTensor", tensor)
    buffer = tensor.detach()
    result = LazyTensor(buffer, _TheirCollective(buffer))
    return connect([result], [tensor], list)[0] if tensor.requires_grad else result


class _TheirCollective:
    """PyTorch offers only a wait, without a timeout."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor

    def wait(self, timeout: float | None = None, /) -> None:
        wait(self._tensor)

    def is_completed(self) -> bool:
        self.wait()
        return True


def keep_from_dynamo(*owners: Any) -> None:
    """After a graph break, Dynamo would compile whatever their functions run, NumPy included."""
    for owner in owners:
        for member in vars(owner).values():
            if inspect.isfunction(function := getattr(member, "__func__", member)):
                private.never_compile(inspect.unwrap(function).__code__)


conversions.register()
adapters.shortcuts.update(dict.fromkeys((torch.Tensor, torch.nn.Parameter, LazyTensor), _shortcut))
