"""Which box of a distributed array each rank holds, and which it wants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from mpicoll._calls.batch import outside_batch
from mpicoll._calls.collective import Shared
from mpicoll._collectives import boxes, maps
from mpicoll._collectives.boxes import Overlaps, Slices
from mpicoll._collectives.split import told_to_all
from mpicoll._diagnosis import reports
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group

_CALL = "BoxMap"
_NAMES = ("held", "wanted")


class BoxRoutes(Shared):
    """One rank's share of a BoxMap. It knows only the ranks with which it shares cells."""

    def __init__(self, rank: int, held: np.ndarray, wanted: np.ndarray, number: int) -> None:
        self.held, self.wanted, self.number = held[rank].copy(), wanted[rank].copy(), number
        self.held_shape, self.wanted_shape = boxes.shape_of(self.held), boxes.shape_of(self.wanted)
        self.ndim = len(self.held_shape)
        self.leaving = Overlaps.between(self.held, wanted)
        self.arriving = Overlaps.between(self.wanted, held)

    def __str__(self) -> str:
        held, wanted = boxes.text_of(self.held), boxes.text_of(self.wanted)
        return f"BoxMap {self.number} from {held} to {wanted}"


class BoxMap:
    """A record of which box of a global array each rank holds, and which box it wants.

    Make it once, and pass it to `redistribute` to move the cells. All ranks of the group make it
    together, and wait for each other.

    A box is a tuple with a slice for each axis, in the indices of the whole array, such as
    `DeviceMesh.block` returns. Each slice needs a stop, and may have neither a step nor a negative
    bound. Boxes may be empty. They do not wrap around, so use `halo_exchange` for periodic ghost
    cells.

    Parameters
    ----------
    held : tuple of slice, or None
        The cells that this rank has, or None if it has none.
    wanted : tuple of slice, or None
        The cells that this rank needs, or None if it needs none. Several ranks may want the same
        cell.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.

    Raises
    ------
    TypeError, ValueError
        If a box is not a tuple of such slices. Nothing has been sent then.
    ValueError
        On all ranks, if the boxes differ in their number of axes, if two ranks hold the same cell,
        or if no rank holds a wanted cell.

    Notes
    -----
    A box may have up to 2⁴⁷ cells, and its bounds must be below 2⁶³. A map remembers only the
    ranks that share cells with this one, so the cost of using it does not grow with the size of the
    group. It cannot be pickled.

    Examples
    --------
    >>> line = init_device_mesh("cpu", (2,))
    >>> rows_to_columns = BoxMap(line.block((4, 6)), line.block((4, 6), axes=1), line)
    >>> rows_to_columns.wanted  # on rank 0
    (slice(0, 4, None), slice(0, 3, None))
    """

    __module__ = "mpicoll"

    def __init__(
        self,
        held: Sequence[slice] | slice | None,
        wanted: Sequence[slice] | slice | None,
        group: GroupLike,
    ) -> None:
        self._held = boxes.checked_slices("held", held)
        self._wanted = boxes.checked_slices("wanted", wanted)
        self._group = resolve_group(_CALL, group)
        with outside_batch(), self._group._channel.keeping_step():
            all_held, all_wanted = self._boxes_of_all_ranks()
            self._refuse_faults(all_held, all_wanted)
        number = maps.next_number(self._group)
        self._routes = BoxRoutes(self._group.rank(), all_held, all_wanted, number)
        maps.forget_plans_with(self, self._routes)

    def _boxes_of_all_ranks(self) -> tuple[np.ndarray, np.ndarray]:
        ndim = self._common_ndim()
        own = np.stack([boxes.as_box(self._held, ndim), boxes.as_box(self._wanted, ndim)])
        table = told_to_all(_CALL, tuple(own.ravel()), self._group).reshape(-1, *own.shape)
        return table[:, 0], table[:, 1]

    def _common_ndim(self) -> int:
        """A rank without a box learns it from the others."""
        own = len(self._held or ()), len(self._wanted or ())
        ndims = told_to_all(_CALL, own, self._group)
        ndim = int(ndims.max())
        if (fewer := np.argwhere((ndims > 0) & (ndims < ndim))).size:
            (rank, side), (other, other_side) = fewer[0], np.argwhere(ndims == ndim)[0]
            raise ValueError(
                f"{_CALL}: {_NAMES[side]} is {ndims[rank, side]}-dimensional on "
                f"{self._name(rank)}, but {_NAMES[other_side]} is {ndim}-dimensional on "
                f"{self._name(other)}; give all boxes a slice for the same axes"
            )
        return max(ndim, 1)

    def _refuse_faults(self, held: np.ndarray, wanted: np.ndarray) -> None:
        """Each rank checks only its own boxes, since checking all pairs would take too long."""
        rank = self._group.rank()
        shares_cells = len(boxes.other_holders(rank, held).ranks) > 0
        lacks_cells = not boxes.is_covered(wanted[rank], held)
        sharing, lacking = told_to_all(_CALL, (shares_cells, lacks_cells), self._group).T
        if sharing.any():
            first = int(sharing.argmax())
            (second, *_), (cells, *_) = boxes.other_holders(first, held)
            raise ValueError(
                f"{_CALL}: {self._name(first)} and {self._name(second)} both hold the cells "
                f"{boxes.text_of(cells)}; each cell may have only one holder, so leave ghost "
                "cells out of held, and pass None on a rank that has only a copy"
            )
        if lacking.any():
            first = int(lacking.argmax())
            gap = boxes.gap_in(wanted[first], held)
            raise ValueError(
                f"{_CALL}: {self._name(first)} wants {boxes.text_of(wanted[first])}, but no rank "
                f"holds the cells {boxes.text_of(gap)}; a wanted box must lie within the held ones"
            )

    def _name(self, rank: int) -> str:
        return reports.name_ranks(self._group._channel, [int(rank)])

    @property
    def held(self) -> Slices | None:
        """The box that this rank has, or None."""
        return self._held

    @property
    def wanted(self) -> Slices | None:
        """The box that this rank needs, or None."""
        return self._wanted

    @property
    def group(self) -> ProcessGroup:
        """The ranks that made the map."""
        return self._group

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "cannot pickle a BoxMap, whose routes belong to this rank of this job; "
            "pickle its arguments, and make it again on all ranks"
        )

    def __copy__(self) -> BoxMap:
        return self

    def __deepcopy__(self, memo: Any) -> BoxMap:
        return self

    def __repr__(self) -> str:
        held = boxes.text_of(self._routes.held) if self._held else None
        wanted = boxes.text_of(self._routes.wanted) if self._wanted else None
        return f"BoxMap(held={held}, wanted={wanted}, {self.group})"
