"""Meshes: ranks on a grid, with a group along each dimension."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from mpicoll import _mpi
from mpicoll._arguments import entries, integer, integers
from mpicoll._groups import blocks, cartesian, communicators, habits
from mpicoll._groups.process_group import (
    OF_WORLD,
    WORLD,
    Family,
    ProcessGroup,
    callers_comm,
    checked_ranks,
)
from mpicoll._groups.resolve import Grid, GroupLike, converted, converters, resolve_group
from mpicoll._hints import TorchMesh
from mpicoll._model.pattern import Shape
from mpicoll._model.quoting import clipped, shown
from mpicoll._mpi import MPI

Dimension = int | str
_MOST_DIMENSIONS = 64  # NumPy's limit


class DeviceMesh(Grid):
    """Ranks arranged on a grid, with a group along each dimension.

    `init_device_mesh` makes the usual meshes. Call this class to place the ranks yourself. All
    ranks of the mesh make it together, and wait for each other. Other ranks may make it too, and
    get a mesh whose `get_coordinate()` is None.

    As a `group`, a mesh means all its ranks in row-major order, and `(mesh, "row")` means the line
    through this rank along one dimension. `mesh["row"]` and `mesh["z", "x"]` give the sub-mesh
    through this rank, for which the names must be in the mesh's order.

    Parameters
    ----------
    device_type : {"cpu", "cuda"}
        A label, as in PyTorch. The arrays that you pass decide where the data lives.
    ranks : nested lists of int
        The world rank at each position of the grid, which may have up to 64 dimensions.
    mesh_dim_names : tuple of str, optional
        A different name for each dimension.
    periodic : bool or tuple of bool, optional
        Whether halos and `shift` wrap around. Give one flag, or one for each dimension.

    Raises
    ------
    TypeError, ValueError
        If `ranks` is not a regular grid of different world ranks, or the names or flags do not fit
        its dimensions.
    CollectiveMismatch
        On all members, if their meshes differ in shape, order, names or `periodic`.

    Notes
    -----
    Meshes that were built alike are equal. A mesh can be pickled as a `ProcessGroup` can, and then
    has the coordinate of the rank that loads it. `with mesh:` is allowed, and does nothing.

    Examples
    --------
    >>> mesh = DeviceMesh("cpu", [[1], [0]], mesh_dim_names=("row", "col"))
    >>> all_gather_single([rank], 0, (mesh, "row")).tolist()
    [1, 0]
    """

    __module__ = "mpicoll"

    def __init__(
        self,
        device_type: str,
        ranks: Any,
        *,
        mesh_dim_names: Sequence[str] | None = None,
        periodic: bool | Sequence[bool] = False,
    ) -> None:
        grid = _checked_grid("DeviceMesh", ranks)
        self._describe("DeviceMesh", device_type, grid, mesh_dim_names, periodic)
        self._connect()

    def _describe(
        self,
        call: str,
        device_type: str,
        grid: np.ndarray,
        names: Any,
        periodic: Any,
        family: Family = OF_WORLD,
    ) -> None:
        if device_type not in ("cpu", "cuda"):
            raise ValueError(f"{call}: device_type={shown(device_type)} must be 'cpu' or 'cuda'")
        members = tuple(grid.astype(int).ravel().tolist())
        self._device_type, self._ranks = device_type, grid.astype(np.int32)
        self._ranks.flags.writeable = False
        self._names = _checked_names(call, names, grid.ndim)
        self._periodic = _checked_flags(call, periodic, grid.ndim)
        self._family = family
        self._whole = family.group(members, self._periodic == (True,))
        self._coordinate: tuple[int, ...] | None = None
        self._groups: list[ProcessGroup] = []
        self._neighbours: list[int] | None = None
        self._parts: dict[tuple[str, ...], DeviceMesh] = {}
        if self._whole.rank() >= 0:
            self._coordinate = tuple(map(int, np.unravel_index(self._whole.rank(), grid.shape)))
            self._groups = [
                family.group(tuple(self._through_here([axis]).tolist()), wraps)
                for axis, wraps in enumerate(self._periodic)
            ]
        self._use_groups(self._whole, self._groups)

    def _connect(self) -> None:
        if self._coordinate is not None:
            cartesian.connect_mesh(
                self._whole, self._groups, self.shape, self._periodic, self._names
            )

    def _through_here(self, axes: Sequence[int]) -> np.ndarray:
        here = enumerate(self._position("DeviceMesh"))
        return self._ranks[tuple(slice(None) if axis in axes else at for axis, at in here)]

    def _position(self, call: str) -> tuple[int, ...]:
        if self._coordinate is None:
            raise ValueError(
                f"{call}: rank {WORLD.rank()} is not in {clipped(repr(self))}; "
                "check that get_coordinate() is not None"
            )
        return self._coordinate

    def _axis(self, call: str, argument: str, dim: Any) -> int:
        if dim is None and self.ndim == 1:
            return 0
        if dim is None:
            raise ValueError(
                f"{call}: {argument} is needed, as the mesh has {self.ndim} dimensions"
            )
        if isinstance(dim, str):
            if dim not in (self._names or ()):
                raise ValueError(
                    f"{call}: {argument}, {shown(dim)}, is not among mesh_dim_names={self._names}"
                )
            return (self._names or ()).index(dim)
        axis = integer(call, argument, dim)
        if not -self.ndim <= axis < self.ndim:
            raise IndexError(
                f"{call}: {argument}, {axis}, must be from {-self.ndim} to {self.ndim - 1}"
            )
        return axis % self.ndim

    def _group_along(self, call: str, argument: str, dim: Any) -> ProcessGroup:
        axis = self._axis(call, argument, dim)
        self._position(call)
        return self._groups[axis]

    @classmethod
    def from_group(
        cls, group: GroupLike, device_type: str, *, mesh_dim_names: Sequence[str] | None = None
    ) -> DeviceMesh:
        """Make a one-dimensional mesh from an existing group, without communicating.

        Parameters
        ----------
        group : group
            The ranks of the mesh, in any form that `ProcessGroup` lists.
        device_type : {"cpu", "cuda"}
            A label, as in PyTorch.
        mesh_dim_names : tuple of str, optional
            One name, for the only dimension.

        Returns
        -------
        DeviceMesh
            Its shape is `(group.size(),)`.

        Raises
        ------
        ValueError
            If this rank is not a member of the group.

        Examples
        --------
        >>> DeviceMesh.from_group(WORLD, "cpu").shape
        (2,)
        """
        call, mesh = "DeviceMesh.from_group", cls.__new__(cls)
        own = resolve_group(call, group)
        ranks = np.array(own._channel.world_ranks)
        mesh._describe(call, device_type, ranks, mesh_dim_names, own._periodic)
        mesh._use_groups(own, [own])
        return mesh

    @property
    def device_type(self) -> str:
        """The label that the mesh was made with, "cpu" or "cuda"."""
        return self._device_type

    @property
    def mesh(self) -> np.ndarray:
        """The world ranks, as a read-only int32 array of the mesh's shape.

        A process of another world, such as a spawned one, has a negative number.
        """
        return self._ranks

    @property
    def mesh_dim_names(self) -> tuple[str, ...] | None:
        """The name of each dimension, or None if they have no names."""
        return self._names

    @property
    def periodic(self) -> tuple[bool, ...]:
        """For each dimension, whether it wraps around."""
        return self._periodic

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of ranks along each dimension."""
        return self._ranks.shape

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return self._ranks.ndim

    @property
    def comm(self) -> MPI.Cartcomm:
        """A Cartesian mpi4py communicator for your own use, which you may free.

        All members must make the first access together, since it waits for them.

        Examples
        --------
        >>> init_device_mesh("cpu", (1, 2), periodic=(False, True)).comm.periods
        [0, 1]
        """
        grid: MPI.Cartcomm = callers_comm(self._whole, self.shape, self._periodic)
        return grid

    def neighbours(self) -> list[int]:
        """List the other ranks that touch this one, including those at its corners.

        Returns
        -------
        list of int
            Their ranks within the mesh, sorted and each once, as `exchange` takes them.

        Raises
        ------
        ValueError
            If this rank is outside the mesh.

        Examples
        --------
        >>> init_device_mesh("cpu", (2,), periodic=True).neighbours()  # on rank 0
        [1]
        """
        if self._neighbours is None:
            here, steps = (
                self._position("neighbours"),
                [(-1, 0, 1) if n > 1 else (0,) for n in self.shape],
            )
            near = {
                neighbour(here, x, self.shape, self._periodic) for x in itertools.product(*steps)
            }
            self._neighbours = sorted(x for x in near if x is not None and x != self._whole.rank())
        return list(self._neighbours)

    @habits.not_a_number
    def size(self, mesh_dim: Dimension | None = None) -> int:
        """Return the number of ranks along one dimension, or in the whole mesh.

        Parameters
        ----------
        mesh_dim : int or str, optional
            The index or name of a dimension. Leave it out to count all ranks.

        Returns
        -------
        int
            The number of ranks.

        Raises
        ------
        ValueError, IndexError
            If the mesh has no such dimension.

        Examples
        --------
        >>> mesh = init_device_mesh("cpu", (1, 2))
        >>> mesh.size(), mesh.size(0)
        (2, 1)
        """
        if mesh_dim is None:
            return self._ranks.size
        return self.shape[self._axis("size", "mesh_dim", mesh_dim)]

    def get_rank(self) -> int:
        """Return this process's world rank."""
        return WORLD._channel.rank

    def get_coordinate(self) -> tuple[int, ...] | None:
        """Return this rank's position along each dimension, or None if it is outside the mesh."""
        return self._coordinate

    def get_local_rank(self, mesh_dim: Dimension | None = None) -> int:
        """Return this rank's position along one dimension.

        Parameters
        ----------
        mesh_dim : int or str, optional
            The index or name of a dimension. You may leave it out on a one-dimensional mesh.

        Returns
        -------
        int
            Its rank within `get_group(mesh_dim)`.

        Raises
        ------
        ValueError, IndexError
            If the mesh has no such dimension, or this rank is outside the mesh.

        Examples
        --------
        >>> init_device_mesh("cpu", (1, 2)).get_local_rank(1) == rank
        True
        """
        return self._group_along("get_local_rank", "mesh_dim", mesh_dim)._channel.rank

    def get_group(self, mesh_dim: Dimension | None = None) -> ProcessGroup:
        """Return the group of the ranks in line with this one along one dimension.

        Parameters
        ----------
        mesh_dim : int or str, optional
            The index or name of a dimension. You may leave it out on a one-dimensional mesh.

        Returns
        -------
        ProcessGroup
            The ranks whose positions differ from this rank's only along that dimension.

        Raises
        ------
        ValueError, IndexError
            If the mesh has no such dimension, or this rank is outside the mesh.

        Examples
        --------
        >>> init_device_mesh("cpu", (1, 2), mesh_dim_names=("row", "col")).get_group("col").size()
        2
        """
        return self._group_along("get_group", "mesh_dim", mesh_dim)

    def get_all_groups(self) -> list[ProcessGroup]:
        """Return a list with `get_group` of each dimension."""
        self._position("get_all_groups")
        return list(self._groups)

    def block(
        self, shape: Sequence[int] | int, axes: Sequence[int] | int | None = None
    ) -> tuple[slice, ...]:
        """Return the slices that select this rank's block of a global array.

        Each split axis is cut as `np.array_split` cuts it.

        Parameters
        ----------
        shape : tuple of int
            The shape of the whole array.
        axes : tuple of int, optional
            Mesh dimension d splits the array's axis `axes[d]`, which is axis d by default. Any
            other axes stay whole.

        Returns
        -------
        tuple of slice
            A slice with a start and a stop for every axis, as `BoxMap` takes them.

        Raises
        ------
        ValueError, IndexError
            If `axes` does not name a different axis of `shape` for each mesh dimension.

        Examples
        --------
        >>> init_device_mesh("cpu", (2,)).block((4, 5), axes=(1,))  # on rank 0
        (slice(0, 4, None), slice(0, 3, None))
        """
        self._position("block")
        return blocks.block_of(shape, axes, self.ndim, self.block_slice)

    def block_slice(self, n: int, dim: Dimension | None = None) -> slice:
        """Return this rank's share of `n` items, cut as `np.array_split` cuts them.

        Parameters
        ----------
        n : int
            The number of items in all.
        dim : int or str, optional
            The dimension whose ranks share them. You may leave it out on a one-dimensional mesh.

        Returns
        -------
        slice
            The start and the stop of this rank's items.

        Raises
        ------
        ValueError, IndexError
            If `n` is negative, the mesh has no such dimension, or this rank is outside the mesh.

        Examples
        --------
        >>> init_device_mesh("cpu", (2,)).block_slice(5, 0)  # on rank 0
        slice(0, 3, None)
        """
        lengths = self._block_sizes("block_slice", n, dim)
        start = sum(lengths[: self.get_local_rank(dim)])
        return slice(start, start + lengths[self.get_local_rank(dim)])

    def block_sizes(self, n: int, dim: Dimension | None = None) -> list[int]:
        """Return the length of every rank's `block_slice`.

        Parameters
        ----------
        n : int
            The number of items in all.
        dim : int or str, optional
            The dimension whose ranks share them. You may leave it out on a one-dimensional mesh.

        Returns
        -------
        list of int
            A length for each rank along the dimension, as the arguments `sizes`, `split_sizes` and
            `concat_sizes` take them.

        Raises
        ------
        ValueError, IndexError
            If `n` is negative, the mesh has no such dimension, or this rank is outside the mesh.

        Examples
        --------
        >>> init_device_mesh("cpu", (2,)).block_sizes(5, 0)
        [3, 2]
        """
        return self._block_sizes("block_sizes", n, dim)

    def _block_sizes(self, call: str, n: int, dim: Dimension | None) -> list[int]:
        items, ranks = integer(call, "n", n), self._group_along(call, "dim", dim).size()
        if items < 0:
            raise ValueError(f"{call}: n={items} must be zero or more")
        share, extra = divmod(items, ranks)
        return [share + 1] * extra + [share] * (ranks - extra)

    def __getitem__(self, names: str | tuple[str, ...]) -> DeviceMesh:
        """The sub-mesh through this rank. Nothing is communicated."""
        return sub_mesh(self, names)

    def _sub_mesh(self, names: str | tuple[str, ...]) -> DeviceMesh:
        wanted, known = names if isinstance(names, tuple) else (names,), self._names or ()
        if not wanted or wanted != tuple(name for name in known if name in wanted):
            raise KeyError(
                f"{shown(names)} must be names from mesh_dim_names={self._names}, in that order"
            )
        if wanted == known:
            return self
        if wanted in self._parts:
            return self._parts[wanted]
        axes, part = [known.index(name) for name in wanted], type(self).__new__(type(self))
        periodic = [self._periodic[axis] for axis in axes]
        ranks = self._through_here(axes)
        part._describe("DeviceMesh", self._device_type, ranks, wanted, periodic, self._family)
        return self._parts.setdefault(wanted, part)

    def _use_groups(self, whole: ProcessGroup, groups: list[ProcessGroup]) -> None:
        self._whole, self._groups = whole, groups
        key = repr((self._identity(), whole, groups))
        self._key = whole._dependents.setdefault(key, key)

    def _identity(self) -> tuple[Any, ...]:
        return self._device_type, self.shape, self._ranks.tobytes(), self._names, self._periodic

    def __eq__(self, other: object) -> bool:
        if _mpi.is_imported() and isinstance(other, MPI.Comm):
            return other == MPI.COMM_NULL and self._coordinate is None
        return isinstance(other, DeviceMesh) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __dir__(self) -> list[str]:
        """A debugger reads whatever is listed, and `comm` would wait for the other ranks."""
        return sorted({*super().__dir__()} - {"comm", "_numba_type_", *habits.ON_MESHES})

    def __copy__(self) -> DeviceMesh:
        return self

    def __deepcopy__(self, memo: Any) -> DeviceMesh:
        return self

    def __enter__(self) -> DeviceMesh:
        """Allowed as in PyTorch, whose functional collectives also ignore the current mesh."""
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __repr__(self) -> str:
        names = f", mesh_dim_names={self._names}" if self._names else ""
        periodic = f", periodic={self._periodic}" if any(self._periodic) else ""
        return f"DeviceMesh({self._device_type!r}, {self._ranks.tolist()}{names}{periodic})"


