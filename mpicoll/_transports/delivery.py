"""The steps that put a Movement's messages into the outputs, on any transport."""

from __future__ import annotations

from collections.abc import Callable

from mpicoll._model.arithmetic import accumulation_dtype
from mpicoll._model.pattern import Box, Movement, Spec
from mpicoll._native import catalogue
from mpicoll._native.loader import load
from mpicoll._native.word_types import Address
from mpicoll._transports.placement import Grid, Place
from mpicoll._transports.steps import Steps


class Delivery:
    """Making it captures what this rank has for itself."""

    def __init__(self, steps: Steps, pattern: Movement) -> None:
        self._steps, self._pattern = steps, pattern
        steps.keep(pattern.own_copies)
        if pattern.op:
            own = pattern.sends.get(pattern.rank, ())
            spec = Spec((sum(box.size for box in own),), pattern.outputs[0].dtype)
            self._own = steps.arrays.temporary(spec).place
            steps.pack(own, self._own)

    def finish(self, open_message: Callable[[int], Place | None]) -> None:
        """`open_message(rank)` adds what makes its message readable, unless that is in place."""
        pattern, rank = self._pattern, self._pattern.rank
        if pattern.op:
            return self._combine(open_message)
        # Each rank begins after itself, so that they do not all read from one peer at once.
        for source in sorted(map(int, pattern.receives), key=lambda x: (x - rank) % pattern.size):
            if source != rank and (place := open_message(source)):
                self._steps.unpack(pattern.receives[source], place)

    def _combine(self, open_message: Callable[[int], Place | None]) -> None:
        steps, pattern = self._steps, self._pattern
        (shape, dtype), result = pattern.outputs[0], steps.arrays.outputs[0]
        wide, touched = (
            accumulation_dtype(dtype),
            [x for xs in pattern.receives.values() for x in xs],
        )
        kernel, *converters = (load(*x).address for x in catalogue.combine(pattern.op, dtype))
        total = result
        if wide != dtype:  # only the cells that are touched are widened
            total = steps.arrays.temporary(Spec(shape, wide))
            self._convert(touched, result, total, converters[0])
        for source, boxes in sorted(pattern.receives.items(), key=lambda entry: entry[0]):
            at = self._own if source == pattern.rank else open_message(source)
            assert at is not None
            for box in boxes:
                message = Grid.packed(at, box.shape, dtype.itemsize)
                steps.walk(kernel, message, total.of(box), box.shape)
                at = at.plus(box.size * dtype.itemsize)
        if wide != dtype:
            self._convert(touched, total, result, converters[1])

    def _convert(self, boxes: list[Box], source: Grid, target: Grid, kernel: Address) -> None:
        for box in boxes:
            self._steps.walk(kernel, source.of(box), target.of(box), box.shape)
