"""Making the communicators of a mesh from a Cartesian communicator."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from mpicoll._config import default_config
from mpicoll._engine.channel import Channel
from mpicoll._groups.creation import agree, comm_within
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._process import opening

#: The shapes of the meshes that have been made on each channel.
_shapes: weakref.WeakKeyDictionary[Channel, set[tuple[int, ...]]] = weakref.WeakKeyDictionary()


def connect_mesh(
    whole: ProcessGroup,
    dimensions: Sequence[ProcessGroup],
    shape: tuple[int, ...],
    periodic: Sequence[bool],
    names: Sequence[str] | None,
) -> None:
    """Open the mesh's own group and this rank's group along each dimension."""
    channel, timeout = whole._channel, default_config().timeout
    connected = _shapes.setdefault(channel, set())
    if shape in connected:
        return

    def connect() -> None:
        # Apart from the group's collectives, which a rank that needs no new mesh goes on to.
        meeting = comm_within(channel.comm, "mesh", range(channel.size))
        try:
            agree(meeting, "making a mesh", f"{shape=}, {periodic=}, mesh_dim_names={names}")
            grid = meeting.Create_cart(shape, periodic, reorder=False)
        finally:
            meeting.Free()
        for axis, group in enumerate(dimensions):
            # Every rank takes part in Sub, even if its own line has a communicator already.
            line = grid.Sub([other == axis for other in range(len(shape))])
            if group._channel.is_open:
                line.Free()
            else:
                opening.connect(group._channel, line)
        grid.Free()
        connected.add(shape)

    what = f"making a mesh of shape {shape}"
    opening.open_channel(channel, timeout, what)
    if shape not in connected:
        opening.run_collectively((channel, shape), what, channel.world_ranks, connect, timeout)
