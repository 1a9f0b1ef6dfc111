"""Lowering boxes to the tables of strided copies that `_kernels.copying` runs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll import _tuning
from mpicoll._model import arithmetic
from mpicoll._model.pattern import Box, Pattern, Reduction, Shape, Spec
from mpicoll._native.layout import ABSOLUTE, BUFFER, Copy, Loop, Words
from mpicoll._transports.stores import stores_for

#: The strides in bytes of each input. Outputs are always in C order.
Strides = Sequence[Shape]


def c_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= extent
    return tuple(reversed(strides))


def message_bytes(boxes: Sequence[Box], arrays: Sequence[Spec]) -> int:
    return sum(box.size * arrays[box.array].dtype.itemsize for box in boxes)


class Place(NamedTuple):
    """Where the elements of a box lie."""

    array: int
    offset: int
    strides: Shape

    @classmethod
    def of(cls, box: Box, strides: Shape) -> Place:
        offset = sum(at * stride for at, stride in zip(box.start, strides, strict=True))
        return cls(box.array, offset, strides)


def contiguous_offset(boxes: Sequence[Box], arrays: Sequence[Spec], strides: Strides) -> int | None:
    """Where a message starts in array 0, if it already lies there as it is sent."""
    if len(boxes) != 1 or boxes[0].array != 0:
        return None
    box = boxes[0]
    packed = c_strides(box.shape, arrays[0].dtype.itemsize)
    if not box.size:
        return 0
    if any(n > 1 and a != b for n, a, b in zip(box.shape, strides[0], packed, strict=True)):
        return None
    return Place.of(box, strides[0]).offset


class CopyTable:
    """Collects copies between a pattern's arrays and one flat buffer."""

    def __init__(self, pattern: Pattern, strides: Strides = ()) -> None:
        self._pattern, self._strides = pattern, strides
        self._stores = stores_for(pattern.nbytes)
        self._copies: list[tuple[Copy, list[Loop]]] = []

    def build(self) -> Words:
        words, partner_due = [len(self._copies)], False
        for this, following in itertools.zip_longest(self._copies, self._copies[1:]):
            copy, loops = this
            partner_due = not partner_due and following is not None and _can_pair(this, following)
            words += copy._replace(paired=True) if partner_due else copy
            for loop in loops:
                words += loop
        return Words(words)

    def pack(self, boxes: Sequence[Box], offset: int, wire: np.dtype[Any] | None = None) -> int:
        """Copy input boxes to the buffer, as `wire` if given. Returns the offset after them."""
        for box in boxes:
            dtype = self._pattern.inputs[box.array].dtype if wire is None else wire
            self._read(box, Place(BUFFER, offset, c_strides(box.shape, dtype.itemsize)), dtype)
            offset += box.size * dtype.itemsize
        return offset

    def unpack(self, boxes: Sequence[Box], offset: int) -> None:
        for box in boxes:
            itemsize = self._pattern.outputs[box.array].dtype.itemsize
            source = Place(BUFFER, offset, c_strides(box.shape, itemsize))
            self._add(source, self._in_output(box), box.shape, itemsize)
            offset += box.size * itemsize

    def keep(self, sources: Sequence[Box], targets: Sequence[Box]) -> None:
        """Copy from the inputs straight to the outputs."""
        for source, target in zip(sources, targets, strict=True):
            place = self._in_output(target)
            if not source.shape:  # a gathered 0-d input lands in a 1-d output
                place = place._replace(strides=())
            self._read(source, place, self._pattern.outputs[target.array].dtype)

    def fill(self) -> None:
        for value, box in self._pattern.fills:
            source = Place(ABSOLUTE, value.ctypes.data, (0,) * len(box.shape))
            self._add(source, self._in_output(box), box.shape, value.itemsize)

    def _in_output(self, box: Box) -> Place:
        shape, dtype = self._pattern.outputs[box.array]
        return Place.of(box, c_strides(shape, dtype.itemsize))

    def _read(self, box: Box, target: Place, wire: np.dtype[Any]) -> None:
        pattern, dtype = self._pattern, self._pattern.inputs[box.array].dtype
        scaled = isinstance(pattern, Reduction) and box.array in pattern.scaled
        convert = arithmetic.convert_kernel(dtype) if scaled or wire != dtype else 0
        source = Place.of(box, self._strides[box.array])
        self._add(source, target, box.shape, dtype.itemsize, convert, scaled)

    def _add(
        self,
        source: Place,
        target: Place,
        shape: Shape,
        item_bytes: int,
        convert: int = 0,
        scaled: bool = False,
    ) -> None:
        if 0 in shape or not item_bytes:
            return
        loops = _merged_loops(shape, source.strides, target.strides)
        if not convert and loops and loops[0][1:] == (item_bytes, item_bytes):
            item_bytes *= loops.pop(0).extent
        loops = loops or [Loop(1, item_bytes, item_bytes)]
        options = (self._stores, convert, scaled, False, len(loops))
        self._copies.append((Copy(*source[:2], *target[:2], item_bytes, *options), loops))


def _can_pair(first: tuple[Copy, list[Loop]], second: tuple[Copy, list[Loop]]) -> bool:
    copy, loops = first
    if copy[:2] != second[0][:2] or loops[0].extent * copy.item_bytes <= _tuning.PAIRED_COPY_BYTES:
        return False
    retargeted = second[0]._replace(target=copy.target, target_offset=copy.target_offset)
    contiguous = len(loops) == 1 and loops[0][1:] == (copy.item_bytes, copy.item_bytes)
    return contiguous and first == (retargeted, second[1])


def _merged_loops(shape: Shape, source_strides: Shape, target_strides: Shape) -> list[Loop]:
    """The fewest loops that visit `shape` in C order, innermost first."""
    loops: list[Loop] = []
    for extent, source, target in zip(
        shape[::-1], source_strides[::-1], target_strides[::-1], strict=True
    ):
        if extent == 1:
            continue
        if loops:
            inner, inner_source, inner_target = loops[-1]
            if (source, target) == (inner * inner_source, inner * inner_target):
                loops[-1] = Loop(inner * extent, inner_source, inner_target)
                continue
        loops.append(Loop(extent, source, target))
    return loops
