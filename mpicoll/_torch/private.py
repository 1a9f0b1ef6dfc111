"""Every private name of PyTorch that mpicoll relies on. A new release is mended here.

Each is looked up at its first use. So importing this imports no PyTorch, and a name that a
release lacks fails only the feature that needs it.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NoReturn

_FUNCTIONAL = "torch.distributed._functional_collectives"
_C10D = "torch._C:_distributed_c10d"
_PATHS = {
    # Tensors
    "TheirLazyTensor": f"{_FUNCTIONAL}:AsyncCollectiveTensor",
    "are_we_tracing": f"{_FUNCTIONAL}:_are_we_tracing",
    "count_modes": "torch._C:_len_torch_dispatch_stack",
    "count_pending": f"{_C10D}._get_work_registry_size",
    "end_event": "torch.autograd:_record_function_with_args_exit",
    "begin_event": "torch.autograd:_record_function_with_args_enter",
    "conjugate_view": "torch:ops.aten._conj.default",
    "is_jit_tracing": "torch._C:_is_tracing",
    "is_profiling": "torch.autograd:_profiler_enabled",
    "is_transformed": "torch._C:_functorch.is_functorch_wrapped_tensor",
    "is_view": f"{_FUNCTIONAL}:_is_view_op",
    "is_zero_tensor": "torch:Tensor._is_zerotensor",
    "make_wrapper": "torch:Tensor._make_wrapper_subclass",
    "map_only": "torch.utils._pytree:tree_map_only",
    "may_assign_data": "torch:ops.aten._has_compatible_shallow_copy_type.default",
    "negated_view": "torch:ops.aten._neg_view.default",
    "no_torch_function": "torch._C:_disabled_torch_function_impl",
    "refuse_data_pointer": "torch._C:_set_throw_on_mutable_data_ptr",
    "resolve_group": "torch.distributed.distributed_c10d:_resolve_process_group",
    "wait_operator": "torch:ops._c10d_functional.wait_tensor.default",
    # The backend
    "DispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "allows_calls_in_flight": f"{_C10D}._allow_inflight_collective_as_graph_input",
    "backend_of": "torch.distributed:ProcessGroup._get_backend",
    "coalescing": "torch.distributed.distributed_c10d:_coalescing_manager",
    "register_backend": "torch.distributed:ProcessGroup._register_backend",
    "register_work": f"{_C10D}._register_work",
    "rendezvous_handlers": "torch.distributed.rendezvous:_rendezvous_handlers",
    "set_default_backend": "torch.distributed:ProcessGroup._set_default_backend",
    "set_group_description": "torch.distributed:ProcessGroup._set_group_desc",
    "set_group_name": "torch.distributed:ProcessGroup._set_group_name",
    # Graphs
    "FakeTensor": "torch._subclasses.fake_tensor:FakeTensor",
    "ORDERED": "torch._library.effects:EffectType.ORDERED",
    "comptime": "torch._dynamo.comptime:comptime",
    "graph_break": "torch._dynamo:graph_break",
    "register_effect": "torch.library:Library._register_effectful_op",
}

#: The methods that PyTorch calls under a private name, by the name that they have here.
_METHODS = {
    "all_gather_single": "_allgather_base",
    "get_backend": "_get_backend",
    "reduce_scatter_single": "_reduce_scatter_base",
    "sequence_number": "_get_sequence_number_for_group",
    "share_sequence_number": "_set_sequence_number_for_group",
    "source_rank": "_source_rank",
}

# Attributes that Dynamo reads from a function
TRACED_INSTEAD = "_torchdynamo_inline"
IS_CONSTANT = "_dynamo_marked_constant"

CHECKPOINT_CONTEXTS = "_checkpoint_context_fn"  # in the `meta` of a graph
IGNORED_BY_DDP = "_ddp_ignored"  # on a parameter
REGISTER_BUILTIN_HOOK = "_register_builtin_comm_hook"  # a method of DistributedDataParallel


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(name)
    return globals().setdefault(name, pkgutil.resolve_name(_PATHS[name]))


def names_of_method(name: str) -> list[str]:
    return [name, _METHODS[name]] if name in _METHODS else [name]


def with_private_names(owner: Any) -> Any:
    """A class decorator."""
    for ours, theirs in _METHODS.items():
        if ours in vars(owner) and theirs not in vars(owner):
            setattr(owner, theirs, vars(owner)[ours])
    return owner


def is_in_forward_mode(forward_ad: Any) -> bool:
    return bool(forward_ad._current_level >= 0)


@functools.cache
def backend_base() -> type | None:
    """The class of a device's backend, from the release on which Python may derive from it."""
    base: Any = pkgutil.resolve_name(f"{_C10D}.Backend")
    return base if "rank" in (base.__init__.__doc__ or "") else None