habits.add_advice(DeviceMesh, habits.ON_MESHES)

MeshLike: TypeAlias = "DeviceMesh | MPI.Cartcomm | TorchMesh"


def sub_mesh(mesh: DeviceMesh, names: str | tuple[str, ...]) -> DeviceMesh:
    """A function, because torch.compile guards on a function's arguments but not on `self`."""
    return mesh._sub_mesh(names)


def _of_cartesian(value: Any) -> Any:
    """A Cartesian communicator as a mesh. The groups along its dimensions open at first use."""
    if not (_mpi.is_imported() and isinstance(value, MPI.Comm)):
        return value
    if value == MPI.COMM_NULL or value.topology != MPI.CART or not MPI.Cartcomm(value).ndim:
        return value
    whole = communicators.group_of_communicator("mesh", value)
    if whole not in communicators.meshes:
        (shape, periods, _), mesh = MPI.Cartcomm(value).Get_topo(), DeviceMesh.__new__(DeviceMesh)
        ranks = np.reshape(whole._channel.world_ranks, shape)
        family = Family(f"{whole.group_name}/", whole, MPI.Intracomm(value))
        mesh._describe("mesh", "cpu", ranks, None, periods, family)
        mesh._use_groups(whole, [whole] if mesh.ndim == 1 else mesh._groups)
        communicators.meshes[whole] = mesh
    return communicators.meshes[whole]


