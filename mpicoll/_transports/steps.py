"""Writing a plan's table of steps. `_native.layout` defines them, and `kernels.steps` runs them."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll import _tuning
from mpicoll._model.arithmetic import simplify
from mpicoll._model.lengths import is_always, round_up, wrapped
from mpicoll._model.pattern import Bits, Box, Movement, Pattern, Shape, Spec, c_strides
from mpicoll._native import layout
from mpicoll._native.layout import FIRST_ARRAY, NOWHERE, RECEIVE, TABLE, WORD, Copy, Loop
from mpicoll._native.loader import load

#: The strides in bytes of each input. Outputs are always in C order.
Strides = Sequence[Shape]

_NEEDS_BYTES = layout.size_of(layout.Needs)


class Place(NamedTuple):
    """An address, as an offset from one of the operation's bases."""

    base: int
    offset: int = 0

    def plus(self, nbytes: int) -> Place:
        return Place(self.base, self.offset + nbytes)


class _Grid(NamedTuple):
    """Where the elements of a box lie."""

    base: int
    offset: int
    strides: Shape


def message_bytes(boxes: Sequence[Box], arrays: Sequence[Spec]) -> int:
    return sum(box.size * arrays[box.array].dtype.itemsize for box in boxes)


def offset_of(box: Box, strides: Shape) -> int:
    return sum(at * stride for at, stride in zip(box.start, strides, strict=True))


def stores_for(nbytes: int) -> int:
    """The choice is local, and never affects a result."""
    if nbytes >= _tuning.STREAMING_BYTES:
        return layout.STREAMED
    return layout.PREFETCHED if nbytes >= _tuning.PREFETCHED_BYTES else layout.CACHED


def fold_kernel(op: str, wire: np.dtype[Any], result: np.dtype[Any]) -> int:
    plain = simplify(op, wire)
    return load("reduce.fold", *plain, plain.element if wire == result else result.name).address


