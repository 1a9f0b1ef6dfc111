"""One rank's part in a collective, in terms that no transport owns.

Two primitives carry every collective: a Movement sends boxes of the inputs to boxes of other
ranks' outputs, and a Reduction combines them elementwise. A pattern depends on shapes and
dtypes, never on values or memory layout.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mpicoll._model.digests import digest_of_text, weighted_sum
from mpicoll._model.lengths import larger

Shape = tuple[int, ...]


class Spec(NamedTuple):
    """An array without its data."""

    shape: Shape
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"shape={self.shape}, dtype={self.dtype}"

    def text(self, *free_axes: int) -> str:
        """With "*" for the lengths that may differ between ranks."""
        lengths = ["*" if axis in free_axes else str(n) for axis, n in enumerate(self.shape)]
        return f"shape=({', '.join(lengths)}{',' * (len(lengths) == 1)}), dtype={self.dtype}"


class Box(NamedTuple):
    """A rectangular part of one of the inputs or outputs. Its elements travel in C order."""

    array: int
    start: Shape
    shape: Shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + n) for at, n in zip(self.start, self.shape, strict=True))


def whole(shape: Shape) -> Box:
    return Box(0, (0,) * len(shape), shape)


def cut(shape: Shape, axis: int, lengths: Sequence[int]) -> list[Box]:
    """Consecutive slabs along `axis`."""
    origin, position, boxes = (0,) * len(shape), 0, []
    for length in lengths:
        boxes.append(Box(0, with_entry(origin, axis, position), with_entry(shape, axis, length)))
        position += length
    return boxes


def c_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for extent in reversed(shape):
        strides.append(itemsize)
        itemsize *= extent
    return tuple(reversed(strides))


def with_entry(shape: Shape, axis: int, value: int) -> Shape:
    return (*shape[:axis], value, *shape[axis + 1 :])


#: The boxes that make up the message to or from each rank.
Messages = dict[int, list[Box]]


class Bits(NamedTuple):
    """A fill value that is an operand of its plan."""

    word: int
    itemsize: int


class Epilogue(NamedTuple):
    """A kernel that runs once the data has arrived. It gets some outputs, then some numbers."""

    kernel: str
    outputs: tuple[int, ...]
    numbers: tuple[int, ...] = ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Pattern:
    name: str  # the public function
    agreed: str  # the arguments that must be equal on all ranks
    local: str = ""  # the others, for error messages
    signed_as: str = ""  # stands in for the name, in a round that any collective may begin with
    rank: int
    size: int
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    #: Parts of the outputs that are set to a 0-d array, or to Bits.
    fills: tuple[tuple[Any, Box], ...] = ()
    #: Whether the input has the same size on all ranks, so that all would batch it alike.
    uniform: bool = True
    #: The inputs that are read with the next one. In a Reduction that is their factor, a 0-d
    #: array of the accumulation dtype. In a Movement it holds a rank for each row, as int64, and
    #: the boxes refer to the rows in the order of those ranks. Both are then C-ordered.
    paired: frozenset[int] = frozenset()
    epilogues: tuple[Epilogue, ...] = ()

    @property
    def description(self) -> str:
        return f"{self.name}({', '.join(filter(None, (self.agreed, self.local)))})"

    @functools.cached_property
    def signature(self) -> int:
        """A digest of what the ranks must agree on."""
        return digest_of_text(f"{self.signed_as or self.name}({self.agreed})")

    @property
    def balance(self) -> int:
        """XORed over all ranks this gives 0, if each expects just what the others send."""
        return 0

    @property
    def peers(self) -> Sequence[int]:
        """The ranks whose arrival this one waits for, itself included."""
        return range(self.size)

    @property
    def batch_bytes(self) -> int:
        """The size of its first input, as all ranks count it if the pattern is uniform."""
        return Spec(self.inputs[0].shape, self.outputs[0].dtype).nbytes if self.inputs else 0

    @functools.cached_property
    def nbytes(self) -> int:
        """The larger of this rank's inputs and outputs, without those that only steer or finish."""
        steering = {index + 1 for index in self.paired}
        finished = {index for epilogue in self.epilogues for index in epilogue.outputs[1:]}
        read = sum(x.nbytes for at, x in enumerate(self.inputs) if at not in steering)
        return larger(
            read, sum(x.nbytes for at, x in enumerate(self.outputs) if at not in finished)
        )


class Flow(enum.Enum):
    """The shape of a Movement, which all ranks state alike."""

    ALL_GATHER = enum.auto()  # every rank sends one message, the same to all
    BROADCAST = enum.auto()  # so does the root alone
    ALL_TO_ALL = enum.auto()  # any message between any two ranks
    FEW_TO_FEW = enum.auto()  # a few messages; all ranks are checked against each other
    NEIGHBOURS = enum.auto()  # a few messages; only their ends wait for each other
    BARRIER = enum.auto()


@dataclass(frozen=True, eq=False, kw_only=True)
class Movement(Pattern):
    """Box i of `sends[b]` on rank a arrives in box i of `receives[a]` on rank b."""

    flow: Flow
    sends: Messages
    receives: Messages

    @property
    def is_multicast(self) -> bool:
        return self.flow in (Flow.ALL_GATHER, Flow.BROADCAST)

    @property
    def peers(self) -> Sequence[int]:
        if self.flow is Flow.NEIGHBOURS:
            return sorted(map(int, {self.rank, *self.sends, *self.receives}))
        return range(self.size)

    @functools.cached_property
    def balance(self) -> int:
        if self.is_multicast:
            return 0  # the signature covers every size
        ends = [((self.rank, int(peer)), boxes) for peer, boxes in self.sends.items()]
        ends += [((int(peer), self.rank), boxes) for peer, boxes in self.receives.items()]
        balance = 0
        for route, boxes in ends:
            extents = [n * (box.size != 0) for box in boxes for n in box.shape or (1,)]
            balance ^= weighted_sum(str(route), extents)
        return balance


class Spread(enum.Enum):
    """Who gets what of a Reduction."""

    ALL = enum.auto()  # there is one part, and every rank gets it
    SCATTER = enum.auto()  # rank r gets part r
    SCAN = enum.auto()  # rank r gets the only part, reduced over ranks 0 to r
    EXCLUSIVE_SCAN = enum.auto()  # the same over ranks 0 to r - 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduction(Pattern):
    """Box i of this rank's part is reduced into output `targets[i]`, which has as many elements."""

    op: str  # sum, avg, product, min, max, band, bor, bxor or premul_sum
    dtype: np.dtype[Any]  # of the outputs; a premul_sum's input may be widened already
    spread: Spread
    parts: tuple[list[Box], ...]
    targets: tuple[int, ...] = (0,)

    @property
    def own_part(self) -> int:
        return self.rank if self.spread is Spread.SCATTER else 0

    @property
    def source_count(self) -> int:
        """This rank's result combines ranks 0 to source_count - 1."""
        if self.spread is Spread.SCAN:
            return self.rank + 1
        return self.rank if self.spread is Spread.EXCLUSIVE_SCAN else self.size

    @property
    def divisor(self) -> int:
        return self.source_count if self.op == "avg" else 1
