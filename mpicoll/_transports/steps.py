"""Writing a plan's table of steps. `_native.layout` defines them, and `kernels.steps` runs them."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from mpicoll import _mpi, _tuning
from mpicoll._model.lengths import is_always, larger, round_up, wrapped
from mpicoll._model.pattern import Bits, Box, Movement, Pattern, Reduction, Shape, Spec
from mpicoll._native import catalogue, layout
from mpicoll._native.layout import NOWHERE, RECEIVE, TABLE, WORD, Copy, Loop
from mpicoll._native.loader import load
from mpicoll._native.memory import residency
from mpicoll._native.word_types import NO_ADDRESS, Address
from mpicoll._transports.placement import Grid, Out, Place, Placement, Strides, is_packed
from mpicoll._transports.window import Window

_NEEDS_BYTES = layout.size_of(layout.Needs)


def message_bytes(boxes: Sequence[Box], arrays: Sequence[Spec]) -> int:
    return sum(box.size * arrays[box.array].dtype.itemsize for box in boxes)


def stores_for(nbytes: int) -> int:
    """The choice is local, and never affects a result."""
    if nbytes >= _tuning.STREAMING_BYTES:
        return layout.STREAMED
    return layout.PREFETCHED if nbytes >= _tuning.PREFETCHED_BYTES else layout.CACHED


def fold_kernel(op: str, wire: np.dtype[Any], result: np.dtype[Any]) -> Address:
    return load(*catalogue.fold(op, wire, result)).address


class Steps:
    """One rank's steps for a pattern. Any of their numbers may be a Length."""

    def __init__(
        self,
        pattern: Pattern,
        strides: Strides,
        outs: Sequence[Out] = (),
        window: Window | None = None,
    ) -> None:
        self._window = window
        self.pattern, self.arrays = pattern, Placement(pattern, strides, outs)
        self.nbytes = self._bytes_moved()
        self.stores = stores_for(self.nbytes)
        self.payload_bytes = self.requests = 0
        #: The local ranks that read the payload, if not all do.
        self.readers: Sequence[int] = ()
        #: The ranks that no window shows, and that it needs a message from, whatever they call.
        self.partners: Sequence[int] = ()
        #: Whether peers need a step that comes after the call.
        self.needs_thread = False
        #: Whether the call waits for its own steps, the last of which makes the results.
        self.is_blocking = False
        #: A kernel that sees such an operation before it starts, and sets its payload's size.
        self.inspect = NO_ADDRESS
        #: Whether a step after the PAUSE, or MPI, reads the inputs.
        self.keeps_inputs = False
        #: Whether its payload is written in pieces whose places may be reused.
        self.is_pipelined = False
        #: Whether its sends should take a datatype with a gap, as `Topology.pads_sends` says.
        self.pads_sends = False
        self._constants: list[int] = []
        self._steps: list[tuple[int, Sequence[int]]] = []
        self._final_steps: list[tuple[int, Sequence[int]]] = []
        self._is_settled = False
        self._set_aside: list[tuple[Grid, Box]] = []
        self._last_copy: tuple[Copy, list[Loop]] | None = None

    def _bytes_moved(self) -> int:
        """A halo in place, or a few ghost rows, are small however large their array is."""
        pattern, in_place = self.pattern, self.arrays.in_place
        if not isinstance(pattern, Movement) or not pattern.is_among_neighbours:
            return pattern.nbytes
        sent = [boxes for peer, boxes in pattern.sends.items() if peer != pattern.rank]
        arriving = [box for boxes in pattern.receives.values() for box in boxes]
        arriving += [target for _, target in pattern.initial]
        written = [box for box in arriving if in_place.get(box.array) is not box]
        read = sum(message_bytes(boxes, pattern.inputs) for boxes in sent)
        return larger(read, message_bytes(written, pattern.outputs))

    def constant(self, words: Iterable[int]) -> Place:
        place = Place(TABLE, _NEEDS_BYTES + len(self._constants) * WORD)
        self._constants += words
        return place

    def add(self, kind: int, fields: Sequence[int] = ()) -> None:
        self._steps.append((kind, fields))
        self._last_copy = None

    def call(self, function: int, *arguments: Place | int) -> None:
        assert len(arguments) <= layout.MOST_ARGUMENTS
        places = [x if isinstance(x, Place) else Place(NOWHERE, wrapped(x)) for x in arguments]
        self.add(layout.CALL, [function, *(word for place in places for word in place)])

    def run(self, kernel: str, *fields: int) -> None:
        self.add(layout.RUN, [*layout.Run(load(kernel).address), *fields])

    def run_finally(self, kernel: str, *fields: int) -> None:
        """After all other steps, or after one that fails."""
        self._final_steps.append((layout.FINALLY, [*layout.Run(load(kernel).address), *fields]))

    def new_requests(self, count: int) -> int:
        """Returns the index of the first."""
        self.requests += count
        return self.requests - count

    def test(self, first: int = 0, end: int | None = None) -> None:
        """Go on once these requests are complete."""
        count = (self.requests if end is None else end) - first
        if count:
            mpi_test = Address(_mpi.function_address("MPI_Test"))
            self.add(layout.TEST_MPI, layout.TestMpi(mpi_test, first, count))

    def combine(
        self,
        kernel: Address,
        sources: Sequence[layout.Source],
        to: Place,
        nbytes: int,
        divisor: int = 1,
    ) -> None:
        head = layout.Combine(kernel, *to, nbytes, divisor, len(sources))
        self.run("folding.combine", *head, *(word for source in sources for word in source))

    def finish_reduction(
        self, kernel: Address, sources: Sequence[layout.Source], itemsize: int
    ) -> None:
        """Form this rank's outputs, whose boxes follow each other in each source."""
        pattern, offset = cast(Reduction, self.pattern), 0
        for box, target in pattern.own_copies:
            shifted = [source._replace(offset=source.offset + offset) for source in sources]
            to = self.arrays.outputs[target.array].place
            self.combine(kernel, shifted, to, box.size * itemsize, pattern.divisor)
            offset += box.size * itemsize

    def prepare_to_read(self, local_ranks: Sequence[int]) -> None:
        """What must come between the arrival of peers and the reading of their payloads."""
        window = self._window
        assert window is not None
        if window.address_limit:
            mappings = [window.mappings[rank] for rank in local_ranks]
            partial = [mapping.record.address for mapping in mappings if mapping.is_partial]
            self.run("mapping.catch_up", *layout.Count(len(partial)), *partial)
        if window.size > 1 and self.nbytes >= residency.allowance() // 2:
            self.call(*residency.watcher(), self.nbytes)

    def look_at(self, local_rank: int) -> Place:
        """Make a peer's payload readable."""
        self.add(layout.OPEN, layout.Open(local_rank, layout.WHOLE_PAYLOAD, 0, 0, 0))
        return Place(RECEIVE)

    def clear(self, place: Place, nbytes: int) -> None:
        """Up to the end of a word."""
        self.write([0], place, (nbytes + WORD - 1) // WORD, WORD)

    def move(self, source: Place, target: Place, nbytes: int) -> None:
        self._copy(Grid(*source, ()), Grid(*target, ()), (), nbytes)

    def add_prologues(self) -> None:
        for kernel, sources, target, numbers in self.pattern.prologues:
            arguments = [self.arrays.inputs[target].place]
            for source in sources:
                shape, grid = self.pattern.inputs[source].shape, self.arrays.inputs[source]
                arguments += grid.place, self.constant([len(shape), *shape, *grid.strides])
            self.call(load(*kernel).address, *arguments, *numbers)

    def add_epilogues(self) -> None:
        formed = self.arrays.outputs
        for kernel, outputs, numbers in self.pattern.epilogues:
            self.call(load(kernel).address, *(formed[at].place for at in outputs), *numbers)
        for index, result in self.arrays.results.items():
            if formed[index] is not result:
                shape, dtype = self.pattern.outputs[index]
                self._copy(formed[index], result, shape, dtype.itemsize)

    def in_order(self) -> list[tuple[int, Sequence[int]]]:
        """The kind and the fields of each step."""
        return [*self._steps, *self._final_steps]

    def table(self, likes: Sequence[int]) -> list[int]:
        """`likes` gives, for each result, the input whose dtype it has, or -1."""
        outputs: list[int] = []
        for like, index in zip(likes, self.pattern.results, strict=True):
            spec = self.pattern.outputs[index]
            outputs += (*layout.Output(like, spec.nbytes, len(spec.shape)), *spec.shape)
        first_output = _NEEDS_BYTES + len(self._constants) * WORD
        needs = layout.Needs(
            *(self.payload_bytes, self.arrays.scratch_bytes),
            *(self.requests, self.pattern.batch_bytes),
            *(first_output, first_output + len(outputs) * WORD),
        )
        words = [*needs, *self._constants, *outputs]
        for kind, fields in (*self.in_order(), (layout.END, ())):
            words += (*layout.Step(kind, layout.size_of(layout.Step) + len(fields) * WORD), *fields)
        return words

    # Copies

    def pack(self, boxes: Sequence[Box], to: Place, wire: np.dtype[Any] | None = None) -> None:
        """Copy input boxes to a flat buffer, as `wire` if given."""
        for box in boxes:
            dtype = self.pattern.inputs[box.array].dtype if wire is None else wire
            self._read(box, Grid.packed(to, box.shape, dtype.itemsize), dtype)
            to = to.plus(box.size * dtype.itemsize)

    def unpack(self, boxes: Sequence[Box], at: Place) -> None:
        for box in boxes:
            itemsize = self.pattern.outputs[box.array].dtype.itemsize
            self._copy(
                Grid.packed(at, box.shape, itemsize), self.in_output(box), box.shape, itemsize
            )
            at = at.plus(box.size * itemsize)

    def lying_in_input(self, boxes: Sequence[Box]) -> Place | None:
        """Where a message lies as it travels, if it does."""
        is_plain = len(boxes) == 1 and boxes[0].array not in self.pattern.paired
        return _lying_in(boxes[0], self.pattern.inputs, self.arrays.inputs) if is_plain else None

    def lying_in_output(self, boxes: Sequence[Box]) -> Place | None:
        return (
            _lying_in(boxes[0], self.pattern.outputs, self.arrays.outputs)
            if len(boxes) == 1
            else None
        )

    def keep(self, copies: Iterable[tuple[Box, Box]]) -> None:
        """Copy from the inputs to the outputs. What might spoil an input is left to `settle`."""
        for source, target in copies:
            index, dtype = target.array, self.pattern.outputs[target.array].dtype
            if self.arrays.in_place.get(index) is target:
                continue
            grid = self.in_output(target)
            if index in self.arrays.overlapping and isinstance(self.pattern, Movement):
                grid = self.arrays.temporary(Spec(target.shape, dtype))
                self._set_aside.append((grid, target))
            if not source.shape:  # a gathered 0-d input lands in a 1-d output
                grid = grid._replace(strides=())
            self._read(source, grid, dtype)

    def settle(self) -> None:
        """Write what needs no peer. All inputs must have been read."""
        if self._is_settled:
            return
        self._is_settled = True
        for grid, box in self._set_aside:
            itemsize = self.pattern.outputs[box.array].dtype.itemsize
            self._copy(grid, self.in_output(box), box.shape, itemsize)
        blanks = () if self.arrays.has_outs else self.pattern.blanks
        for value, box in (*self.pattern.fills, *blanks):
            if isinstance(value, Bits):
                place = self.constant([value.word])
            else:
                padded = value.tobytes().ljust(round_up(value.itemsize, WORD), b"\0")
                place = self.constant(array("q", padded))
            source = Grid(*place, (0,) * len(box.shape))
            self._copy(source, self.in_output(box), box.shape, value.itemsize)

    def write(self, words: Sequence[int], to: Place, times: int = 1, stride: int = 0) -> None:
        source = Grid(*self.constant(words), (0,))
        self._copy(source, Grid(*to, (stride,)), (times,), len(words) * WORD)

    def in_output(self, box: Box) -> Grid:
        return self.arrays.outputs[box.array].of(box)

    def walk(
        self, kernel: Address, source: Grid, target: Grid, shape: Shape, moved: int = 0
    ) -> None:
        """Run a kernel of `walking`. If that only moves items, `moved` is their size."""
        first = 1 if source.rows or target.rows else 0
        loops = merged_loops(shape[first:], source.strides[first:], target.strides[first:])
        if moved and loops and loops[0][1:] == (moved, moved):
            moved *= loops.pop(0).extent
        if first:
            loops.append(Loop(shape[0], source.strides[0], target.strides[0]))
        loops = loops or [Loop(1, 0, 0)]
        head = layout.Walk(moved, Address(source.rows), Address(target.rows), len(loops))
        self.call(kernel, target.place, source.place, self.constant(_words(head, loops)))

    def _read(self, box: Box, target: Grid, wire: np.dtype[Any]) -> None:
        pattern, dtype = self.pattern, self.pattern.inputs[box.array].dtype
        scaled, inputs = box.array in pattern.paired, self.arrays.inputs
        convert = NO_ADDRESS
        if scaled or wire != dtype:
            convert = load(*catalogue.convert(dtype)).address
        factor = inputs[box.array + 1].base if scaled else NOWHERE
        self._copy(inputs[box.array].of(box), target, box.shape, dtype.itemsize, convert, factor)

    def _copy(
        self,
        source: Grid,
        target: Grid,
        shape: Shape,
        item_bytes: int,
        convert: Address = NO_ADDRESS,
        factor: int = NOWHERE,
    ) -> None:
        if is_always(item_bytes == 0) or any(is_always(extent == 0) for extent in shape):
            return
        if source.rows or target.rows:
            return self.walk(load("walking.move").address, source, target, shape, item_bytes)
        loops = merged_loops(shape, source.strides, target.strides)
        if not convert and loops and loops[0][1:] == (item_bytes, item_bytes):
            item_bytes *= loops.pop(0).extent
        loops = loops or [Loop(1, item_bytes, item_bytes)]
        places = (source.base, source.offset, target.base, target.offset)
        copy = Copy(*places, item_bytes, self.stores, convert, factor, False, len(loops))
        earlier = self._last_copy
        self.add(layout.COPY, _words(copy, loops))
        if earlier and source.base != RECEIVE and _can_pair(*earlier, copy, loops):
            self._steps[-2] = layout.COPY, _words(earlier[0]._replace(paired=True), earlier[1])
        else:
            self._last_copy = copy, loops


def _lying_in(box: Box, specs: Sequence[Spec], grids: Sequence[Grid]) -> Place | None:
    grid = grids[box.array].of(box)
    return (
        grid.place
        if box.is_plain and is_packed(box.shape, grid.strides, specs[box.array].dtype.itemsize)
        else None
    )


def _words(head: Sequence[int], loops: list[Loop]) -> list[int]:
    return [*head, *(word for loop in loops for word in loop)]


def _can_pair(first: Copy, first_loops: list[Loop], second: Copy, loops: list[Loop]) -> bool:
    retargeted = second._replace(target=first.target, target_offset=first.target_offset)
    contiguous = [Loop(loops[0].extent, second.item_bytes, second.item_bytes)]
    own, other = _words(first, first_loops + loops), _words(retargeted, contiguous * 2)
    return len(own) == len(other) and all(
        is_always(a == b) for a, b in zip(own, other, strict=True)
    )


def merged_loops(shape: Shape, source_strides: Shape, target_strides: Shape) -> list[Loop]:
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
