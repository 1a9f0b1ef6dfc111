"""One rank's part in a collective, in terms that no transport owns.

Two primitives carry every collective: a Movement sends boxes of the inputs to boxes of other
ranks' outputs, and a Reduction combines them elementwise. A pattern depends on shapes and
dtypes, never on values or memory layout.
"""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mpicoll._model.arithmetic import accumulation_dtype
from mpicoll._model.digests import digest_of_text, weighted_sum
from mpicoll._model.dtypes import dtype_text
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
        return f"shape={self.shape}, dtype={dtype_text(self.dtype)}"

    def text(self, *free_axes: int) -> str:
        """With "*" for the lengths that may differ between ranks."""
        lengths = ["*" if axis in free_axes else str(n) for axis, n in enumerate(self.shape)]
        shape = f"({', '.join(lengths)}{',' * (len(lengths) == 1)})"
        return f"shape={shape}, dtype={dtype_text(self.dtype)}"


class Box(NamedTuple):
    """A rectangular part of one of the inputs or outputs. Its elements travel in C order."""

    array: int
    start: Shape
    shape: Shape
    #: If given, how it runs along each axis: 1, or -1 backwards, or 0 to repeat one cell.
    steps: Shape = ()
    #: If given, its rows lie at these int64 indices along axis 0, where `start` is 0.
    rows: np.ndarray | None = None

    @property
    def is_plain(self) -> bool:
        return not self.steps and self.rows is None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        """A repeated cell appears once, to be broadcast."""
        axes = zip(self.start, self.shape, self.steps or (1,) * len(self.shape), strict=True)
        return tuple(
            slice(at, at - n if at >= n else None, -1)
            if step < 0
            else slice(at, at + (n if step else 1))
            for at, n, step in axes
        )


def whole(shape: Shape, array: int = 0) -> Box:
    return Box(array, (0,) * len(shape), shape)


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


class Prologue(NamedTuple):
    """A kernel that makes a temporary input from others, whatever their layout.

    It gets its target, then the address and the layout of each source, then some numbers. A layout
    is the number of axes, their lengths and their strides.
    """

    kernel: tuple[str, ...]
    sources: tuple[int, ...]
    target: int
    numbers: tuple[int, ...] = ()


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
    #: Likewise, unless the outputs are the caller's, which keep their values there.
    blanks: tuple[tuple[Any, Box], ...] = ()
    #: Whether it is the round in which a call first exchanges its counts, one with each peer.
    is_round: bool = False
    #: Whether the input has the same size on all ranks, so that all would batch it alike.
    uniform: bool = True
    #: The inputs of a Reduction that are read with the next one. That is their factor, a 0-d array
    #: of the accumulation dtype.
    paired: frozenset[int] = frozenset()
    prologues: tuple[Prologue, ...] = ()
    #: The first output of each is a temporary, unless it is the only one.
    epilogues: tuple[Epilogue, ...] = ()

    @functools.cached_property
    def given(self) -> list[int]:
        """The inputs that the caller passes."""
        made = {prologue.target for prologue in self.prologues}
        return [index for index in range(len(self.inputs)) if index not in made]

    @functools.cached_property
    def results(self) -> list[int]:
        """The outputs that the caller gets."""
        raw = {epilogue.outputs[0] for epilogue in self.epilogues if epilogue.outputs[1:]}
        return [index for index in range(len(self.outputs)) if index not in raw]

    @functools.cached_property
    def own_copies(self) -> Sequence[tuple[Box, Box]]:
        """The input boxes that this rank's outputs begin as, each with its place there."""
        return ()

    @property
    def description(self) -> str:
        return f"{self.name}({', '.join(filter(None, (self.agreed, self.local)))})"

    @functools.cached_property
    def signature(self) -> int:
        """A digest of what the ranks must agree on."""
        return digest_of_text(f"{self.signed_as or self.name}({self.agreed})")

    @property
    def is_among_neighbours(self) -> bool:
        return False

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
        """The size of what it sends first, as all ranks count it if the pattern is uniform."""
        first = self.prologues[0].target if self.prologues else 0
        return Spec(self.inputs[first].shape, self.outputs[0].dtype).nbytes if self.inputs else 0

    @functools.cached_property
    def nbytes(self) -> int:
        """The larger of this rank's inputs and outputs, without those that only steer or finish."""
        steering = {index + 1 for index in self.paired}
        steering |= {index for prologue in self.prologues for index in prologue.sources}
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
    #: If given, what arrives is combined with what lies there, in the order of the senders' ranks.
    op: str = ""
    #: Whether each message is a single plain box at both ends, even though it is not `uniform`.
    is_box_to_box: bool = False
    #: With an op: what lies there at first.
    initial: tuple[tuple[Box, Box], ...] = ()

    @functools.cached_property
    def own_copies(self) -> Sequence[tuple[Box, Box]]:
        if self.op:
            return self.initial
        sides = self.sends.get(self.rank, ()), self.receives.get(self.rank, ())
        return list(zip(*sides, strict=True))

    @property
    def is_multicast(self) -> bool:
        return self.flow in (Flow.ALL_GATHER, Flow.BROADCAST)

    @property
    def is_among_neighbours(self) -> bool:
        return self.flow is Flow.NEIGHBOURS

    @property
    def peers(self) -> Sequence[int]:
        if self.is_among_neighbours:
            return sorted(map(int, {self.rank, *self.sends, *self.receives}))
        return range(self.size)

    @functools.cached_property
    def balance(self) -> int:
        if self.is_multicast:
            return 0  # the signature covers every size
        balance = 0
        for peer, boxes in self.sends.items():
            balance ^= message_digest(self.rank, peer, boxes)
        for peer, boxes in self.receives.items():
            balance ^= message_digest(peer, self.rank, boxes)
        return balance


