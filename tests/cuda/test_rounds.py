"""The rounds of device reductions, played in NumPy on groups of any size. It needs no GPU."""

import types

import numpy as np
import pytest

from mpicoll._model.pattern import Reduction, Spec, Spread, cut, whole
from mpicoll._transports import device_rounds
from mpicoll._transports.device_rounds import Buffer, Flat
from mpicoll._transports.placement import Place

INT = np.dtype(np.int64)
SOURCE, TARGET, SCRATCH = range(3)


class Rank:
    def __init__(self, values):
        self.memory = {SOURCE: values.copy(), TARGET: np.zeros_like(values)}
        self.sent = self.messages = self.scratch = 0

    def reserve(self, nbytes):
        self.memory[base := SCRATCH + len(self.memory)] = np.zeros(nbytes // 8, INT)
        self.scratch += nbytes
        return Place(base)

    def at(self, place, nbytes):
        found = self.memory[place.base].view(np.uint8)[place.offset :][:nbytes]
        assert not nbytes or (place.offset >= 0 and len(found) == nbytes)
        return found


def play(ranks, rounds):
    """A message is sent in the round in which it is received."""
    for number in range(max(map(len, rounds))):
        now = {at: own[number] for at, own in enumerate(rounds) if number < len(own)}
        mail = {}
        for at, own in now.items():
            for peer, buffer in own.sends.items():
                if buffer.nbytes and not (peer == at and own.rows):
                    mail[at, peer] = ranks[at].at(*buffer).copy()
                    ranks[at].sent += buffer.nbytes * (peer != at)
                    ranks[at].messages += peer != at
        for at, (_, receives, rows, folds) in now.items():
            for peer, buffer in receives.items():
                if buffer.nbytes and not (peer == at and rows):
                    ranks[at].at(*buffer)[:] = mail.pop((peer, at))
            for fold in folds:
                places = [rows.place_of(row) for row in range(fold.sources)]
                places[rows.own : rows.own + 1] = [rows.own_place] * (rows.own < fold.sources)
                total = sum(ranks[at].at(place, rows.items * 8).view(INT) for place in places)
                ranks[at].at(fold.target, rows.items * 8).view(INT)[:] = total
        assert not mail


def reduction(rank, size, spread, lengths):
    spec = Spec((sum(lengths),), INT)
    boxes = cut(spec.shape, 0, lengths) if spread is Spread.SCATTER else [whole(spec.shape)]
    arrays = {"inputs": (spec,), "outputs": (spec,), "parts": tuple([box] for box in boxes)}
    return Reduction(
        name="", agreed="", rank=rank, size=size, op="sum", dtype=INT, spread=spread, **arrays
    )


def play_all_reduce(values, nodes):
    ranks, size = [Rank(own) for own in values], len(values)
    topology = types.SimpleNamespace(nodes=nodes, widest=max(map(len, nodes)))
    flat, items = Flat(Place(SOURCE), INT), range(values.shape[1])
    levels = [device_rounds.levels_of(topology, rank) for rank in range(size)]
    patterns = [reduction(rank, size, Spread.ALL, [len(items)]) for rank in range(size)]
    rounds = [
        device_rounds.all_reduce(pattern, own, items, flat, flat, rank.reserve)
        for pattern, own, rank in zip(patterns, levels, ranks, strict=True)
    ]
    play(ranks, rounds)
    for rank in ranks:
        np.testing.assert_array_equal(rank.memory[SOURCE], values.sum(0))
    return ranks, levels


@pytest.mark.parametrize("items", [0, 1, 100, 40_001])
@pytest.mark.parametrize("widths", [[1], [3], [17], [8] * 4, [4] * 36, [1] * 34, [3, 2, 4]])
def test_an_all_reduce_costs_the_same_on_any_group(rng, widths, items):
    order = rng.permutation(sum(widths))
    nodes = [sorted(x.tolist()) for x in np.split(order, np.cumsum(widths)[:-1])]
    ranks, levels = play_all_reduce(rng.integers(1000, size=(len(order), items)), nodes)
    if items > 100:
        assert max(max(rank.sent, rank.scratch) for rank in ranks) <= 2 * 8 * items
        assert max(rank.messages for rank in ranks) <= 2 * 18
    if len(set(widths)) == 1 and 1 < widths[0] <= 16:
        assert all(levels[rank][0] == node for node in nodes for rank in node)


@pytest.mark.parametrize("size", [1, 2, 3, 7, 20])
@pytest.mark.parametrize("spread", list(Spread))
@pytest.mark.parametrize("way", [device_rounds.in_one_round, device_rounds.in_two_rounds])
def test_the_other_reductions(rng, size, spread, way):
    for lengths in ([0] * size, rng.integers(9, size=size), [0] * (size - 1) + [20_000]):
        values = rng.integers(1000, size=(size, sum(lengths)))
        ranks, flats = [Rank(own) for own in values], [Flat(Place(x), INT) for x in range(2)]
        patterns = [reduction(rank, size, spread, list(lengths)) for rank in range(size)]
        play(ranks, [way(x, *flats, rank.reserve) for x, rank in zip(patterns, ranks, strict=True)])
        for pattern, rank in zip(patterns, ranks, strict=True):
            wanted = device_rounds.wanted_by(pattern)[pattern.rank]
            expected = values[: pattern.source_count].sum(0)
            np.testing.assert_array_equal(rank.memory[TARGET][wanted], expected[wanted])
            if way is device_rounds.in_two_rounds and lengths[-1] > 9:
                assert max(rank.sent, rank.scratch) <= 2.05 * values[0].nbytes


@pytest.mark.parametrize("size", [3, 4, 19])
@pytest.mark.parametrize("items", [0, 1, 5000])
def test_a_broadcast(rng, size, items):
    values, root = rng.integers(1000, size=(size, items)), int(rng.integers(size))
    ranks, message = [Rank(own) for own in values], Buffer(Place(SOURCE), items * 8)
    play(ranks, [device_rounds.broadcast(rank, size, root, message) for rank in range(size)])
    for rank in ranks:
        np.testing.assert_array_equal(rank.memory[SOURCE], values[root])
        assert items == 1 or rank.sent <= items * 8