def group_in_making(helper: FrameType) -> tuple[Any, dict[str, str]]:
    """From the caller of a backend's creator: its plain group, and the backend of each device."""
    return helper.f_locals["pg"], helper.f_locals["backend_config"].get_device_backend_map()


@contextlib.contextmanager
def below_all_modes(mode: Any) -> Iterator[None]:
    """Make `mode` the last dispatch mode to see an operator."""
    from torch._C import _len_torch_dispatch_stack
    from torch.utils._python_dispatch import _pop_mode, _push_mode

    theirs = [_pop_mode() for _ in range(_len_torch_dispatch_stack())][::-1]
    for each in (mode, *theirs):
        _push_mode(each)
    try:
        yield
    finally:
        for _ in range(1 + len(theirs)):
            _pop_mode()
        for each in theirs:
            _push_mode(each)


def count_returns(operator: Any) -> int:
    return len(operator._schema.returns)


def never_compile(code: CodeType) -> None:
    """Dynamo leaves such a frame alone, and all that it calls."""
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

    set_code_exec_strategy(code, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))


def retrace() -> NoReturn:
    """From a function that Dynamo runs for real: begin the trace anew."""
    from torch._dynamo.exc import RestartAnalysis
    from torch._dynamo.symbolic_convert import InstructionTranslator

    InstructionTranslator.current_tx().speculation_log.clear()
    raise RestartAnalysis


def finish_graph_with(context: Any, finish: Callable[[Any], None]) -> None:
    """`context` is that of a `comptime` call."""
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    if finish not in output.register_finalizer_fns:
        output.add_graph_finalizer(finish)


def real_value(context: Any, local: str) -> Any:
    """That of a variable in the code that called `comptime`. The graph holds only for this one."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.variables import UserDefinedObjectVariable

    variable = (
        context.get_local(local)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
    )
    is_object = isinstance(variable, UserDefinedObjectVariable)
    if is_object and variable.source is not None:
        install_guard(variable.make_guard(GuardBuilder.ID_MATCH))
    value = variable.value if is_object else variable.as_python_constant()
    return getattr(value, "real_obj", value)  # a stand-in for PyTorch's groups and meshes


def keep_order_in_inductor(operator: Any) -> None:
    """Call it while the operator is traced. It does nothing unless Inductor is in use.

    Up to PyTorch 2.13 at least, Inductor files the order of effects under the wrong names. It
    then reorders them to save memory, and differently on ranks whose shapes differ.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or operator in lowering.lowerings:
        return
    fallback = lowering.fallback_handler(operator, add_to_fallback_set=False)

    def lower(*arguments: Any, **options: Any) -> Any:
        graph = lowering.V.graph
        first, earlier = len(graph.operations), graph.effectful_ops.get(__getattr__("ORDERED"))
        results = fallback(*arguments, **options)
        for step in graph.operations[first:] if earlier else ():
            graph.additional_buffer_deps[step.get_operation_name()].add(earlier.get_name())
        return results

    lowering.lowerings[operator] = lower