converters.append(_of_cartesian)


def as_mesh(call: str, given: Any) -> DeviceMesh:
    mesh = given if isinstance(given, DeviceMesh) else converted(given)
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"{call}: mesh={shown(given)} must be a DeviceMesh or a Cartesian communicator; "
            "see init_device_mesh"
        )
    return mesh


def neighbour(here: Shape, step: Shape, grid: Shape, periodic: tuple[bool, ...]) -> int | None:
    """The group rank at `here + step`, or None beyond the edge."""
    rank = 0
    for at, move, extent, wraps in zip(here, step, grid, periodic, strict=True):
        if not wraps and not 0 <= at + move < extent:
            return None
        rank = rank * extent + (at + move) % extent
    return rank


def _checked_grid(call: str, ranks: Any) -> np.ndarray:
    _check_extent(call, ranks)
    try:
        grid = np.array(ranks, ndmin=1)
    except ValueError:
        raise ValueError(f"{call}: ranks={shown(ranks)} must be rows of equal length") from None
    checked_ranks(call, "ranks", grid.ravel().tolist())
    return grid


def _check_extent(call: str, ranks: Any, depth: int = 0) -> None:
    """NumPy would spell out a range of any length."""
    if isinstance(ranks, list | tuple | range) or bool(getattr(ranks, "ndim", False)):
        if depth == _MOST_DIMENSIONS:
            raise ValueError(f"{call}: ranks must have at most {_MOST_DIMENSIONS} dimensions")
        for row in entries(call, "ranks", ranks):
            _check_extent(call, row, depth + 1)


