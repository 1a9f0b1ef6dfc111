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

_HALO_ROWS = 2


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

    def on(self, inputs):
        """`make`, with other arrays in the place of its inputs."""
        others = {id(own): other for own, other in zip(self.inputs, inputs, strict=True)}

        def swapped(value):
            return (
                list(map(swapped, value)) if type(value) is list else others.get(id(value), value)
            )

        return functools.partial(self.make.func, *map(swapped, self.make.args))


def _from_definition(definition, rng, place, scale):
    may_block = definition is definitions.exchange or rng.random() < 0.2
    trial = definition(rng, Ranks(place.rank, place.size, scale, may_block))
    make = functools.partial(trial.call, trial.own, place.group)
    return Call(make, [trial.own], [trial.expected], takes_out=not may_block)


def _coalesced(function, rng, place, scale):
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


def halo_exchange(rng, mesh, scale):
    """On a one-dimensional mesh."""
    first = mesh.get_local_rank() * _HALO_ROWS
    whole = arrays.values(rng, (mesh.size() * _HALO_ROWS, scale), "f8")
    padded = np.pad(whole, [(1, 1), (0, 0)], "wrap" if mesh.periodic[0] else "constant")
    own, expected = whole[first:][:_HALO_ROWS].copy(), padded[first:][: _HALO_ROWS + 2]
    return Call(functools.partial(made, mpicoll.halo_exchange, own, 1, mesh), [own], [expected])


def halo_reduce(rng, mesh, scale):
    blocks = for_each_rank(rng, mesh.size(), (_HALO_ROWS + 2, scale), "f8")
    whole, rank = np.zeros((mesh.size() * _HALO_ROWS, scale)), mesh.get_local_rank()
    for owner, block in enumerate(blocks):
        for row, values in enumerate(block, owner * _HALO_ROWS - 1):
            if mesh.periodic[0] or 0 <= row < len(whole):
                whole[row % len(whole)] += values
    own, expected = blocks[rank], whole[rank * _HALO_ROWS :][:_HALO_ROWS]
    return Call(functools.partial(made, mpicoll.halo_reduce, own, 1, mesh), [own], [expected])


class Ghosts:
    """An IndexMap and a BoxMap, with every rank's part of them."""

    ROWS = 3

    def __init__(self, rng, place):
        self._place = place
        self._ghosts = [rng.integers(self.ROWS * place.size, size=4) for _ in range(place.size)]
        self._map = mpicoll.IndexMap(self.ROWS, self._ghosts[place.rank], place.group)
        bounds = np.sort(rng.integers(self.ROWS * place.size + 1, size=(place.size, 3)))
        self._wanted = slice(*bounds[place.rank, ::2])
        held = slice(self.ROWS * place.rank, self.ROWS * (place.rank + 1))
        self._box_map = mpicoll.BoxMap(held, self._wanted, place.group)

    def redistribute(self, rng, scale):
        whole, own = self._draw_rows(rng, scale)
        make = functools.partial(made, mpicoll.redistribute, own, self._box_map)
        return Call(make, [own], [whole[self._wanted]])

    def ghost_gather(self, rng, scale):
        whole, own = self._draw_rows(rng, scale)
        make = functools.partial(made, mpicoll.ghost_gather, own, self._map)
        return Call(make, [own], [whole[self._ghosts[self._place.rank]]])

    def ghost_reduce(self, rng, scale):
        (whole, own), rank = self._draw_rows(rng, scale), self._place.rank
        rows = for_each_rank(rng, self._place.size, (4, scale), "f8")
        np.add.at(whole, joined(self._ghosts), joined(rows))
        make = functools.partial(made, mpicoll.ghost_reduce, own, rows[rank], "sum", self._map)
        return Call(make, [own, rows[rank]], [whole[rank * self.ROWS :][: self.ROWS]])

    def _draw_rows(self, rng, scale):
        whole = arrays.values(rng, (self.ROWS * self._place.size, scale), "f8")
        return whole, whole[self._place.rank * self.ROWS :][: self.ROWS].copy()


#: Each takes a generator, a Place and the length of one dimension.
ON_ANY_GROUP = {
    **{x.__name__: functools.partial(_from_definition, x) for x in definitions.DEFINITIONS},
    **{
        f"{name}_coalesced": functools.partial(_coalesced, name)
        for name in ("all_reduce", "all_gather_single", "reduce_scatter_single")
    },
    "exact_sum": _exact_sum,
    "all_reduce_loc": _all_reduce_loc,
    "barrier": _barrier,
}
ON_A_MESH = {"halo_exchange": halo_exchange, "halo_reduce": halo_reduce}
ON_GHOSTS = {
    "ghost_gather": Ghosts.ghost_gather,
    "ghost_reduce": Ghosts.ghost_reduce,
    "redistribute": Ghosts.redistribute,
}
NAMES = [*ON_ANY_GROUP, *ON_A_MESH, *ON_GHOSTS]


def on_world(name, rng, scale):
    world = Place(mpicoll.WORLD, mpicoll.WORLD.rank(), mpicoll.WORLD.size())
    if name in ON_A_MESH:
        ring = mpicoll.init_device_mesh("cpu", (world.size,), periodic=True)
        return ON_A_MESH[name](rng, ring, scale)
    if name in ON_GHOSTS:
        return ON_GHOSTS[name](Ghosts(rng, world), rng, scale)
    return ON_ANY_GROUP[name](rng, world, scale)
