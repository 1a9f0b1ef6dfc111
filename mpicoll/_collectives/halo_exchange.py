"""Ghost cells from the neighbours on a mesh."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

from mpicoll._arguments import flag
from mpicoll._arrays.adapters import LIST_TYPES, array_list, holds_arrays
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Arguments, Coalesced, Collective, Inputs
from mpicoll._calls.describing import common_fields
from mpicoll._calls.fill import Fill
from mpicoll._collectives.halo import (
    MODES,
    Halo,
    HaloMode,
    Width,
    check_geometry,
    options_text,
    resized,
)
from mpicoll._config import Config
from mpicoll._groups.mesh import MeshLike, as_mesh
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._hints import Array, ArrayT, Input, InputOfAnyDtype, LazyTensor, TorchTensor
from mpicoll._model.pattern import Flow, Messages, Movement, Shape, Spec
from mpicoll._model.quoting import shown

_CALL = "halo_exchange"


@overload
def halo_exchange(
    self: TorchTensor,
    width: Width,
    mesh: MeshLike,
    tag: str = "",
    *,
    fill: Any = 0,
    mode: HaloMode = "constant",
    axes: Sequence[int] | None = None,
    corners: bool = True,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def halo_exchange(
    self: Input[ArrayT],
    width: Width,
    mesh: MeshLike,
    tag: str = "",
    *,
    fill: Any = 0,
    mode: HaloMode = "constant",
    axes: Sequence[int] | None = None,
    corners: bool = True,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def halo_exchange(
    self: Input[Any],
    width: Width,
    mesh: MeshLike,
    tag: str = "",
    *,
    fill: Any = 0,
    mode: HaloMode = "constant",
    axes: Sequence[int] | None = None,
    corners: bool = True,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Surround this rank's block of a grid with ghost cells from its neighbours.

    The result is this rank's part of what `np.pad` would give for the whole array. All ranks of the
    mesh make the call, but only neighbours wait for each other.

    Parameters
    ----------
    self : array
        This rank's block, without ghost cells. The ranks' blocks may be uneven.
    width : int or tuple
        The number of ghost cells on each side. Give one number, or one for each mesh dimension.
        Each of those may be a pair for the low and the high side, as in `((1, 2), (0, 1))`.
    mesh : DeviceMesh or mpi4py.MPI.Cartcomm
        The grid of ranks that make the call. Ghost cells wrap around its periodic dimensions.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    fill : number, optional
        The value beyond an edge in the mode "constant". Without `out`, it also goes into the cells
        that "keep" or `corners=False` would leave alone.
    mode : {"constant", "edge", "reflect", "symmetric", "keep"}, optional
        What lies beyond an edge that does not wrap around. The first four are as in `np.pad`, and
        "keep" leaves those cells of `out` alone.
    axes : tuple of int, optional
        Mesh dimension d splits the array's axis `axes[d]`, which is axis d by default. Any other
        axes get no ghost cells.
    corners : bool, optional
        If False, nothing comes from diagonal neighbours, and those cells of `out` are left alone.
    out : array, optional
        An array to write the result into. If `self` is its interior, only the ghost cells are
        written, and you may go on using the interior before the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        The block with its ghost cells. Each split axis is longer by the widths of its two sides.

    Raises
    ------
    TypeError
        If `mesh` is not a mesh, or the input is a list of arrays.
    ValueError
        If `mode` is unknown, `width` does not fit the mesh, or the block is too thin.

    Notes
    -----
    Along an axis that several ranks share, no block may be thinner than the halo. For "reflect", a
    block at the edge must be thicker than the halo. An axis that one rank holds alone may be
    thinner, as when a 3-D code runs a flat case. Its cells then repeat as in `np.pad`, up to a
    limit of 59,049 copies of the block.

    Examples
    --------
    >>> ring = init_device_mesh("cpu", (2,), periodic=True)
    >>> u = np.arange(5) + 10 * rank
    >>> halo_exchange(u[1:-1], 1, ring, out=u).tolist()  # on rank 0
    [13, 1, 2, 3, 11]
    """
    if type(self) in LIST_TYPES and holds_arrays(self):
        raise TypeError(
            f"{_CALL}: the input is a list of arrays; use halo_exchange_coalesced for a list of "
            "fields, or np.stack(...) if the mesh is to split the list itself"
        )
    return entry.launch(_HALO, self, out, mesh, tag, config, width, mesh, axes, mode, corners, fill)


