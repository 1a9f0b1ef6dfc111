"""Random calls of every collective, each with its expected results."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import mpicoll
from tests.collectives import definitions
from tests.collectives.definitions import Ranks, made
from tests.support import arrays
from tests.support.arrays import for_each_rank, joined, pick, reduced


class Place(NamedTuple):
    """A group in the form that calls get it, and this rank's place in it."""

    group: Any
    rank: int
    size: int


class Call(NamedTuple):
    make: Callable  # (**options)
    inputs: list
    expected: list
    is_list: bool = False  # whether it gives its results, and takes its outs, as a sequence
    takes_out: bool = True


def _from_definition(definition, rng, place, scale):
    may_block = definition is definitions.exchange or rng.random() < 0.2
    trial = definition(rng, Ranks(place.rank, place.size, scale, may_block))
    make = functools.partial(trial.call, trial.own, place.group)
    return Call(make, [trial.own], [trial.expected], takes_out=not may_block)


def _coalesced(rng, place, scale):
    function = pick(rng, ["all_reduce", "all_gather_single", "reduce_scatter_single"])
    own, expected = [], []
    for _ in range(rng.integers(1, 4)):
        shape = (place.size, pick(rng, [1, 3, scale]))
        inputs = for_each_rank(rng, place.size, shape, pick(rng, ["f8", "f4"]))
        own.append(inputs[place.rank])
        whole = joined(inputs) if function == "all_gather_single" else reduced("sum", inputs)
        expected.append(whole[[place.rank]] if function == "reduce_scatter_single" else whole)
    arguments = {
        "all_reduce": ["sum"],
        "all_gather_single": [],
        "reduce_scatter_single": ["sum", [0] * len(own)],
    }[function]
    coalesced = getattr(mpicoll, f"{function}_coalesced")
    return Call(
        functools.partial(made, coalesced, own, *arguments, place.group), own, expected, True
    )


def _exact_sum(rng, place, scale):
    inputs = [rng.normal(size=scale) * 10.0 ** rng.integers(-9, 9) for _ in range(place.size)]
    own, total = inputs[place.rank], np.array(math.fsum(joined(inputs)))
    return Call(functools.partial(made, mpicoll.exact_sum, own, place.group), [own], [total])


def _all_reduce_loc(rng, place, scale):
    inputs = np.array(for_each_rank(rng, place.size, (scale,), "f8"))
    own = inputs[place.rank].copy()
    make = functools.partial(made, mpicoll.all_reduce_loc, own, place.rank, "min", place.group)
    return Call(make, [own], [inputs.min(0), inputs.argmin(0)], True)


def _barrier(rng, place, scale):
    def make(**options):
        mpicoll.barrier(place.group, **options)
        return []

    return Call(make, [], [], True, takes_out=False)


def halo(rng, mesh, scale):
    """On a one-dimensional mesh: the exchange, or its adjoint."""
    rank, size, rows = mesh.get_local_rank(), mesh.size(), 2
    if rng.random() < 0.5:
        whole = arrays.values(rng, (size * rows, scale), "f8")
        padded = np.pad(whole, [(1, 1), (0, 0)], "wrap" if mesh.periodic[0] else "constant")
        own, expected = whole[rank * rows :][:rows].copy(), padded[rank * rows :][: rows + 2]
        return Call(functools.partial(made, mpicoll.halo_exchange, own, 1, mesh), [own], [expected])
    blocks, whole = (
        for_each_rank(rng, size, (rows + 2, scale), "f8"),
        np.zeros((size * rows, scale)),
    )
    for owner, block in enumerate(blocks):
        for row, values in enumerate(block, owner * rows - 1):
            if mesh.periodic[0] or 0 <= row < len(whole):
                whole[row % len(whole)] += values
    own, expected = blocks[rank], whole[rank * rows :][:rows]
    return Call(functools.partial(made, mpicoll.halo_reduce, own, 1, mesh), [own], [expected])


class Ghosts:
    """An IndexMap, with every rank's part of it."""

    ROWS = 3

    def __init__(self, rng, place):
        self._place = place
        self._ghosts = [rng.integers(self.ROWS * place.size, size=4) for _ in range(place.size)]
        self._map = mpicoll.IndexMap(self.ROWS, self._ghosts[place.rank], place.group)

    def draw(self, rng, scale):
        rank, size = self._place.rank, self._place.size
        whole = arrays.values(rng, (self.ROWS * size, scale), "f8")
        own = whole[rank * self.ROWS :][: self.ROWS].copy()
        if rng.random() < 0.5:
            make = functools.partial(made, mpicoll.ghost_gather, own, self._map)
            return Call(make, [own], [whole[self._ghosts[rank]]])
        rows = for_each_rank(rng, size, (4, scale), "f8")
        np.add.at(whole, joined(self._ghosts), joined(rows))
        make = functools.partial(made, mpicoll.ghost_reduce, own, rows[rank], "sum", self._map)
        return Call(make, [own, rows[rank]], [whole[rank * self.ROWS :][: self.ROWS]])


#: Each takes a generator, a Place and the length of one dimension.
ON_ANY_GROUP = [
    *(functools.partial(_from_definition, each) for each in definitions.DEFINITIONS),
    *(_coalesced, _exact_sum, _all_reduce_loc, _barrier),
]