class Steps:
    """One rank's steps for a pattern. Any of their numbers may be a Length."""

    def __init__(self, pattern: Pattern, strides: Strides) -> None:
        self.pattern, self.strides, self.stores = pattern, strides, stores_for(pattern.nbytes)
        self.payload_bytes = self.send_bytes = self.receive_bytes = self.requests = 0
        #: Whether a step after the PAUSE, or MPI, reads the inputs.
        self.keeps_inputs = False
        self._constants: list[int] = []
        self._steps: list[tuple[int, Sequence[int]]] = []
        self._routes: dict[int, list[tuple[Box, Place]]] = {}
        self._last_copy: tuple[Copy, list[Loop]] | None = None

    def input(self, index: int) -> int:
        return FIRST_ARRAY + index

    def output(self, index: int) -> int:
        return FIRST_ARRAY + len(self.pattern.inputs) + index

    def constant(self, words: Iterable[int]) -> Place:
        place = Place(TABLE, _NEEDS_BYTES + len(self._constants) * WORD)
        self._constants += words
        return place

    def add(self, kind: int, fields: Sequence[int] = ()) -> None:
        self._steps.append((kind, fields))
        self._last_copy = None

    def call(self, function: int, *arguments: Place | int) -> None:
        places = [x if isinstance(x, Place) else Place(NOWHERE, wrapped(x)) for x in arguments]
        self.add(layout.CALL, [function, *(word for place in places for word in place)])

    def add_epilogues(self) -> None:
        for kernel, outputs, numbers in self.pattern.epilogues:
            self.call(load(kernel).address, *(Place(self.output(at)) for at in outputs), *numbers)

    def table(self, likes: Sequence[int]) -> list[int]:
        """`likes` gives, for each output, the input whose dtype it has, or -1."""
        outputs: list[int] = []
        for like, spec in zip(likes, self.pattern.outputs, strict=True):
            outputs += (*layout.Output(like, spec.nbytes, len(spec.shape)), *spec.shape)
        first_output = _NEEDS_BYTES + len(self._constants) * WORD
        buffers = self.payload_bytes, self.send_bytes, self.receive_bytes, self.requests
        needs = layout.Needs(
            *buffers, self.pattern.batch_bytes, first_output, first_output + len(outputs) * WORD
        )
        words = [*needs, *self._constants, *outputs]
        for kind, fields in (*self._steps, (layout.END, ())):
            words += (*layout.Step(kind, layout.size_of(layout.Step) + len(fields) * WORD), *fields)
        return words

    # Copies

    def pack(self, boxes: Sequence[Box], to: Place, wire: np.dtype[Any] | None = None) -> None:
        """Copy input boxes to a flat buffer, as `wire` if given."""
        for box in boxes:
            dtype = self.pattern.inputs[box.array].dtype if wire is None else wire
            self._read(box, _Grid(*to, c_strides(box.shape, dtype.itemsize)), dtype)
            to = to.plus(box.size * dtype.itemsize)

    def unpack(self, boxes: Sequence[Box], offset: int = 0) -> None:
        for box in boxes:
            itemsize = self.pattern.outputs[box.array].dtype.itemsize
            source = _Grid(RECEIVE, offset, c_strides(box.shape, itemsize))
            self._copy(source, self._in_output(box), box.shape, itemsize)
            offset += box.size * itemsize

    def keep(self, sources: Sequence[Box], targets: Sequence[Box]) -> None:
        """Copy from the inputs straight to the outputs."""
        for source, target in zip(sources, targets, strict=True):
            grid = self._in_output(target)
            if not source.shape:  # a gathered 0-d input lands in a 1-d output
                grid = grid._replace(strides=())
            self._read(source, grid, self.pattern.outputs[target.array].dtype)

    def fill(self) -> None:
        for value, box in self.pattern.fills:
            if isinstance(value, Bits):
                place = self.constant([value.word])
            else:
                padded = value.tobytes().ljust(round_up(value.itemsize, WORD), b"\0")
                place = self.constant(array("q", padded))
            source = _Grid(*place, (0,) * len(box.shape))
            self._copy(source, self._in_output(box), box.shape, value.itemsize)

    def write(self, words: Sequence[int], to: Place, times: int = 1, stride: int = 0) -> None:
        source = _Grid(*self.constant(words), (0,))
        self._copy(source, _Grid(*to, (stride,)), (times,), len(words) * WORD)

    def _in_output(self, box: Box) -> _Grid:
        shape, dtype = self.pattern.outputs[box.array]
        strides = c_strides(shape, dtype.itemsize)
        return _Grid(self.output(box.array), offset_of(box, strides), strides)

    def _read(self, box: Box, target: _Grid, wire: np.dtype[Any]) -> None:
        pattern, dtype = self.pattern, self.pattern.inputs[box.array].dtype
        scaled = box.array in pattern.paired
        if scaled and isinstance(pattern, Movement):
            return self._route(pattern, box, Place(*target[:2]))
        convert = 0
        if scaled or wire != dtype:
            convert = load("reduce.convert", "u" * (dtype.kind == "i") + dtype.name).address
        strides, factor = self.strides[box.array], self.input(box.array + 1) if scaled else NOWHERE
        source = _Grid(self.input(box.array), offset_of(box, strides), strides)
        self._copy(source, target, box.shape, dtype.itemsize, convert, factor)

    def _route(self, pattern: Movement, box: Box, target: Place) -> None:
        """One pass moves the rows of all ranks, once each has been given its place."""
        places = self._routes.setdefault(box.array, [])
        places.append((box, target))
        if len(places) == pattern.size:
            by_box = {id(box): place for box, place in places}
            sent = [box for peer in range(pattern.size) for box in pattern.sends[peer]]
            table = self.constant(word for box in sent for word in by_box.get(id(box), ()))
            (rows, *row), dtype = pattern.inputs[box.array]
            arrays = Place(self.input(box.array)), Place(self.input(box.array + 1))
            sizes = rows, Spec(tuple(row), dtype).nbytes, pattern.rank, pattern.size
            self.call(load("routing.route").address, *arrays, *sizes, table, Place(layout.BASES))

    def _copy(
        self,
        source: _Grid,
        target: _Grid,
        shape: Shape,
        item_bytes: int,
        convert: int = 0,
        factor: int = NOWHERE,
    ) -> None:
        if not item_bytes or any(is_always(extent == 0) for extent in shape):
            return
        loops = _merged_loops(shape, source.strides, target.strides)
        if not convert and loops and loops[0][1:] == (item_bytes, item_bytes):
            item_bytes *= loops.pop(0).extent
        loops = loops or [Loop(1, item_bytes, item_bytes)]
        options = (self.stores, convert, factor, False, len(loops))
        copy = Copy(*source[:2], *target[:2], item_bytes, *options)
        earlier = self._last_copy
        self.add(layout.COPY, _words(copy, loops))
        if earlier and _can_pair(*earlier, copy, loops):
            self._steps[-2] = layout.COPY, _words(earlier[0]._replace(paired=True), earlier[1])
        else:
            self._last_copy = copy, loops


def _words(copy: Copy, loops: list[Loop]) -> list[int]:
    return [*copy, *(word for loop in loops for word in loop)]


def _can_pair(first: Copy, first_loops: list[Loop], second: Copy, loops: list[Loop]) -> bool:
    retargeted = second._replace(target=first.target, target_offset=first.target_offset)
    contiguous = [Loop(loops[0].extent, second.item_bytes, second.item_bytes)]
    own, other = _words(first, first_loops + loops), _words(retargeted, contiguous * 2)
    return len(own) == len(other) and all(
        is_always(a == b) for a, b in zip(own, other, strict=True)
    )


def _merged_loops(shape: Shape, source_strides: Shape, target_strides: Shape) -> list[Loop]:
    """The fewest loops that visit `shape` in C order, innermost first."""
    loops: list[Loop] = []
    for extent, source, target in zip(
        shape[::-1], source_strides[::-1], target_strides[::-1], strict=True
    ):
        if is_always(extent == 1):
            continue
        if loops:
            inner, inner_source, inner_target = loops[-1]
            if (source, target) == (inner * inner_source, inner * inner_target):
                loops[-1] = Loop(inner * extent, inner_source, inner_target)
                continue
        loops.append(Loop(extent, source, target))
    return loops
