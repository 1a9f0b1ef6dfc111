"""The geometry of a halo: which cells of which block each of its ghost cells mirrors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

from mpicoll._arguments import axis_of, entries, integer, integers
from mpicoll._groups.mesh import DeviceMesh, neighbour
from mpicoll._model.pattern import Box, Shape
from mpicoll._model.quoting import shown

Widths = tuple[tuple[int, int], ...]
Width = int | Sequence[int | Sequence[int]]
HaloMode = Literal["constant", "edge", "reflect", "symmetric", "keep"]
_NO_SOURCE = 2  # in the place of a step
_MOST_DIMENSIONS = 10  # with ghost cells, since each triples the number of boxes
_MOST_BOXES = 3**_MOST_DIMENSIONS
MODES = get_args(HaloMode)
_MIRRORING = ("edge", "reflect", "symmetric")


def _is_list(value: Any) -> bool:
    if isinstance(value, int):  # Dynamo cannot look for an attribute of a symbolic one
        return False
    return isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) > 0


def check_geometry(call: str, width: Any, mesh: DeviceMesh, axes: Any) -> tuple[Any, ...]:
    """The arguments of `Halo` that follow the rank, in a plain form."""
    given = entries(call, "width", width) if _is_list(width) else [width] * mesh.ndim
    widths = tuple(
        [
            integers(call, "width", x) if _is_list(x) else (integer(call, "width", x),) * 2
            for x in given
        ]
    )
    if len(widths) != mesh.ndim or any(len(pair) != 2 or min(pair) < 0 for pair in widths):
        raise ValueError(
            f"{call}: width={shown(width)} must be one number of 0 or more, or one for each of the "
            f"mesh's {mesh.ndim} dimensions; each of those may be a pair, as in ((1, 2),)"
        )
    if mesh.ndim > _MOST_DIMENSIONS and sum(map(any, widths)) > _MOST_DIMENSIONS:
        raise ValueError(
            f"{call}: width={shown(width)} must be 0 along all but {_MOST_DIMENSIONS} dimensions"
        )
    if axes is None:
        return widths, mesh.shape, mesh.periodic, None
    own = integers(call, "axes", axes) if _is_list(axes) else (integer(call, "axes", axes),)
    if len(own) != mesh.ndim:
        raise ValueError(
            f"{call}: axes={shown(axes)} must give an array axis for each of the mesh's "
            f"{mesh.ndim} dimensions"
        )
    return widths, mesh.shape, mesh.periodic, own


def resized(shape: Shape, widths: Widths, axes: Shape | None, sign: int) -> Shape:
    """With the ghost cells added, or taken away."""
    lengths = list(shape)
    for axis, (before, after) in zip(axes or range(len(shape)), widths, strict=False):
        lengths[axis] += sign * (before + after)
    return tuple(lengths)


def options_text(mode: str, corners: bool) -> str:
    """Ranks may differ in "constant" and "keep", which send the same."""
    return f", mode={mode!r}" * (mode not in ("constant", "keep")) + ", corners=False" * (
        not corners
    )


class _Range(NamedTuple):
    """Along one dimension: ghost cells on one side, or the interior, and their source."""

    move: int  # from the block with the ghost cells to the block with the source
    ghost_start: int  # in the padded block
    source_start: int  # in the interior
    length: int
    step: int = 1
    is_ghost: bool = True


class Halo:
    """That of one rank. A message's boxes come in the same order at both of its ends."""

    def __init__(
        self,
        call: str,
        shape: Shape,
        is_padded: bool,
        rank: int,
        widths: Widths,
        grid: Shape,
        periodic: tuple[bool, ...],
        axes: Shape | None,
    ) -> None:
        if len(shape) < len(grid):
            raise ValueError(
                f"{call}: the input has shape {shape}, but needs an axis "
                f"for each of the mesh's {len(grid)} dimensions"
            )
        self.axes = tuple(axis_of(call, "axes", int(x), shape) for x in axes or range(len(grid)))
        if len(set(self.axes)) < len(self.axes):
            raise ValueError(
                f"{call}: axes={axes} names an axis twice; each mesh dimension splits its own"
            )
        self._call, self._widths = call, widths
        self._grid, self._periodic = tuple(map(int, grid)), periodic
        self.interior = resized(shape, widths, self.axes, -1) if is_padded else shape
        self.padded = shape if is_padded else resized(shape, widths, self.axes, 1)
        here = []
        for extent in reversed(self._grid):
            rank, at = divmod(rank, extent)
            here.append(at)
        self._here = tuple(reversed(here))
        self._is_padded = is_padded
        for dim in self._dims:
            # A rank that has the whole axis needs no cells from beyond its neighbours.
            least = 0 if self._grid[dim] == 1 else max(widths[dim])
            if self.interior[self.axes[dim]] < least:
                raise self._too_wide(dim)

    def _too_wide(self, dim: int) -> ValueError:
        axis = self.axes[dim]
        length = f"length {self.interior[axis]}{' without its ghost cells' * self._is_padded}"
        return ValueError(
            f"{self._call}: width={_text(self._widths[dim])} is wider than this rank's block, "
            f"which has {length} along axis {axis}; use a narrower halo"
            + " or fewer ranks there"
            * (self._grid[dim] > 1)
        )

    @property
    def text(self) -> str:
        """What all ranks must agree on."""
        widths = f"({', '.join(map(_text, self._widths))}{',' * (len(self._widths) == 1)})"
        axes = f", axes={self.axes}" * (self.axes != tuple(range(len(self.axes))))
        return f"width={widths}, mesh={self._grid}, periodic={self._periodic}{axes}"

    def most_sides(self, corners: bool) -> int:
        return len(self.axes) if corners else 1

    def ghosts(self, mode: str) -> Iterator[tuple[Box, int | None, int]]:
        """Each box of the padded block, the rank of its source, and on how many sides it lies."""
        for ranges in self._combinations(self._own, mode):
            box = self._box([x.ghost_start for x in ranges], ranges)
            sides = sum(x.is_ghost for x in ranges)
            has_source = all(x.step != _NO_SOURCE for x in ranges)
            yield box, self._rank_at([x.move for x in ranges]) if has_source else None, sides

    def sources(self, mode: str) -> Iterator[tuple[Box, int, int]]:
        """Each box of the interior that a padded block needs, that rank, and the sides."""
        for ranges in self._combinations(self._served, mode):
            box, steps = self._box([x.source_start for x in ranges], ranges), [1] * len(self.padded)
            for axis, own in zip(self.axes, ranges, strict=True):
                steps[axis] = own.step
            if set(steps) != {1}:
                box = box._replace(steps=tuple(steps))
            rank = self._rank_at([-x.move for x in ranges])
            assert rank is not None
            yield box, rank, sum(x.is_ghost for x in ranges)

    @property
    def _dims(self) -> range:
        return range(len(self._grid))

    def _combinations(
        self, ranges_of: Callable[[int, int, str], list[_Range]], mode: str
    ) -> Iterator[tuple[_Range, ...]]:
        """Every choice of one range along each dimension."""
        choices = [
            [x for side in self._sides(dim) for x in ranges_of(dim, side, mode)]
            for dim in self._dims
        ]
        repeating = [dim for dim in self._dims if self._repeats(dim, mode)]
        if repeating and math.prod(map(len, choices)) > _MOST_BOXES:
            raise self._too_wide(max(repeating, key=lambda dim: len(choices[dim])))
        return itertools.product(*choices)

    def _sides(self, dim: int) -> list[int]:
        before, after = self._widths[dim]
        return [-1] * bool(before) + [0] + [1] * bool(after)

    def _has_rank(self, dim: int, move: int) -> bool:
        return self._periodic[dim] or 0 <= self._here[dim] + move < self._grid[dim]

    def _straight(self, dim: int, side: int) -> _Range:
        (before, after), n = self._widths[dim], self.interior[self.axes[dim]]
        if side < 0:
            return _Range(side, 0, n - before, before)
        if side > 0:
            return _Range(side, before + n, 0, after)
        return _Range(0, before, 0, n, is_ghost=False)

    def _own(self, dim: int, side: int, mode: str) -> list[_Range]:
        """This rank's cells on one side. Beyond an edge, they may mirror its own."""
        straight, axis = self._straight(dim, side), self.axes[dim]
        if side and self._repeats(dim, mode):
            return self._repeated(dim, straight, mode)
        if self._has_rank(dim, side):
            return [straight]
        if mode not in _MIRRORING:
            return [straight._replace(step=_NO_SOURCE)]
        n, width, skipped = self.interior[axis], straight.length, int(mode == "reflect")
        if mode == "edge":
            return [straight._replace(move=0, source_start=0 if side < 0 else n - 1, step=0)]
        if width + skipped > n:
            raise ValueError(
                f"{self._call}: mode='reflect' needs a block longer than width={width}, but this "
                f"rank's has length {n} along axis {axis}; use a narrower halo or fewer ranks there"
            )
        first = width - 1 + skipped if side < 0 else n - 1 - skipped
        return [straight._replace(move=0, source_start=first, step=-1)]

    def _repeats(self, dim: int, mode: str) -> bool:
        """Whether this rank has the whole axis, and its halo needs more cells than that has."""
        if self._grid[dim] > 1 or not (self._periodic[dim] or mode in _MIRRORING):
            return False
        skipped = int(mode == "reflect" and not self._periodic[dim])
        return bool(max(self._widths[dim]) + skipped > self.interior[self.axes[dim]])

    def _repeated(self, dim: int, ghosts: _Range, mode: str) -> list[_Range]:
        """Those ghost cells as copies of the block, of which every other one may be mirrored."""
        n, wraps = int(self.interior[self.axes[dim]]), self._periodic[dim]
        before, first, width = map(int, (self._widths[dim][0], ghosts.ghost_start, ghosts.length))
        if n and not wraps and (mode == "edge" or n == 1):
            return [ghosts._replace(move=0, source_start=0 if first < before else n - 1, step=0)]
        if width > n * _MOST_BOXES:
            raise self._too_wide(dim)
        skipped = int(mode == "reflect" and not wraps)
        ranges, at, end = [], first, first + width
        while at < end:
            copy, offset = divmod(at - before, n - skipped)
            length = min(n - skipped - offset, end - at)
            if wraps or copy % 2 == 0:
                ranges.append(_Range(0, at, offset, length))
            else:
                ranges.append(_Range(0, at, n - 1 - offset, length, step=-1))
            at += length
        return ranges

    def _served(self, dim: int, side: int, mode: str) -> list[_Range]:
        """The cells on that side of any block, whose source is this rank."""
        own = self._own(dim, side, mode)
        if self._repeats(dim, mode):
            return own
        served = [self._straight(dim, side)] if self._has_rank(dim, -side) else []
        return served + [x for x in own if x.step in (-1, 0)]

    def _box(self, starts: Sequence[int], ranges: Sequence[_Range]) -> Box:
        start, shape = [0] * len(self.interior), list(self.interior)
        for axis, first, own in zip(self.axes, starts, ranges, strict=True):
            start[axis], shape[axis] = first, own.length
        return Box(0, tuple(start), tuple(shape))

    def _rank_at(self, moves: Sequence[int]) -> int | None:
        return neighbour(self._here, tuple(moves), self._grid, self._periodic)


def _text(pair: tuple[int, int]) -> str:
    return str(pair[0] if pair[0] == pair[1] else pair)
