"""Changes to the graph that Dynamo has traced, before any compiler sees it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from mpicoll._torch.private import CHECKPOINT_CONTEXTS, IGNORED_BY_DDP, FakeTensor


def finish_graph(root: fx.GraphModule) -> None:
    _keep_whole_under_ddp(root)
    for module in _graph_modules(root):
        for wait in reversed(_waits(module)):
            _sink(module.graph, wait)
        module.recompile()
        if module is not root and any(map(_waits, _graph_modules(module))):
            theirs = module.meta.get(CHECKPOINT_CONTEXTS, _recompute_everything)
            module.meta[CHECKPOINT_CONTEXTS] = functools.partial(_saving_collectives, theirs)


def _keep_whole_under_ddp(root: fx.GraphModule) -> None:
    """Dynamo would cut the graph at DDP's buckets, and then takes effect tokens for outputs."""
    for node in root.graph.find_nodes(op="placeholder"):
        if isinstance(fake := node.meta.get("example_value"), torch.nn.Parameter):
            setattr(fake, IGNORED_BY_DDP, True)


def _graph_modules(root: fx.GraphModule) -> list[fx.GraphModule]:
    return [module for module in root.modules() if isinstance(module, fx.GraphModule)]


def _waits(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="call_function", target=torch.ops.mpicoll.wait.default))


def _recompute_everything() -> Any:
    return create_selective_checkpoint_contexts([])


def _saving_collectives(make_contexts: Callable[[], Any]) -> Any:
    """For activation checkpoints: PyTorch cannot recompute a node that has an ordered effect."""
    forward, recomputation = make_contexts()
    if theirs := getattr(forward, "policy_fn", None):

        def policy(context: Any, op: Any, *arguments: Any, **options: Any) -> Any:
            if getattr(op, "namespace", None) == "mpicoll":
                return CheckpointPolicy.MUST_SAVE
            return theirs(context, op, *arguments, **options)

        forward.policy_fn = policy
    return forward, recomputation


def _sink(graph: fx.Graph, wait: fx.Node) -> None:
    """Move a wait down to the first use of its results."""
    results = sorted(wait.users)
    uses = {user for result in results for user in result.users}
    passed, stop = set(), wait.next
    while stop not in uses and stop.op != "output" and _only_computes(stop):
        passed.add(stop)
        stop = stop.next
    passed -= set(results)
    # Inductor computes a value just before its first use, so the wait poses as one.
    live = [
        node for node in sorted(passed) if _is_plain(node) and not passed.issuperset(node.users)
    ]
    with graph.inserting_before(stop):
        after = [graph.call_method("detach", (node,)) for node in live]
    for detached, node in zip(after, live, strict=True):
        detached.meta["example_value"] = node.meta["example_value"].detach()
    wait.update_arg(1, after)
    for node in (wait, *results):
        stop.prepend(node)


def _only_computes(node: fx.Node) -> bool:
    """False for nodes such as the one that enters no_grad, which change what a wait means."""
    value: Any = node.meta.get("example_value")
    return node.op == "get_attr" or isinstance(value, torch.Tensor | torch.SymInt | tuple | list)


def _is_plain(node: fx.Node) -> bool:
    value = node.meta.get("example_value")
    return type(value) is FakeTensor and value.layout is torch.strided
