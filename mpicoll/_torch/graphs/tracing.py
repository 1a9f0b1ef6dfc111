"""What Dynamo sees of the public functions.

It traces their argument checks as they are, however they were imported, and meets a stand-in
where they would launch.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

import mpicoll
from mpicoll._arguments import check_width
from mpicoll._arrays.adapters import on_host
from mpicoll._arrays.lazy import lazy_tensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Inputs
from mpicoll._calls.fill import exact_text
from mpicoll._calls.planning import check_options, without_factor
from mpicoll._calls.reduce_op import CustomOp, Premultiplier, ReduceOp, resolve_op
from mpicoll._collectives.shape_round import announced
from mpicoll._collectives.size_round import with_found_sizes
from mpicoll._groups.mesh import sub_mesh
from mpicoll._groups.resolve import resolve_group
from mpicoll._native.upcalls import upcalls
from mpicoll._torch import private
from mpicoll._torch.graphs import encoding, operators
from mpicoll._torch.graphs.passes import finish_graph
from mpicoll._torch.private import comptime, graph_break, wait_operator
from mpicoll._torch.tensors import library
from mpicoll._torch.tensors.call import shaped
from mpicoll._torch.tensors.lazy import LazyTensor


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
    for tensor in values:
        if not isinstance(tensor, torch.Tensor):
            _leave_graph(f"{name} is traced only on tensors")
    numbers: list[int] = []
    outlines = [encoding.outline(part, numbers) for part in shaped(parts, values)]
    options = encoding.options_of(config)
    text = _text_of(name, _group_name(name, group), tag, options, tuple(outlines))
    factor = None if premultiplier is None else premultiplier._factor
    comptime(_finish_graph_at_the_end)
    results = operators.run_encoded(text, numbers, len(parts), values, factor)
    return results if is_list else results[0]


def _finish_graph_at_the_end(context: Any) -> None:
    private.finish_graph_with(context, finish_graph)


def _group_name(call: str, group: Any) -> str:
    if isinstance(group, tuple) and len(group) == 2:
        _hand_over(group[0])
        return _resolved_name(call, _constant(group[1]))
    if isinstance(group, mpicoll.DeviceMesh):  # Dynamo cannot guard on one that `mesh[name]` made
        return group._whole._name
    _hand_over(_constant(group))
    return _resolved_name(call)


def _constant(value: Any) -> Any:
    """The graph then holds only for these numbers, even if Dynamo has seen them vary."""
    if isinstance(value, list | tuple):
        return [_constant(entry) for entry in value]
    return guard_scalar(value) if isinstance(value, int | float) else value


def _resolve_op(call: str, op: Any) -> ReduceOp:
    if isinstance(op, CustomOp):
        _leave_graph("a custom op is not traced")
    if isinstance(op, ReduceOp):
        return op
    _hand_over(op)
    if (name := _op_name(call)) == "premul_sum":
        _leave_graph("PyTorch's PREMUL_SUM is not traced; use mpicoll.ReduceOp.PREMUL_SUM")
    return ReduceOp(name)


def _sub_mesh(mesh: Any, names: Any) -> Any:
    _hand_over(mesh)
    return _real_sub_mesh(names)


def _name_of(value: Any) -> str:
    _hand_over(value)
    return _real_name()


# Dynamo runs the following for real. On older releases it passes them only constants.

_handed: list[Any] = []


def _hand_over(value: Any) -> None:
    comptime(_take_value)


def _take_value(context: Any) -> None:
    _handed.append(private.real_value(context, "value"))


@torch.compiler.assume_constant_result
def _resolved_name(call: str, dim: int | str | None = None) -> str:
    group = _handed.pop()
    return resolve_group(call, group if dim is None else (group, dim)).group_name


@torch.compiler.assume_constant_result
def _op_name(call: str) -> str:
    return resolve_op(call, _handed.pop())._name


@torch.compiler.assume_constant_result
def _real_sub_mesh(names: Any) -> Any:
    return sub_mesh(_handed.pop(), names)


@torch.compiler.assume_constant_result
def _real_name() -> str:
    return encoding.name_of(_handed.pop())


@torch.compiler.assume_constant_result
def _text_of(*arguments: Any) -> str:
    return encoding.text_of(*arguments)


def _wait_tensor(tensor: Any) -> Any:
    """PyTorch's own collectives end at this node."""
    if type(tensor) is torch.Tensor:
        return wait_operator(tensor)
    if isinstance(tensor, torch.Tensor) or not isinstance(tensor, mpicoll.AsyncCollectiveTensor):
        return tensor
    return tensor.wait()


def _lazy_tensor(value: Any) -> Any:
    return _wait_tensor(value) if isinstance(value, torch.Tensor) else None


def _batch() -> contextlib.AbstractContextManager[None]:
    """Calls in a graph are not fused."""
    return contextlib.nullcontext()


def _exact_text(value: Any) -> str:
    return repr(value if isinstance(value, tuple) else _constant(value))


def _check_width(call: str, name: str, number: Any) -> None:
    """A length that depends on the data has no value yet. The graph's call checks it."""


def _premul_sum(factor: Any) -> ReduceOp:
    return Premultiplier("premul_sum", factor)


def _leave_graph(reason: str) -> NoReturn:
    graph_break(msg=f"mpicoll: {reason}")
    raise AssertionError("only Dynamo runs this, and stops at the line before")


def _untraced(reason: str) -> Callable[..., Any]:
    def stand_in(*arguments: Any, **options: Any) -> None:
        _leave_graph(reason)

    return stand_in


def _register() -> None:
    stand_ins: dict[Any, Any] = {
        entry.load(): _launch,
        entry.start_into: _untraced("this call is not traced"),
        with_found_sizes: _untraced("sizes='auto' is not traced; pass the sizes"),
        announced: _untraced("shape='auto' is not traced; pass an array of the shape"),
        on_host: _untraced("a fill that is a tensor is not traced; pass a Python number"),
        lazy_tensor: _lazy_tensor,
        mpicoll.batch: _batch,
        sub_mesh: _sub_mesh,
        encoding.name_of: _name_of,
        mpicoll.wait_tensor: _wait_tensor,
        resolve_op: _resolve_op,
        exact_text: _exact_text,
        check_width: _check_width,
        ReduceOp.PREMUL_SUM: _premul_sum,
    }
    on_objects = [name for name in mpicoll.__all__ if name.endswith("_object")]
    for name in (
        *on_objects,
        "exchange",
        "exact_sum",
        "all_reduce_loc",
        "barrier",
        "bind",
        "progress",
        "split",
    ):
        stand_ins[getattr(mpicoll, name)] = _untraced(f"{name} is not traced")
    for original, stand_in in stand_ins.items():
        torch.compiler.substitute_in_graph(original, skip_signature_check=True)(stand_in)

    library.keep_from_dynamo(mpicoll, mpicoll.AsyncCollectiveTensor, LazyTensor)
    private.never_compile(upcalls.wait_for_result_slowly.__code__)  # behind the native `wait`


_register()
