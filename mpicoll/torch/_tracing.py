"""What Dynamo sees of the public functions.

It traces their argument checks as they are, however they were imported, and meets a stand-in
where they would launch.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch._dynamo.comptime import comptime
from torch.fx.experimental.symbolic_shapes import guard_scalar

import mpicoll
from mpicoll._arguments import check_width
from mpicoll._calls import entry
from mpicoll._calls.collective import Inputs
from mpicoll._calls.fill import exact_text
from mpicoll._calls.planning import check_options, without_factor
from mpicoll._calls.reduce_op import CustomOp, Premultiplier, ReduceOp, resolve_op
from mpicoll._collectives.all_gather import with_found_sizes
from mpicoll._collectives.shape_round import announced
from mpicoll._groups.mesh import sub_mesh
from mpicoll._groups.resolve import resolve_group
from mpicoll.torch import _encoding, _operators
from mpicoll.torch._backend import Backend
from mpicoll.torch._call import Part
from mpicoll.torch._graph_passes import finish_graph
from mpicoll.torch._lazy import LazyTensor


def _launch(
    subject: Any, inputs: Any, outputs: Any, group: Any, tag: str, config: Any, *arguments: Any
) -> Any:
    name, is_list = subject.name, isinstance(inputs, Inputs)
    if outputs is not None:
        _leave_graph("out= is not traced")
    values = list(inputs) if is_list else [inputs]
    parts, premultiplier = without_factor(subject.parts(len(values), *arguments))
    check_options(name, tag, config)
    if not values:
        return []
    tensors, outlines = [], []
    numbers: list[int] = []
    for own, tensor in zip(parts, values, strict=True):
        if not isinstance(tensor, torch.Tensor):
            _leave_graph(f"{name} is traced only on tensors")
        tensors.append(tensor)
        part = Part(own.collective, own.arguments, tuple(tensor.shape), tensor.dtype)
        outlines.append(_encoding.outline(part, numbers))
    options = _encoding.options_of(config)
    text = _text_of(name, _group_name(name, group), tag, options, tuple(outlines))
    factor = None if premultiplier is None else premultiplier._factor
    comptime(_finish_graph_at_the_end)
    results = _operators.run_encoded(text, numbers, tensors, factor)
    return results if is_list else results[0]


def _finish_graph_at_the_end(context: Any) -> None:
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    if finish_graph not in output.register_finalizer_fns:
        output.add_graph_finalizer(finish_graph)


def _group_name(call: str, group: Any) -> str:
    if isinstance(group, tuple) and len(group) == 2 and hasattr(group[0], "get_group"):
        return _resolved_name(call, group[0], group[1])
    if isinstance(group, mpicoll.DeviceMesh):  # Dynamo cannot guard on one that `mesh[name]` made
        return group._whole._name
    return _resolved_name(call, group)


def _resolve_op(call: str, op: Any) -> ReduceOp:
    if isinstance(op, CustomOp):
        _leave_graph("a custom op is not traced")
    if isinstance(op, ReduceOp):
        return op
    if (name := _op_name(call, op)) == "premul_sum":
        _leave_graph("PyTorch's PREMUL_SUM is not traced; use mpicoll.ReduceOp.PREMUL_SUM")
    return ReduceOp(name)


# Dynamo runs these for real, and guards on the identity of the objects that they are given.


@torch.compiler.assume_constant_result
def _resolved_name(call: str, group: Any, dim: int | str | None = None) -> str:
    group = getattr(group, "real_obj", group)  # Dynamo's stand-in for PyTorch's groups and meshes
    return resolve_group(call, group if dim is None else (group, dim)).group_name


@torch.compiler.assume_constant_result
def _op_name(call: str, op: Any) -> str:
    return resolve_op(call, op)._name


@torch.compiler.assume_constant_result
def _text_of(*arguments: Any) -> str:
    return _encoding.text_of(*arguments)


def _batch() -> contextlib.AbstractContextManager[None]:
    """Calls in a graph are not fused."""
    return contextlib.nullcontext()


def _exact_text(value: Any) -> str:
    """A fill is a constant of the graph, even if Dynamo has seen it vary."""
    return repr(guard_scalar(value) if isinstance(value, int | float) else value)


def _check_width(call: str, name: str, number: Any) -> None:
    """A length that depends on the data has no value yet. The graph's call checks it."""


def _premul_sum(factor: Any) -> ReduceOp:
    return Premultiplier("premul_sum", factor)


def _leave_graph(reason: str) -> NoReturn:
    torch._dynamo.graph_break(msg=f"mpicoll: {reason}")
    raise AssertionError("only Dynamo runs this, and stops at the line before")


def _untraced(reason: str) -> Callable[..., Any]:
    def stand_in(*arguments: Any, **options: Any) -> None:
        _leave_graph(reason)

    return stand_in


def register() -> None:
    stand_ins: dict[Any, Any] = {
        entry.load(): _launch,
        with_found_sizes: _untraced("sizes='auto' is not traced; pass the sizes"),
        announced: _untraced("shape='auto' is not traced; pass an array of the shape"),
        mpicoll.batch: _batch,
        resolve_op: _resolve_op,
        exact_text: _exact_text,
        check_width: _check_width,
        ReduceOp.PREMUL_SUM: _premul_sum,
    }
    on_host = ("exchange", "exact_sum", "all_reduce_loc", "halo_reduce", "ghost_gather")
    for name in (*on_host, "ghost_reduce", "barrier", "bind", "progress", "split"):
        stand_ins[getattr(mpicoll, name)] = _untraced(f"{name} is not traced")
    for original, stand_in in stand_ins.items():
        torch.compiler.substitute_in_graph(original, skip_signature_check=True)(stand_in)

    torch.compiler.assume_constant_result(sub_mesh)
    # Dynamo ignores the stand-in of a method. This is the mark that torch.compiler.disable sets.
    vars(mpicoll.AsyncCollectiveTensor.wait)["_torchdynamo_disable"] = True

    # After a graph break, Dynamo would go on to compile whatever the call runs, NumPy included.
    leave_alone = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    for owner in (mpicoll, mpicoll.AsyncCollectiveTensor, LazyTensor, Backend):
        for member in vars(owner).values():
            if inspect.isfunction(function := getattr(member, "__func__", member)):
                set_code_exec_strategy(inspect.unwrap(function).__code__, leave_alone)