def message_digest(source: int, target: int, boxes: Sequence[Box]) -> int:
    """Equal at both ends of a message if they agree on the shapes of its boxes."""
    extents = [n * (box.size != 0) for box in boxes for n in box.shape or (1,)]
    return weighted_sum(str((int(source), int(target))), [1, *extents])


@dataclass(frozen=True, eq=False, kw_only=True)
class WideAllToAll(Pattern):
    """An all-to-all of rows whose size does not grow with the group's, as a Movement's does.

    Its inputs are the rows, and a table of C ints with the counts and offsets of `MPI_Alltoallv`.
    In a round there are only the rows, one for each rank.
    """


@dataclass(frozen=True, eq=False, kw_only=True)
class Blocking(Pattern):
    """One on the window whose ranks do not know how much they will get. The call blocks for that.

    It has no outputs, and its last step makes its results.
    """

    outputs: tuple[Spec, ...] = ()
    uniform: bool = False

    @property
    def batch_bytes(self) -> int:
        return 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Ragged(Blocking):
    """Messages of bytes. They come with each call, so the pattern knows nothing of them."""

    #: The ranks from which this one gets a message, and which of their messages that is.
    senders: range
    message: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Joining(Blocking):
    """The ranks' arrays, joined along an axis on which their lengths differ."""

    axis: int
    is_receiver: bool
    #: If given, this rank shows only this length. Then all ranks get the lengths, and no array.
    withheld: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Migration(Blocking):
    """Rows for other ranks. Its inputs are some columns, and then the rank for each row."""

    #: This rank and its neighbours, in order. None stands for all.
    ranks: Sequence[int] | None

    @property
    def is_among_neighbours(self) -> bool:
        return self.ranks is not None

    @property
    def peers(self) -> Sequence[int]:
        return self.ranks or range(self.size)

    @functools.cached_property
    def balance(self) -> int:
        """Both ends of a pair add the same digest, if each lists the other."""
        pairs = (sorted((self.rank, peer)) for peer in self.ranks or () if peer != self.rank)
        return functools.reduce(operator.xor, (message_digest(a, b, ()) for a, b in pairs), 0)


class Spread(enum.Enum):
    """Who gets what of a Reduction."""

    ALL = enum.auto()  # there is one part, and every rank gets it
    SCATTER = enum.auto()  # rank r gets part r
    SCAN = enum.auto()  # rank r gets the only part, reduced over ranks 0 to r
    EXCLUSIVE_SCAN = enum.auto()  # the same over ranks 0 to r - 1


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduction(Pattern):
    """Box i of this rank's part is reduced into output `targets[i]`, which has as many elements."""

    op: str  # a canonical name, premul_sum, or a Custom
    dtype: np.dtype[Any]  # of the outputs; a premul_sum's input may be widened already
    spread: Spread
    parts: tuple[list[Box], ...]
    targets: tuple[int, ...] = (0,)

    @property
    def wire(self) -> np.dtype[Any]:
        """The dtype in which inputs reach our own kernels, which widen them as they fold."""
        return accumulation_dtype(self.dtype) if self.op == "premul_sum" else self.dtype

    @property
    def own_part(self) -> int:
        return self.rank if self.spread is Spread.SCATTER else 0

    @functools.cached_property
    def own_copies(self) -> Sequence[tuple[Box, Box]]:
        places = zip(self.parts[self.own_part], self.targets, strict=False)
        return [(box, whole(box.shape, target)) for box, target in places]

    @property
    def source_count(self) -> int:
        """This rank's result combines ranks 0 to source_count - 1."""
        if self.spread is Spread.SCAN:
            return self.rank + 1
        return self.rank if self.spread is Spread.EXCLUSIVE_SCAN else self.size

    @property
    def divisor(self) -> int:
        return self.source_count if self.op == "avg" else 1
