"""Where the arrays of a pattern lie, and how the caller's outputs overlap the inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mpicoll._model.lengths import is_always, round_up
from mpicoll._model.pattern import Box, Flow, Movement, Pattern, Reduction, Shape, Spec, c_strides
from mpicoll._native.layout import CACHE_LINE, FIRST_ARRAY, SCRATCH

#: The strides in bytes of each input that the caller passes.
Strides = Sequence[Shape]


class Out(NamedTuple):
    """An output that the caller passes. Two arrays overlap if the ranges that they span do."""

    strides: Shape
    over: int  # the input that goes with it, if it overlaps that, or else -1
    distance: int  # from its first element to that input's
    overlaps_others: int


class Place(NamedTuple):
    """An address, as an offset from one of the operation's bases."""

    base: int
    offset: int = 0

    def plus(self, nbytes: int) -> Place:
        return Place(self.base, self.offset + nbytes)


class Grid(NamedTuple):
    """Where the elements of an array or a box lie."""

    base: int
    offset: int
    strides: Shape
    rows: int = 0  # the address of its indices along axis 0, if it has any

    @classmethod
    def packed(cls, place: Place, shape: Shape, itemsize: int) -> Grid:
        return cls(*place, c_strides(shape, itemsize))

    @property
    def place(self) -> Place:
        return Place(self.base, self.offset)

    def of(self, box: Box) -> Grid:
        offset = sum(at * stride for at, stride in zip(box.start, self.strides, strict=True))
        turned = tuple(x * step for x, step in zip(self.strides, box.steps, strict=False))
        rows = 0 if box.rows is None else box.rows.ctypes.data
        return Grid(self.base, self.offset + offset, turned or self.strides, rows)


def is_packed(shape: Shape, strides: Shape, itemsize: int) -> bool:
    axes = zip(shape, strides, c_strides(shape, itemsize), strict=True)
    return all(is_always(n == 1) or stride == packed for n, stride, packed in axes)


class Placement:
    """Without `outs` the results are new arrays, in C order."""

    def __init__(self, pattern: Pattern, strides: Strides, outs: Sequence[Out] = ()) -> None:
        self._pattern, self.scratch_bytes, self.has_outs = pattern, 0, bool(outs)
        given = {
            index: Grid(FIRST_ARRAY + at, 0, own)
            for at, (index, own) in enumerate(zip(pattern.given, strides, strict=False))
        }
        self.inputs = [given.get(at) or self.temporary(x) for at, x in enumerate(pattern.inputs)]
        self.results: dict[int, Grid] = {}
        for at, index in enumerate(pattern.results):
            shape, dtype = pattern.outputs[index]
            own = outs[at].strides if outs else c_strides(shape, dtype.itemsize)
            self.results[index] = Grid(FIRST_ARRAY + len(pattern.given) + at, 0, own)

        self.has_overlap = False
        #: By output, the box of the pattern's `own_copies` that lies in its place already.
        self.in_place: dict[int, Box] = {}
        #: The outputs that may not be written before all inputs have been read.
        self.overlapping: set[int] = set()
        copies: dict[int, list[tuple[Box, Box]]] = {}
        for source, target in pattern.own_copies if outs else ():
            copies.setdefault(target.array, []).append((source, target))
        for index, out in zip(pattern.results, outs, strict=False):
            self._note_overlap(index, out, copies.get(index, ()))

        self.outputs = [
            self.results[index] if self._is_direct(index) else self.temporary(spec)
            for index, spec in enumerate(pattern.outputs)
        ]

    def temporary(self, spec: Spec) -> Grid:
        start = self.scratch_bytes
        # Empty ones stay apart too, since Open MPI takes two equal buffers for MPI_IN_PLACE.
        self.scratch_bytes += round_up(spec.nbytes + 1, CACHE_LINE)
        return Grid.packed(Place(SCRATCH, start), spec.shape, spec.dtype.itemsize)

    def buffer(self, nbytes: int) -> Place:
        return self.temporary(Spec((nbytes,), np.dtype(np.uint8))).place

    def _note_overlap(self, index: int, out: Out, copies: Sequence[tuple[Box, Box]]) -> None:
        pattern, over, is_nested = self._pattern, int(out.over), False
        is_all_to_all = isinstance(pattern, Movement) and pattern.flow is Flow.ALL_TO_ALL
        for source, target in copies if over >= 0 else ():
            if source.array == pattern.given[over] and self._lies_there(source, target, out):
                # If one array is a box of the other, no other copy can come between them.
                given, wanted = pattern.inputs[source.array], pattern.outputs[index]
                is_nested = source.shape == given.shape or target.shape == wanted.shape
                if is_nested or is_all_to_all:
                    self.in_place[index] = target
                    break
        if out.overlaps_others or (over >= 0 and not is_nested):
            self.overlapping.add(index)
        self.has_overlap |= over >= 0 or index in self.overlapping

    def _lies_there(self, source: Box, target: Box, out: Out) -> bool:
        pattern = self._pattern
        given, wanted = pattern.inputs[source.array], pattern.outputs[target.array]
        if not (source.is_plain and target.is_plain) or source.array in pattern.paired:
            return False
        start, end = self.inputs[source.array].of(source), self.results[target.array].of(target)
        axes = zip(source.shape, start.strides, end.strides, strict=False)
        return (
            given.dtype == wanted.dtype
            and bool(start.offset + out.distance == end.offset)
            and all(first == second or n == 1 for n, first, second in axes)
        )

    def _is_direct(self, index: int) -> bool:
        """A reduction is formed in C order, so it is copied to any other output at the end."""
        if index not in self.results:
            return False
        if not (self.has_outs and isinstance(self._pattern, Reduction)):
            return True
        shape, dtype = self._pattern.outputs[index]
        if index in self.overlapping or not is_packed(
            shape, self.results[index].strides, dtype.itemsize
        ):
            self.in_place.pop(index, None)
            return False
        return True
