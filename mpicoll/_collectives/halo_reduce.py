"""Folding ghost cells back onto the cells that they mirror."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

from mpicoll._arrays.adapters import LIST_TYPES, holds_arrays
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Arguments, OnHost
from mpicoll._calls.describing import common_fields
from mpicoll._calls.fill import Fill
from mpicoll._calls.reduce_op import ReduceOpLike, check_reducible, combining_op
from mpicoll._collectives.halo import Halo, Width, check_geometry, options_text, resized
from mpicoll._config import Config
from mpicoll._groups.mesh import MeshLike, as_mesh
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._hints import Array, ArrayT, Input, LazyTensor, TorchTensor
from mpicoll._model.pattern import Flow, Messages, Movement, Shape, Spec, whole

_CALL = "halo_reduce"


@overload
def halo_reduce(
    self: TorchTensor,
    width: Width,
    mesh: MeshLike,
    tag: str = "",
    *,
    reduceOp: ReduceOpLike = "sum",
    axes: Sequence[int] | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def halo_reduce(
    self: Input[ArrayT],
    width: Width,
    mesh: MeshLike,
    tag: str = "",
    *,
    reduceOp: ReduceOpLike = "sum",
    axes: Sequence[int] | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def halo_reduce(
    self: Input[Any],
    width: Width,
    mesh: MeshLike,
    tag: str = "",
    *,
    reduceOp: ReduceOpLike = "sum",
    axes: Sequence[int] | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Send ghost cells back to the ranks that own them, which combine them with their own cells.

    This is the reverse of `halo_exchange`, as needed after particles have deposited charge on a
    grid. Ghost cells beyond an edge that does not wrap around are dropped. The owner's value comes
    first and the ghost cells follow by rank, so every run gives the same bits.

    Parameters
    ----------
    self : array
        This rank's block, including its ghost cells.
    width : int or tuple
        The number of ghost cells on each side, as in `halo_exchange`.
    mesh : DeviceMesh or mpi4py.MPI.Cartcomm
        The grid of ranks that make the call. Ghost cells wrap around its periodic dimensions.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    reduceOp : str or ReduceOp, optional
        How values are combined. It may be any `ReduceOp` except "avg" and `PREMUL_SUM`.
    axes : tuple of int, optional
        Mesh dimension d splits the array's axis `axes[d]`, which is axis d by default.
    out : array, optional
        An array to write the result into. If it is the interior of `self`, only the cells near its
        edges are touched.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        The block without its ghost cells. Each split axis is shorter by the widths of its two
        sides.

    Raises
    ------
    TypeError
        If `mesh` is not a mesh, or the op cannot reduce the input's dtype.
    ValueError
        If `width` does not fit the mesh, the block is too thin, or the op is not offered here.

    Examples
    --------
    >>> ring = init_device_mesh("cpu", (2,), periodic=True)
    >>> halo_reduce([1, 0, 0, 0, 2], 1, ring).tolist()
    [2, 0, 1]
    """
    if type(self) in LIST_TYPES and holds_arrays(self):
        raise TypeError(
            f"{_CALL}: the input is a list of arrays; pass np.stack(fields, axis=-1) to fold "
            "several fields in one call, or np.stack(...) if the mesh is to split the list itself"
        )
    return entry.launch(_HALO_REDUCE, self, out, mesh, tag, config, reduceOp, width, mesh, axes)


def _check(op: Any, width: Any, mesh: Any, axes: Any) -> Arguments:
    """The last two are the `mode` and `corners` of the `halo_exchange` whose adjoint it is."""
    own_op = combining_op(_CALL, op)
    return own_op, *check_geometry(_CALL, width, as_mesh(_CALL, mesh), axes), "constant", True


def _describe(spec: Spec, group: ProcessGroup, op: str, *arguments: Any) -> Movement:
    *geometry, mode, corners = arguments
    check_reducible(_CALL, op, spec.dtype)
    halo = Halo(_CALL, spec.shape, True, group.rank(), *geometry)
    sends: Messages = {}
    receives: Messages = {}
    for box, owner, sides in halo.ghosts(mode):
        if not sides:
            interior = box
        elif owner is not None and sides <= halo.most_sides(corners):
            sends.setdefault(owner, []).append(box)
    for box, holder, sides in halo.sources(mode):
        if 0 < sides <= halo.most_sides(corners):
            receives.setdefault(holder, []).append(box)
    return Movement(
        **common_fields(_CALL, spec, group),
        agreed=f"{op}, {halo.text}{options_text(mode, corners)}, {spec.text(*halo.axes)}",
        local=f"block={spec.shape}",
        outputs=(Spec(halo.interior, spec.dtype),),
        uniform=False,
        flow=Flow.NEIGHBOURS,
        sends=sends,
        receives=receives,
        op=op,
        initial=((interior, whole(halo.interior)),),
    )


def _result_shape(shape: Shape, rank: int, size: int, *arguments: Any) -> Shape:
    return resized(shape, arguments[1], arguments[4], -1)


def _adjoint(shape: Shape, rank: int, size: int, op: str, *arguments: Any) -> Adjoint | None:
    if op != "sum":
        return None
    interior = _result_shape(shape, rank, size, op, *arguments)
    return Adjoint("halo_exchange", (*arguments, Fill.of(_CALL, 0)), interior)


_HALO_REDUCE = OnHost(_CALL, _check, _describe, _result_shape, _adjoint, reduces=True)
