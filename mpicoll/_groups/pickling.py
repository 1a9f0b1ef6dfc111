"""Groups and meshes in pickles, which hold their ranks and names.

Loading one communicates with nobody, and its result never depends on what else a rank has made. So
ranks that load the same pickle meet, at their first call. Checkpoints name the functions that
restore, so those must keep their names and parameters.
"""

from __future__ import annotations

import copyreg
from typing import Any

import numpy as np

from mpicoll._groups.mesh import DeviceMesh
from mpicoll._groups.process_group import (
    OF_WORLD,
    WORLD,
    Family,
    ProcessGroup,
    Ranks,
    checked_ranks,
    named,
    named_group,
    wrapping,
)

#: Added to the name of a group that came from a communicator, which no pickle can hold. It is
#: restored apart from the world's groups, since the program may rely on that in its threads.
_COPY = "'"


class _CopiedFamily(Family):
    def _make(self, name: str, ranks: Ranks) -> ProcessGroup:
        return named_group("unpickling a DeviceMesh", name + _COPY, ranks)


def register() -> None:
    copyreg.pickle(ProcessGroup, _reduce_group)
    copyreg.pickle(DeviceMesh, _reduce_mesh)


def _reduce_group(group: ProcessGroup) -> Any:
    if group is WORLD:
        return "WORLD"
    channel = group._channel
    _refuse_other_worlds(group, group)
    if channel is WORLD._channel or channel.name.startswith("ranks["):
        name = None
    else:
        name = channel.name if channel.name in named else channel.name + _COPY
    return restore_group, (name, channel.world_ranks, group._periodic)


def restore_group(name: str | None, ranks: Ranks, periodic: bool) -> ProcessGroup:
    call = "unpickling a ProcessGroup"
    checked_ranks(call, "it", ranks)
    if name is None:
        return OF_WORLD.group(ranks, periodic)
    group = named_group(call, name, ranks)
    return wrapping(group) if periodic else group


def _reduce_mesh(mesh: DeviceMesh) -> Any:
    _refuse_other_worlds(mesh, mesh._whole)
    layout = mesh.device_type, mesh.mesh.tolist(), mesh.mesh_dim_names, mesh.periodic
    return restore_mesh, (*layout, mesh._family.prefix, mesh._whole)


def restore_mesh(
    device_type: str, ranks: Any, names: Any, periodic: Any, prefix: str, whole: ProcessGroup
) -> DeviceMesh:
    mesh, family = DeviceMesh.__new__(DeviceMesh), _CopiedFamily(prefix) if prefix else OF_WORLD
    mesh._describe("unpickling a DeviceMesh", device_type, np.array(ranks), names, periodic, family)
    mesh._use_groups(whole, [whole] if len(mesh._groups) == 1 else mesh._groups)
    return mesh


def _refuse_other_worlds(value: object, group: ProcessGroup) -> None:
    if group._channel.spans_worlds:
        raise TypeError(
            f"cannot pickle a {type(value).__name__} that includes spawned ranks, which have no "
            "number in this world; make it again from their communicator"
        )
