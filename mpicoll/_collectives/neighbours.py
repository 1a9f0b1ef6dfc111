"""Messages between a few ranks: permute_tensor, shift and halo_exchange."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arguments import integer, integers
from mpicoll._calls.fill import Fill
from mpicoll._calls.launch import launch
from mpicoll._calls.request import common_fields, shape_text
from mpicoll._config import Config
from mpicoll._groups.mesh import DeviceMesh
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, converted
from mpicoll._model.pattern import Box, Flow, Messages, Movement, Shape, Spec, whole


def permute_tensor(
    self: Any,
    src_dst: Sequence[int],
    group: GroupLike,
    tag: str = "",
    *,
    config: Config | None = None,
) -> Any:
    """Send the array of group rank m to group rank `src_dst[m]`. All have the same shape.

    >>> permute_tensor([rank], [1, 0], WORLD).tolist()  # on rank 0
    [1]
    """
    arguments = (integers("permute_tensor", "src_dst", src_dst),)
    return launch(describe_permute_tensor, self, arguments, group, tag, config)


def describe_permute_tensor(spec: Spec, group: ProcessGroup, src_dst: tuple[int, ...]) -> Movement:
    if sorted(src_dst) != list(range(group.size())):
        raise ValueError(
            f"permute_tensor: src_dst={list(src_dst)} must list each group rank "
            f"from 0 to {group.size() - 1} once"
        )
    return Movement(
        **common_fields("permute_tensor", spec, group),
        agreed=f"src_dst={list(src_dst)}, {spec}",
        outputs=(spec,),
        flow=Flow.FEW_TO_FEW,
        sends={src_dst[group.rank()]: [whole(spec.shape)]},
        receives={src_dst.index(group.rank()): [whole(spec.shape)]},
    )


def shift(
    self: Any,
    offset: int,
    group: GroupLike,
    tag: str = "",
    *,
    fill: Any = 0,
    config: Config | None = None,
) -> Any:
    """The array of the rank `offset` places before this one. All have the same shape.

    It wraps around on a periodic mesh dimension. Elsewhere, ranks at the edge get `fill`.

    >>> all_gather_single(shift([rank + 1], 1, WORLD, fill=-1), 0, WORLD).tolist()
    [-1, 1]
    """
    arguments = (integer("shift", "offset", offset), Fill.of("shift", fill))
    return launch(describe_shift, self, arguments, group, tag, config)


def describe_shift(spec: Spec, group: ProcessGroup, offset: int, fill: Fill) -> Movement:
    box, value = whole(spec.shape), fill.as_array("shift", spec.dtype)
    source, target = (
        _neighbour((group.rank(),), (step,), (group.size(),), (group._periodic,))
        for step in (-offset, offset)
    )
    return Movement(
        **common_fields("shift", spec, group),
        agreed=f"offset={offset}, periodic={group._periodic}, {spec}",
        outputs=(spec,),
        fills=((value, box),) if source is None else (),
        flow=Flow.FEW_TO_FEW,
        sends={} if target is None else {target: [box]},
        receives={} if source is None else {source: [box]},
    )


def _neighbour(here: Shape, step: Shape, grid: Shape, periodic: tuple[bool, ...]) -> int | None:
    """The group rank at `here + step`, or None beyond the edge."""
    rank = 0
    for at, move, extent, wraps in zip(here, step, grid, periodic, strict=True):
        if not wraps and not 0 <= at + move < extent:
            return None
        rank = rank * extent + (at + move) % extent
    return rank


def halo_exchange(
    self: Any,
    width: int | Sequence[int],
    mesh: DeviceMesh,
    tag: str = "",
    *,
    fill: Any = 0,
    config: Config | None = None,
) -> Any:
    """This rank's block with `width` ghost cells on each side, corners included.

    Mesh dimension d splits array axis d, which grows by twice its width. Further axes are
    carried along. Blocks may be uneven, but not thinner than the halo. Ghost cells wrap around
    on a periodic dimension, and beyond any other edge they hold `fill`.

    >>> ring = init_device_mesh("cpu", (2,), periodic=True)
    >>> halo_exchange(np.arange(3) + 3 * rank, 1, ring).tolist()  # on rank 0
    [5, 0, 1, 2, 3]
    """
    call = "halo_exchange"
    if not isinstance(mesh, DeviceMesh) and not isinstance(mesh := converted(mesh), DeviceMesh):
        raise TypeError(f"{call}: mesh={mesh!r} must be a DeviceMesh; see init_device_mesh")
    if type(width) is int or not np.ndim(width):
        widths = (integer(call, "width", width),) * mesh.ndim
    else:
        widths = integers(call, "width", width)
    arguments = (widths, mesh.shape, mesh.periodic, Fill.of(call, fill))
    return launch(describe_halo_exchange, self, arguments, mesh._whole, tag, config)


def describe_halo_exchange(
    spec: Spec,
    group: ProcessGroup,
    widths: Shape,
    grid: Shape,
    periodic: tuple[bool, ...],
    fill: Fill,
) -> Movement:
    _check_halo(spec.shape, widths, len(grid))
    value = fill.as_array("halo_exchange", spec.dtype)
    here = tuple(map(int, np.unravel_index(group.rank(), grid)))
    margins = widths + (0,) * (len(spec.shape) - len(grid))
    sends: Messages = {}
    receives: Messages = {}
    fills = []
    # Corners go straight to diagonal neighbours. Passing them on would need the peers' Python.
    for step in itertools.product(*[(-1, 0, 1) if width else (0,) for width in widths]):
        edge, ghost = _edge_and_ghost(spec.shape, margins, step)
        if (target := _neighbour(here, step, grid, periodic)) is not None:
            sends.setdefault(target, []).append(edge)
        if (source := _neighbour(here, tuple(-move for move in step), grid, periodic)) is None:
            fills.append((value, ghost))
        else:
            receives.setdefault(source, []).append(ghost)
    padded = tuple(n + 2 * margin for n, margin in zip(spec.shape, margins, strict=True))
    layout = shape_text(spec, *range(len(grid)))
    return Movement(
        **common_fields("halo_exchange", spec, group),
        agreed=f"width={widths}, mesh={grid}, periodic={periodic}, {layout}",
        local=f"block={spec.shape}",
        outputs=(Spec(padded, spec.dtype),),
        fills=tuple(fills),
        uniform=False,
        flow=Flow.NEIGHBOURS,
        sends=sends,
        receives=receives,
    )


def _edge_and_ghost(shape: Shape, margins: Shape, step: Shape) -> tuple[Box, Box]:
    """What travels in the direction `step`: the cells that leave, and where the like arrive."""
    edge, ghost, extents = [], [], []
    for n, margin, move in itertools.zip_longest(shape, margins, step, fillvalue=0):
        edge.append(n - margin if move > 0 else 0)
        ghost.append({1: 0, 0: margin, -1: n + margin}[move])
        extents.append(margin if move else n)
    return Box(0, tuple(edge), tuple(extents)), Box(0, tuple(ghost), tuple(extents))


def _check_halo(shape: Shape, widths: Shape, mesh_ndim: int) -> None:
    if len(widths) != mesh_ndim or min(widths) < 0:
        raise ValueError(
            f"halo_exchange: width={widths} must be one number of 0 or more, "
            f"or one for each of the mesh's {mesh_ndim} dimensions"
        )
    if len(shape) < mesh_ndim:
        raise ValueError(
            f"halo_exchange: the input has shape {shape}, but needs an axis "
            f"for each of the mesh's {mesh_ndim} dimensions"
        )
    for axis, width in enumerate(widths):
        if width > shape[axis]:
            raise ValueError(
                f"halo_exchange: width={width} is wider than this rank's block, which has length "
                f"{shape[axis]} along axis {axis}; use a narrower halo or fewer ranks there"
            )
