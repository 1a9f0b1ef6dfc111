"""Ghost cells from the neighbours on a mesh."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arguments import integer, integers
from mpicoll._calls import entry
from mpicoll._calls.collective import Arguments, Collective
from mpicoll._calls.describing import common_fields
from mpicoll._calls.fill import Fill
from mpicoll._config import Config
from mpicoll._groups.mesh import DeviceMesh, neighbour
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import converted
from mpicoll._model.pattern import Box, Flow, Messages, Movement, Shape, Spec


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
    return entry.launch(_HALO, self, None, mesh, tag, config, width, mesh, fill)


def _check(width: Any, mesh: Any, fill: Any) -> Arguments:
    call = "halo_exchange"
    if not isinstance(mesh, DeviceMesh) and not isinstance(mesh := converted(mesh), DeviceMesh):
        raise TypeError(f"{call}: mesh={mesh!r} must be a DeviceMesh; see init_device_mesh")
    if type(width) is int or not (isinstance(width, list | tuple) or np.ndim(width)):
        widths = (integer(call, "width", width),) * mesh.ndim
    else:
        widths = integers(call, "width", width)
    return widths, mesh.shape, mesh.periodic, Fill.of(call, fill)


def _describe(
    spec: Spec,
    group: ProcessGroup,
    widths: Shape,
    grid: Shape,
    periodic: tuple[bool, ...],
    fill: Fill,
) -> Movement:
    _check_halo(spec.shape, widths, len(grid))
    value = fill.as_array("halo_exchange", spec.dtype)
    here = tuple(map(int, np.unravel_index(group.rank(), tuple(map(int, grid)))))
    margins = widths + (0,) * (len(spec.shape) - len(grid))
    sends: Messages = {}
    receives: Messages = {}
    fills = []
    # Corners go straight to diagonal neighbours. Passing them on would need the peers' Python.
    for step in itertools.product(*[(-1, 0, 1) if width else (0,) for width in widths]):
        edge, ghost = _edge_and_ghost(spec.shape, margins, step)
        if (target := neighbour(here, step, grid, periodic)) is not None:
            sends.setdefault(target, []).append(edge)
        if (source := neighbour(here, tuple(-move for move in step), grid, periodic)) is None:
            fills.append((value, ghost))
        else:
            receives.setdefault(source, []).append(ghost)
    padded = tuple(n + 2 * margin for n, margin in zip(spec.shape, margins, strict=True))
    layout = spec.text(*range(len(grid)))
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


def _result_shape(shape: Shape, rank: int, size: int, widths: Shape, *_: Any) -> Shape:
    return (
        *[n + 2 * width for n, width in zip(shape, widths, strict=False)],
        *shape[len(widths) :],
    )


_HALO = Collective("halo_exchange", _check, _describe, _result_shape, adjoint=None)
