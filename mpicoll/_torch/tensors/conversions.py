"""PyTorch's groups, meshes and reduce ops as mpicoll's."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch.distributed as dist

from mpicoll._calls import reduce_op
from mpicoll._calls.reduce_op import ReduceOp
from mpicoll._groups import resolve
from mpicoll._groups.mesh import DeviceMesh
from mpicoll._groups.process_group import WORLD, ProcessGroup
from mpicoll._process import closing
from mpicoll._torch import private
from mpicoll._torch.tensors.call import before_call
from mpicoll._torch.tensors.groups import new_private_group

_OPS = {
    getattr(dist.ReduceOp, name): getattr(ReduceOp, name)
    for name in ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR")
}
_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, ProcessGroup] = weakref.WeakKeyDictionary()
_meshes: dict[int, DeviceMesh] = {}  # by the id of PyTorch's, whose equality ignores its groups


def check_world(call: str, rank: int, size: int) -> None:
    if (rank, size) != (WORLD.rank(), WORLD.size()):
        raise ValueError(
            f"{call}: this process is rank {rank} of {size} to PyTorch, but rank {WORLD.rank()} "
            f"of {WORLD.size()} to MPI; start it with mpiexec or srun rather than torchrun, and "
            "give init_process_group no rank or world_size"
        )


def _group(group: dist.ProcessGroup) -> ProcessGroup:
    ours: ProcessGroup | None = getattr(group, "mpicoll_group", None)  # it is of our backend
    if ours is not None:
        if settle := before_call.get(ours):
            settle()
        return ours
    if group not in _groups:
        check_world("group", dist.get_rank(), dist.get_world_size())
        ranks = tuple(dist.get_process_group_ranks(group))
        _groups[group] = made = new_private_group(f"torch:{group.group_name}", ranks)
        closing.close_with(made, made._channel)
    return _groups[group]


def _mesh(theirs: dist.DeviceMesh) -> DeviceMesh:
    if id(theirs) not in _meshes:
        ours, grid = DeviceMesh.__new__(DeviceMesh), np.array(theirs.mesh.tolist())
        ours._describe("group", "cpu", grid, theirs.mesh_dim_names, False)
        if theirs.get_coordinate() is not None:
            groups = [_group(group) for group in theirs.get_all_groups()]
            ours._use_groups(groups[0] if ours.ndim == 1 else ours._whole, groups)
        _meshes[id(theirs)] = ours
        weakref.finalize(theirs, _meshes.pop, id(theirs))
    return _meshes[id(theirs)]


def _convert_group(value: Any) -> Any:
    if isinstance(value, str) and dist.is_initialized():
        try:
            value = private.resolve_group(value)
        except RuntimeError:
            return value
    if isinstance(value, dist.ProcessGroup):
        return _group(value)
    return _mesh(value) if isinstance(value, dist.DeviceMesh) else value


def convert_op(value: Any) -> ReduceOp | None:
    if type(value) is not dist.ReduceOp:  # `isinstance` would take the constants for these too
        return _OPS.get(value) if isinstance(value, dist.ReduceOp.RedOpType) else None
    return _OPS.get(value.op) or ReduceOp.PREMUL_SUM(value.__getstate__()[1])


def register() -> None:
    resolve.converters.append(_convert_group)
    reduce_op.op_converters.append(convert_op)
