"""The places where PyTorch serves only its own backends. Other groups get what they always got."""

from __future__ import annotations

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel

from mpicoll._torch import private
from mpicoll._torch.backend.calls import NAME
from mpicoll._torch.backend.group import Group


def _ours_last(original: Callable[..., Any], config: Any) -> Any:
    """PyTorch makes no further backend after one that is a whole process group."""
    devices = original(config)
    if NAME not in devices.values():
        return devices
    return dict(sorted(devices.items(), key=lambda entry: entry[1] == NAME))


def _monitored_barrier(
    original: Callable[..., Any],
    group: Any = None,
    timeout: Any = None,
    wait_all_ranks: bool = False,
) -> Any:
    """Older releases refuse it for every backend but gloo."""
    own = group or dist.group.WORLD
    if not isinstance(own, Group):
        return original(group, timeout, wait_all_ranks)
    limit = timedelta(seconds=timeout) if isinstance(timeout, float) else timeout
    if not isinstance(limit, timedelta | None):
        raise TypeError(f"monitored_barrier: timeout={timeout!r} must be a datetime.timedelta")
    return own.monitored_barrier(limit, wait_all_ranks)


def _batch_isend_irecv(original: Callable[..., Any], p2p_op_list: Any) -> Any:
    """Older releases group NCCL's messages only on a plain group. Apart, they may deadlock."""
    first = p2p_op_list[0] if isinstance(p2p_op_list, list) and p2p_op_list else None
    if not isinstance(group := getattr(first, "group", None), Group):
        return original(p2p_op_list)
    device = p2p_op_list[0].tensor.device
    if not group.get_backend(device).supports_coalescing:
        return original(p2p_op_list)
    with private.coalescing(group, device, async_ops=True) as manager:
        for message in p2p_op_list:
            message.op(message.tensor, message.peer, message.group, message.tag)
    return manager.works


def _register_builtin_hook(original: Callable[..., Any], model: Any, comm_hook_type: Any) -> None:
    """The C++ hook needs a typed future, which Python cannot make. Its Python twin does not."""
    group = model.process_group
    if isinstance(group, Group) and comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        model.register_comm_hook(group, default_hooks.fp16_compress_hook)
    else:
        original(model, comm_hook_type)


def _patch(name: str, replacement: Callable[..., Any], *owners: Any) -> None:
    original = getattr(owners[0], name)

    @functools.wraps(original)
    def patched(*arguments: Any, **options: Any) -> Any:
        return replacement(original, *arguments, **options)

    for owner in owners:
        setattr(owner, name, patched)


def register() -> None:
    _patch("get_device_backend_map", _ours_last, dist.BackendConfig)
    _patch("monitored_barrier", _monitored_barrier, dist, distributed_c10d)
    _patch(private.REGISTER_BUILTIN_HOOK, _register_builtin_hook, DistributedDataParallel)
    if private.backend_base() is None:
        _patch("batch_isend_irecv", _batch_isend_irecv, dist, distributed_c10d)