@overload
def halo_exchange_coalesced(
    self: Sequence[TorchTensor],
    width: Width,
    mesh: MeshLike,
    tag: str = "",
    *,
    fill: Any = 0,
    mode: HaloMode = "constant",
    axes: Sequence[int] | None = None,
    corners: bool = True,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> list[LazyTensor]: ...
@overload
def halo_exchange_coalesced(
    self: Sequence[InputOfAnyDtype[ArrayT]],
    width: Width,
    mesh: MeshLike,
    tag: str = "",
    *,
    fill: Any = 0,
    mode: HaloMode = "constant",
    axes: Sequence[int] | None = None,
    corners: bool = True,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> list[AsyncCollectiveTensor[ArrayT]]: ...
def halo_exchange_coalesced(
    self: Sequence[Input[Any]],
    width: Width,
    mesh: MeshLike,
    tag: str = "",
    *,
    fill: Any = 0,
    mode: HaloMode = "constant",
    axes: Sequence[int] | None = None,
    corners: bool = True,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> Sequence[AsyncCollectiveTensor]:
    """Do a `halo_exchange` of each field in a list, with one message for each neighbour.

    Inside `batch`, each field travels in messages of its own.

    Parameters
    ----------
    self : list of arrays
        This rank's block of each field, without ghost cells. The fields may differ in dtype.
    width : int or tuple
        The number of ghost cells on each side, as in `halo_exchange`.
    mesh : DeviceMesh or mpi4py.MPI.Cartcomm
        The grid of ranks that make the call. Ghost cells wrap around its periodic dimensions.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    fill : number, optional
        The value beyond an edge of any field, as in `halo_exchange`.
    mode : {"constant", "edge", "reflect", "symmetric", "keep"}, optional
        What lies beyond an edge that does not wrap around, as in `halo_exchange`.
    axes : tuple of int, optional
        Mesh dimension d splits the axis `axes[d]` of every field, which is axis d by default.
    corners : bool, optional
        If False, nothing comes from diagonal neighbours.
    out : list of arrays, optional
        An array to write each result into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    list of lazy arrays
        Each block with its ghost cells.

    Raises
    ------
    TypeError, ValueError
        As in `halo_exchange`, or if `self` is not a list of arrays.

    Examples
    --------
    >>> line = init_device_mesh("cpu", (2,))
    >>> fields = halo_exchange_coalesced([[rank], [0.5 + rank]], 1, line, mode="edge")
    >>> [x.tolist() for x in fields]  # on rank 0
    [[0, 0, 1], [0.5, 0.5, 1.5]]
    """
    arrays = Inputs(array_list(_COALESCED.name, "self", self))
    results: list[Any] = entry.launch(
        _COALESCED, arrays, out, mesh, tag, config, width, mesh, axes, mode, corners, fill
    )
    return results


def _check(
    call: str, width: Any, mesh: Any, axes: Any, mode: Any, corners: Any, fill: Any
) -> Arguments:
    geometry = check_geometry(call, width, as_mesh(call, mesh), axes)
    if not isinstance(mode, str) or mode.strip().lower() not in MODES:
        raise ValueError(
            f"{call}: mode={shown(mode)} is unknown; use one of {', '.join(MODES)}, "
            "or a periodic mesh to wrap around"
        )
    return *geometry, mode.strip().lower(), flag(call, "corners", corners), Fill.of(call, fill)


def _describe(spec: Spec, group: ProcessGroup, *arguments: Any) -> Movement:
    *geometry, mode, corners, fill = arguments
    halo = Halo(_CALL, spec.shape, False, group.rank(), *geometry)
    value, most_sides = fill.as_array(_CALL, spec.dtype), halo.most_sides(corners)
    sends: Messages = {}
    receives: Messages = {}
    fills, blanks = [], []
    # Corners go straight to diagonal neighbours. Passing them on would take a second round.
    for box, target, sides in halo.sources(mode):
        if sides <= most_sides:
            sends.setdefault(target, []).append(box)
    for box, source, sides in halo.ghosts(mode):
        if sides > most_sides or (source is None and mode == "keep"):
            blanks.append((value, box))
        elif source is None:
            fills.append((value, box))
        else:
            receives.setdefault(source, []).append(box)
    return Movement(
        **common_fields(_CALL, spec, group),
        agreed=f"{halo.text}{options_text(mode, corners)}, {spec.text(*halo.axes)}",
        local=f"block={spec.shape}",
        outputs=(Spec(halo.padded, spec.dtype),),
        fills=tuple(fills),
        blanks=tuple(blanks),
        uniform=False,
        flow=Flow.NEIGHBOURS,
        sends=sends,
        receives=receives,
    )


def _result_shape(shape: Shape, rank: int, size: int, *arguments: Any) -> Shape:
    return resized(shape, arguments[0], arguments[3], 1)


def _adjoint(shape: Shape, rank: int, size: int, *arguments: Any) -> Adjoint:
    padded = _result_shape(shape, rank, size, *arguments)
    return Adjoint("halo_reduce", ("sum", *arguments[:-1]), padded)


_HALO = Collective(_CALL, lambda *given: _check(_CALL, *given), _describe, _result_shape, _adjoint)
_COALESCED = Coalesced(
    f"{_CALL}_coalesced",
    _HALO,
    lambda count, *given: [_check(f"{_CALL}_coalesced", *given)] * count,
)
