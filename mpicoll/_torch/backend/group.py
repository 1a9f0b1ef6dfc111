"""The process group of the backend "mpicoll", which hands each call to its device's backend.

It is a Python subclass, since on older releases C++ callers such as DDP can reach nothing else.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mpicoll._groups.process_group import WORLD
from mpicoll._torch import private
from mpicoll._torch.backend import observers, registry
from mpicoll._torch.backend.calls import NAME, Backend
from mpicoll._torch.private import allows_calls_in_flight, count_modes, is_profiling
from mpicoll._torch.tensors.conversions import check_world
from mpicoll._torch.tensors.groups import new_private_group

_Type = dist.ProcessGroup.BackendType

#: Each method of Backend that communicates, with its name in a profile and its older name.
_CALLS = {
    "all_gather_single": ("all_gather",),
    "all_gather_single_coalesced": ("all_gather", "allgather_into_tensor_coalesced"),
    "all_to_all_single": ("all_to_all", "alltoall_base"),
    "allgather": ("all_gather",),
    "allgather_coalesced": ("all_gather",),
    "allreduce": ("all_reduce",),
    "allreduce_coalesced": ("all_reduce",),
    "alltoall": ("all_to_all",),
    "barrier": ("barrier",),
    "broadcast": ("broadcast",),
    "gather": ("gather",),
    "gather_single": ("gather", "gather_into_tensor"),
    "recv": ("recv",),
    "recv_anysource": ("recvAnySource",),
    "reduce": ("reduce",),
    "reduce_scatter": ("reduce_scatter",),
    "reduce_scatter_single": ("reduce_scatter",),
    "reduce_scatter_single_coalesced": ("reduce_scatter", "reduce_scatter_tensor_coalesced"),
    "scatter": ("scatter",),
    "send": ("send",),
}


@private.with_private_names
class Group(dist.ProcessGroup):
    """`plain` is the group that PyTorch would have used. It has the other devices' backends."""

    def __init__(self, plain: Any, devices: dict[str, str], name: str, backend: Backend) -> None:
        super().__init__(backend.rank(), backend.size())
        self._plain, self._name, self._description = plain, name, ""
        self.backend, self.mpicoll_group = backend, backend.group
        self._own = {device for device, chosen in devices.items() if chosen == NAME}
        self._is_mixed = len(self._own) < len(devices)
        if plain.bound_device_id is not None:
            self.bound_device_id = plain.bound_device_id
        # PyTorch keeps one backend of each type, and another device's may be CUSTOM.
        default = _Type.MPI
        for kind, chosen in devices.items():
            device = torch.device(kind)
            if chosen == NAME:
                own = backend if private.backend_base() else None
                private.register_backend(self, device, _Type.MPI, own)
                private.register_backend(plain, device, _Type.MPI, own)
            else:
                default = dist.Backend.backend_type_map[chosen]
                private.register_backend(self, device, default, private.backend_of(plain, device))
        private.set_default_backend(self, default)
        private.set_default_backend(plain, default)

    def get_backend(self, device: torch.device) -> Any:
        return self.backend if device.type in self._own else private.backend_of(self, device)

    def get_group_store(self) -> dist.Store:
        return self._plain.get_group_store()

    def getBackendName(self) -> str:
        return self._plain.name() if self._is_mixed else NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name
        private.set_group_name(self._plain, name)

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        private.set_group_description(self._plain, description)

    def sequence_number(self) -> int:
        return self.backend.sequence_number()

    def share_sequence_number(self) -> None:
        """All ranks count from 0."""

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        own = self.backend if "cpu" in self._own else self._plain
        own.monitored_barrier(
            dist.default_pg_timeout if timeout is None else timeout, wait_all_ranks
        )

    def set_timeout(self, timeout: timedelta) -> None:
        self.backend.set_timeout(timeout)
        self._plain.set_timeout(timeout)

    def shutdown(self) -> None:
        self.backend.shutdown()
        self._plain.shutdown()

    def abort(self) -> None:
        self._plain.abort()

    def __repr__(self) -> str:
        return f"<{NAME} process group {self._name!r}: rank {self.rank()} of {self.size()}>"


def _routed(name: str, own_name: str, title: str) -> Callable[..., Any]:
    own = getattr(Backend, own_name)

    def method(self: Group, *arguments: Any, **options: Any) -> Any:
        if self._is_mixed and _device_of([*arguments, *options.values()]) not in self._own:
            return getattr(self._plain, name)(*arguments, **options)
        backend = self.backend
        if backend.backlog.unfinished and title != "barrier" and _blocks(arguments, options):
            backend.backlog.finish()  # on gloo and NCCL too, it finds their outputs written
        if count_modes() or is_profiling():
            work = observers.show(
                title,
                arguments,
                lambda: own(backend, *arguments, **options),
                lambda: getattr(self._plain, name)(*arguments, **options),
            )
        else:
            work = own(backend, *arguments, **options)
        if allows_calls_in_flight():
            registry.enter(work)
        return work

    return method


def _blocks(arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    return not all(getattr(x, "asyncOp", True) for x in (*arguments[-1:], *options.values()))


def _device_of(arguments: list[Any]) -> str:
    for tensor in observers.tensors_in(arguments):
        return tensor.device.type
    device = getattr(arguments[0], "device", None) if arguments else None  # a barrier's options
    return device.type if device else "cpu"


for _own_name, (_title, *_older) in _CALLS.items():
    for _name in (*private.names_of_method(_own_name), *_older):
        setattr(Group, _name, _routed(_name, _own_name, _title))


def _create(options: Any, _: object) -> Group:
    """Only the members of a new group get here."""
    plain, devices = private.group_in_making(sys._getframe(1))
    ranks = tuple(options.global_ranks_in_group)
    if ranks:
        check_world("new_group", dist.get_rank(), dist.get_world_size())
    else:
        check_world("init_process_group", options.group_rank, options.group_size)
        ranks = tuple(range(WORLD.size()))
    # PyTorch's name for a group can differ between the members, when they alone make it.
    backend = Backend(new_private_group("torch", ranks), options.timeout)
    return Group(plain, devices, options.group_id, backend)


def register() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])