def _checked_names(call: str, names: Any, ndim: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{call}: mesh_dim_names={shown(names)} must be a tuple of strings")
    if not len(set(names)) == len(names) == ndim:
        raise ValueError(f"{call}: mesh_dim_names={shown(names)} must be {ndim} different names")
    return tuple(names)


def _checked_flags(call: str, periodic: Any, ndim: int) -> tuple[bool, ...]:
    flags = periodic if isinstance(periodic, list | tuple | np.ndarray) else (periodic,) * ndim
    if not all(flag in (True, False) for flag in flags):
        raise TypeError(
            f"{call}: periodic={shown(periodic)} must be True, False, or a tuple of them"
        )
    if len(flags) != ndim:
        raise ValueError(f"{call}: periodic={shown(periodic)} must be one flag, or {ndim} of them")
    return tuple(map(operator.truth, flags))


def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    *,
    mesh_dim_names: Sequence[str] | None = None,
    periodic: bool | Sequence[bool] = False,
    comm: MPI.Comm | None = None,
) -> DeviceMesh:
    """Arrange the ranks on a grid, in row-major order.

    All ranks of the mesh make the call, and wait for each other.

    Parameters
    ----------
    device_type : {"cpu", "cuda"}
        A label, as in PyTorch. The arrays that you pass decide where the data lives.
    mesh_shape : tuple of int
        The number of ranks along each of up to 64 dimensions. Entries of -1 share out the remaining
        ranks as evenly as possible, as `MPI.Compute_dims` does. A mesh that is smaller than the
        world takes its first ranks.
    mesh_dim_names : tuple of str, optional
        A different name for each dimension.
    periodic : bool or tuple of bool, optional
        Whether halos and `shift` wrap around. Give one flag, or one for each dimension.
    comm : mpi4py.MPI.Intracomm, optional
        The communicator whose ranks to arrange, in place of the world. If it includes spawned
        ranks, all its ranks must make the call.

    Returns
    -------
    DeviceMesh
        The mesh. On a rank outside it, `get_coordinate()` is None.

    Raises
    ------
    ValueError
        If the shape does not fit the number of ranks, or the names or flags do not fit the shape.
    CollectiveMismatch
        On all members, if their meshes differ in shape, names or `periodic`.

    Notes
    -----
    The ranks are never reordered. If the launcher places consecutive ranks on one node, the last
    dimension therefore tends to stay within a node, where communication is fastest.

    Examples
    --------
    >>> init_device_mesh("cpu", (-1, -1), mesh_dim_names=("row", "col")).shape
    (2, 1)
    """
    call = "init_device_mesh"
    shape = integers(call, "mesh_shape", mesh_shape)
    if len(shape) > _MOST_DIMENSIONS:
        raise ValueError(f"{call}: mesh_shape must have at most {_MOST_DIMENSIONS} dimensions")
    if not shape or any(extent < 1 and extent != -1 for extent in shape):
        raise ValueError(
            f"{call}: mesh_shape={shown(shape)} must hold positive sizes, or -1 to fill in"
        )
    ranks, family = WORLD._channel.world_ranks, OF_WORLD
    if comm is not None:
        comm = communicators.check_communicator(call, "comm", comm)
        ranks, family = communicators.world_ranks_of(comm), communicators.family_of(call, comm)
    fixed = math.prod(extent for extent in shape if extent != -1)
    if fixed > len(ranks) or (-1 in shape and len(ranks) % fixed):
        raise ValueError(
            f"{call}: mesh_shape={shown(shape)} does not fit {len(ranks)} ranks; "
            f"change it, or start {'a multiple of ' * (-1 in shape)}{shown(fixed)} ranks"
        )
    if -1 in shape:
        shape = tuple(MPI.Compute_dims(len(ranks), [max(extent, 0) for extent in shape]))
    mesh = DeviceMesh.__new__(DeviceMesh)
    grid = np.reshape(ranks[: math.prod(shape)], shape)
    mesh._describe(call, device_type, grid, mesh_dim_names, periodic, family)
    mesh._connect()
    return mesh
