"""Reductions and broadcasts as rounds of point-to-point messages between flat buffers.

What a rank sends, and the room that it needs, do not grow with the group. For an input of n bytes:

    all_reduce      a reduce-scatter and an all-gather        sends under 2 n
    reduce_scatter  each part goes straight to its rank       sends under n
    reduce          a reduce-scatter and a gather             sends under 2 n
    scan            a reduce-scatter of prefixes, and back    sends under 2 n
    broadcast       a scatter and an all-gather               sends at most n

This module only says what goes where. `mpicoll.cuda` makes steps of it, on device buffers or on
pinned pieces.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll import _tuning
from mpicoll._model.arithmetic import accumulation_dtype
from mpicoll._model.lengths import round_up
from mpicoll._model.pattern import Reduction, Spread
from mpicoll._transports.mpi_calls import MpiCalls
from mpicoll._transports.placement import Place
from mpicoll._transports.topology import Topology

#: Gives the place of so many bytes of scratch.
Reserve = Callable[[int], Place]
_ALIGNMENT = 16  # a GPU's widest access


class Flat(NamedTuple):
    """Consecutive elements, of which only some need to exist. Number 0 would lie at `place`."""

    place: Place
    dtype: np.dtype[Any]

    @classmethod
    def holding(cls, items: range, place: Place, dtype: np.dtype[Any]) -> Flat:
        return cls(place.plus(-items.start * dtype.itemsize), dtype)

    def part(self, items: range) -> Buffer:
        size = self.dtype.itemsize
        return Buffer(self.place.plus(items.start * size), len(items) * size)


class Buffer(NamedTuple):
    place: Place
    nbytes: int


class Rows(NamedTuple):
    """The same elements from each of several ranks, in rank order."""

    place: Place
    stride: int
    items: int
    dtype: np.dtype[Any]
    own: int  # this rank's row, which no message fills
    own_place: Place  # where that lies instead

    def place_of(self, row: int) -> Place:
        return self.place.plus(row * self.stride)


class Fold(NamedTuple):
    """Combine the first so many rows."""

    sources: int
    target: Place
    dtype: np.dtype[Any]
    divisor: int


class Round(NamedTuple):
    """Messages by peer. The folds come once all of them are complete."""

    sends: dict[int, Buffer]
    receives: dict[int, Buffer]
    rows: Rows | None = None
    folds: Sequence[Fold] = ()

    def post(self, calls: MpiCalls, rank: int) -> None:
        """Each rank begins after itself, so that they do not all turn to one peer at once."""
        for name, messages in ("Irecv", self.receives), ("Isend", self.sends):
            for peer in sorted(messages, key=lambda peer: (peer < rank, peer)):
                if peer != rank and messages[peer].nbytes:
                    calls.post(name, *messages[peer], peer)


def levels_of(topology: Topology, rank: int) -> list[list[int]]:
    """The ranks with which this one shares each stage of an all-reduce.

    Its node comes first, so that only a share of the data crosses the network. Many nodes are
    split into further stages, which keeps the messages few and large.
    """
    nodes = topology.nodes
    order = [own for ranks in nodes for own in ranks]
    if has_equal_nodes(topology):
        widths = [*_factors(len(nodes[0])), *_factors(len(nodes))]
    else:
        widths = _factors(len(order))
    position, stride, levels = order.index(rank), 1, []
    for width in widths or [1]:
        first = position - position // stride % width * stride
        levels.append(order[first : first + width * stride : stride])
        stride *= width
    return levels


def has_equal_nodes(topology: Topology) -> bool:
    return all(len(ranks) == topology.widest for ranks in topology.nodes)


def _factors(number: int) -> list[int]:
    """Each is at most DEVICE_FAN, unless it has no such factor of its own."""
    factors = []
    while number > 1:
        fitting = (x for x in range(min(number, _tuning.DEVICE_FAN), 1, -1) if not number % x)
        factors.append(next(fitting, number))
        number //= factors[-1]
    return factors


def _split(items: range, peers: Sequence[int]) -> dict[int, range]:
    """Nearly equal slices, which begin at multiples of _ALIGNMENT elements."""
    length = round_up(-(-len(items) // len(peers)), _ALIGNMENT)
    return {peer: items[at * length : (at + 1) * length] for at, peer in enumerate(peers)}


def _scatter(rank: int, slices: dict[int, range], source: Flat, reserve: Reserve) -> Round:
    """Each of these ranks gets its slice from all of them."""
    own = source.part(slices[rank])
    stride = round_up(own.nbytes, _ALIGNMENT)
    place, index = reserve(len(slices) * stride), list(slices).index(rank)
    rows = Rows(place, stride, len(slices[rank]), source.dtype, index, own.place)
    receives = {peer: Buffer(rows.place_of(at), own.nbytes) for at, peer in enumerate(slices)}
    return Round({peer: source.part(items) for peer, items in slices.items()}, receives, rows)


def _all_gather(rank: int, slices: dict[int, range], whole: Flat) -> Round:
    receives = {peer: whole.part(items) for peer, items in slices.items()}
    return Round(dict.fromkeys(slices, receives[rank]), receives)


def all_reduce(
    pattern: Reduction,
    levels: Sequence[Sequence[int]],
    items: range,
    source: Flat,
    target: Flat,
    reserve: Reserve,
) -> list[Round]:
    """`source` may be `target`. One rank forms each element, so all get the same bits."""
    wide, scatters, gathers = accumulation_dtype(pattern.dtype), [], []
    for level, peers in enumerate(levels, 1):
        slices, is_last = _split(items, peers), level == len(levels)
        items, total = slices[pattern.rank], target
        if wide != target.dtype and not is_last:  # half precision is rounded once
            total = Flat.holding(items, reserve(len(items) * wide.itemsize), wide)
        divisor = pattern.divisor if is_last else 1
        fold = Fold(len(peers), total.part(items).place, total.dtype, divisor)
        scatters.append(_scatter(pattern.rank, slices, source, reserve)._replace(folds=[fold]))
        gathers.append(_all_gather(pattern.rank, slices, target))
        source = total
    return scatters + gathers[::-1]


def wanted_by(pattern: Reduction) -> dict[int, range]:
    """The elements of the joined parts that each rank gets."""
    lengths = [sum(box.size for box in part) for part in pattern.parts]
    ranges = list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(lengths)])))
    return dict(enumerate(ranges if pattern.spread is Spread.SCATTER else ranges * pattern.size))


def _source_count(pattern: Reduction, rank: int) -> int:
    return {Spread.SCAN: rank + 1, Spread.EXCLUSIVE_SCAN: rank}.get(pattern.spread, pattern.size)


def is_balanced(pattern: Reduction) -> bool:
    """Whether no rank of a single round would receive more than twice an input."""
    wanted = wanted_by(pattern)
    return max(map(len, wanted.values())) * pattern.size <= 2 * wanted[pattern.size - 1].stop


def in_one_round(pattern: Reduction, source: Flat, target: Flat, reserve: Reserve) -> list[Round]:
    """Each rank receives all that it needs, and folds that alone."""
    rank, wanted, count = pattern.rank, wanted_by(pattern), pattern.source_count
    sends, receives, rows, _ = _scatter(rank, wanted, source, reserve)
    sends = {peer: x for peer, x in sends.items() if rank < _source_count(pattern, peer)}
    receives = {peer: x for peer, x in receives.items() if peer < count}
    fold = Fold(count, target.part(wanted[rank]).place, target.dtype, pattern.divisor)
    return [Round(sends, receives, rows, [fold] if count else [])]


def in_two_rounds(pattern: Reduction, source: Flat, target: Flat, reserve: Reserve) -> list[Round]:
    """Each rank folds an equal slice for all others, and then sends them what they want of it."""
    rank, wanted, dtype = pattern.rank, wanted_by(pattern), target.dtype
    slices = _split(range(wanted[pattern.size - 1].stop), range(pattern.size))
    own, totals, folds, sends = slices[rank], dict[int, Flat](), [], {}
    for peer, items in wanted.items():
        count, shared = _source_count(pattern, peer), _shared(items, own)
        if count and shared and count not in totals:
            totals[count] = Flat.holding(own, reserve(len(own) * dtype.itemsize), dtype)
            divisor = count if pattern.op == "avg" else 1
            folds.append(Fold(count, totals[count].part(own).place, dtype, divisor))
        if count and shared:
            sends[peer] = totals[count].part(shared)
    needed = wanted[rank] if pattern.source_count else range(0)
    receives = {peer: target.part(_shared(needed, items)) for peer, items in slices.items()}
    return [_scatter(rank, slices, source, reserve)._replace(folds=folds), Round(sends, receives)]


def _shared(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def broadcast(rank: int, size: int, root: int, message: Buffer) -> list[Round]:
    """In place. The root sends each of the others a slice, and they pass those on."""
    whole = Flat(message.place, np.dtype(np.uint8))
    slices = _split(range(message.nbytes), [peer for peer in range(size) if peer != root])
    if rank == root:
        return [Round({peer: whole.part(items) for peer, items in slices.items()}, {})]
    return [Round({}, {root: whole.part(slices[rank])}), _all_gather(rank, slices, whole)]
