import collections
import itertools
import time

import numpy as np
import pytest

from mpicoll._bench import harness, results
from mpicoll._bench.case import Contender, Timing, Trial, equal_to
from mpicoll._bench.units import parse_size, size_text


def anything(result, version):
    return True


@pytest.mark.parametrize("count", [2, 3, 4, 5])
def test_every_contender_takes_every_place_equally_often(count):
    orders = list(itertools.islice(harness.orders(count), 2 * count))
    assert all(sorted(order) == list(range(count)) for order in orders)
    places = collections.Counter(place for order in orders for place in enumerate(order))
    assert set(places.values()) == {2}
    pairs = {pair for order in orders for pair in itertools.pairwise(order)}
    assert all((second, first) in pairs for first, second in pairs)


def test_equal_to_compares_values_shape_and_dtype():
    is_right = equal_to(lambda version: np.full(2, version, np.float32))
    assert is_right(np.ones(2, np.float32), 1)
    assert not is_right(np.ones(2, np.float32), 2)
    assert not is_right(np.ones(1, np.float32), 1)
    assert not is_right(np.ones(2, np.float64), 1)


def test_a_row_gives_the_rivals_time_over_ours():
    timings = {"ours": Timing(2.0, 1.0, 3.0, None), "theirs": Timing(6.0, 5.0, 7.0, None)}
    row = results.row(2048, Trial([], print, anything, 100), harness.Measurement(timings, 5, []))
    assert row["speedup"] == {"theirs": 3.0}
    assert (row["label"], row["bus_bytes_per_second"]) == ("2 KiB", 50)


def test_the_geometric_mean_leaves_out_small_sizes():
    rows = [{"bytes": n, "speedup": {"x": x}} for n, x in ((8, 100), (2**16, 2), (2**20, 8))]
    mean = results.geometric_mean(rows)
    assert mean == {"bytes": [2**16, 2**20], "speedup": {"x": pytest.approx(4)}}
    assert results.geometric_mean(rows[:2]) is None


@pytest.mark.parametrize(
    ("text", "nbytes"), [("8", 8), ("8B", 8), ("64k", 2**16), ("16MiB", 2**24), ("3 GiB", 3 << 30)]
)
def test_sizes(text, nbytes):
    assert parse_size(text) == parse_size(size_text(nbytes)) == nbytes


@pytest.mark.parametrize("text", ["", "0", "-8", "1.5MiB", "1MB", "big"])
def test_bad_sizes(text):
    with pytest.raises(ValueError, match="is no size"):
        parse_size(text)


@pytest.mark.mpi
@pytest.mark.ranks(1, 2, 3)
class TestOnRanks:
    def test_each_call_follows_a_fresh_rewrite(self):
        events = []
        contenders = [Contender(name, lambda name=name: events.append(name)) for name in "abc"]
        measured = harness.measure(Trial(contenders, events.append, anything), 0.01)
        assert events[::2] == list(range(len(events) // 2))
        calls = collections.Counter(events[1::2])
        assert calls["a"] == calls["b"] == calls["c"] > measured.calls >= harness.MIN_CALLS

    def test_the_slowest_rank_counts(self, rank, size):
        slow = Contender("slow", lambda: time.sleep(0.01 * (rank == size - 1)))
        assert harness.measure(Trial([slow], int, anything), 0).timings["slow"].median >= 0.01

    def test_start_is_timed_apart_from_the_sleep_and_the_wait(self, monkeypatch):
        clock = [0]

        def spend(seconds):
            clock[0] += int(seconds * 1e9)

        lazy = Contender("lazy", lambda: spend(1), start=lambda: spend(2), sleep_seconds=4)
        with monkeypatch.context() as patch:
            patch.setattr(time, "perf_counter_ns", lambda: clock[0])
            patch.setattr(time, "sleep", spend)
            measured = harness.measure(Trial([lazy], lambda _: spend(8), anything), 0)
        assert measured.timings["lazy"] == Timing(1, 1, 1, 2)

    def test_wrong_and_stale_results_are_found_on_any_rank(self, rank, size):
        x, kept = np.zeros(3), []

        def stale():
            kept.append(x.copy())
            return kept[0]

        contenders = [
            Contender("right", x.copy),
            Contender("stale", stale),
            Contender("wrong on one rank", lambda: x + (rank == size - 1)),
        ]
        trial = Trial(contenders, x.fill, equal_to(lambda version: np.full(3, float(version))))
        assert harness.measure(trial, 0).wrong == ["stale", "wrong on one rank"]
