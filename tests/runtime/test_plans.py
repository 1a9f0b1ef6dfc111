"""Which calls share a plan, and what a plan with operands says about each of them."""

import contextlib
import dataclasses
import sys
import weakref

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, _tuning, all_gather_single, all_reduce
from mpicoll._calls import planning
from mpicoll._engine import plan_cache
from mpicoll._native.records import runtime
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi


@pytest.fixture
def planned(monkeypatch):
    """The names of the calls that have been planned."""
    names, describe_all = [], planning.describe_all

    def noting(name, *rest):
        names.append(name)
        return describe_all(name, *rest)

    monkeypatch.setattr(planning, "describe_all", noting)
    return names


def warmed_up(name):
    """A group whose plan for all-reduces of flat float64 arrays has operands."""
    group = mpicoll.new_group(range(WORLD.size()), name)
    for n in range(1, _tuning.FIXED_VARIANTS + 2):
        all_reduce(np.ones(n), "sum", group).wait()
    return group


def test_changing_lengths_need_few_plans(planned, config, rng, rank, size):
    for step in range(300 if size <= 4 else 100):
        sizes = rng.integers(1, 200, size)
        rows, dest = np.full((sizes[rank], 3), rank), np.arange(sizes[rank]) % size
        assert all_reduce(np.ones(step + 1), "sum", WORLD, config=config)[-1] == size
        joined = all_gather_single(rows, 0, WORLD, sizes="auto", config=config)
        assert_same(joined[:, 0], np.repeat(np.arange(size), sizes))
        arrived, counts = mpicoll.exchange(rows, dest, WORLD, config=config)
        assert_same(arrived[:, 2], np.repeat(np.arange(size), counts))
    assert len(planned) < 30


def test_new_but_equal_arguments_find_their_plan(planned, comm, size):
    for _ in range(20):
        mesh = mpicoll.init_device_mesh("cpu", (size,), mesh_dim_names=("x",))
        for group in (mesh, (mesh, "x"), list(range(size)), np.arange(size), comm):
            config, op = mpicoll.Config(timeout=99), "SUM".lower()
            assert float(all_reduce(np.float32(1), op, group, config=config)) == size
    assert len(planned) <= 5


def test_arguments_that_only_look_equal_do_not(rank):
    mpicoll.broadcast(1.0, 0, WORLD).wait()
    for src in (False, 0.0, np.float64(0), np.False_):
        with pytest.raises(TypeError, match="src="):
            mpicoll.broadcast(1.0, src, WORLD)
    edges = [mpicoll.shift(1.0, WORLD.size(), WORLD, fill=fill) for fill in (0, 0.0, -0.0)]
    assert [bool(np.signbit(edge)) for edge in edges] == [False, False, True]
    for unit, expected in (("s", 1), ("ms", 1000)):
        edge = mpicoll.shift(np.zeros(1, f"m8[{unit}]"), 99, WORLD, fill=np.timedelta64(1, "s"))
        assert edge.view("i8").tolist() == [expected]


def test_a_bad_call_is_refused_with_its_own_numbers(size):
    for n in range(1, 10):
        all_gather_single(np.ones(n), 0, WORLD, sizes=[n] * size).wait()
    for bad in (77, -1, 2**62, 2**70):
        with pytest.raises(ValueError, match=rf"sizes=\[{bad}"):
            all_gather_single(np.ones(20), 0, WORLD, sizes=[bad] * size)


def test_the_history_has_each_calls_lengths():
    group = warmed_up("history of lengths")
    for n in (70, 80):
        all_reduce(np.ones(n), "sum", group).wait()
    calls = [x.resolved(x.pattern.description) for x in group._channel.history[-2:]]
    assert calls == [f"all_reduce(sum, shape=({n},), dtype=float64)" for n in (70, 80)]


@pytest.mark.one_node
@pytest.mark.ranks(2)
def test_a_mismatch_has_each_ranks_lengths(rank):
    group = warmed_up("mismatched lengths")
    with pytest.raises(mpicoll.CollectiveMismatch) as caught:
        all_reduce(np.ones(50 + rank), "sum", group).wait()
    for peer in range(2):
        assert f"rank {peer}: all_reduce(sum, shape=({50 + peer},), dtype" in str(caught.value)


def test_a_call_keeps_no_reference(config):
    x, tag, op = np.ones(3), "".join("tag"), mpicoll.ReduceOp.PREMUL_SUM(0.5)
    watched = (x, tag, op, config, x.dtype, WORLD, True)

    def counts_after_calls():
        for _ in range(2 * _tuning.HISTORY_LENGTH):
            with mpicoll.batch():
                total = all_reduce(x, op, WORLD, tag, config=config)
            float(all_reduce(total[0], "max", WORLD, tag, config=config))
            with pytest.raises(IndexError):
                all_gather_single(x, 3, WORLD, tag, config=config)
        return np.array([sys.getrefcount(value) for value in watched])

    # A leak is in every round, whereas the garbage of earlier tests goes only once.
    rounds = [counts_after_calls() for _ in range(4)]
    assert abs(np.diff(rounds, axis=0)).min(axis=0).max() < 50


@pytest.mark.parametrize("dtype", ["f8", "f4", "f2", "c16"])
@pytest.mark.parametrize("scope", [contextlib.nullcontext, mpicoll.batch])
def test_a_fill_that_follows_the_time(dtype, scope, planned, config, rng):
    def edge(fill):
        with scope():
            result = mpicoll.shift(np.ones(3, dtype), 99, WORLD, fill=fill, config=config)
        return result

    for fill in (*rng.normal(size=30), -0.0, 1e-40, np.inf, np.nan, np.float32(0.1)):
        assert edge(fill).wait().tobytes() == np.full(3, fill, dtype).tobytes()
    if dtype in ("f8", "f4") and scope is not mpicoll.batch:
        assert len(planned) < 12
    if dtype in ("f4", "f2"):
        with pytest.raises(TypeError, match=r"fill=1e\+300 must be"):
            edge(1e300)


@pytest.mark.parametrize(
    ("op", "bad"), [("sum", np.array([None])), (mpicoll.ReduceOp.PREMUL_SUM(0.5), np.arange(2))]
)
def test_a_coalesced_call_names_the_bad_array(op, bad):
    with pytest.raises(TypeError, match="all_reduce_coalesced: array 1: "):
        mpicoll.all_reduce_coalesced([np.ones(2), bad], op, WORLD)


def test_plans_are_evicted(monkeypatch, size):
    monkeypatch.setattr(_tuning, "MAX_PLANS", 20)
    monkeypatch.setattr(_tuning, "MAX_VARIANTS", 3)
    monkeypatch.setattr(_tuning, "FIXED_VARIANTS", 10**6)
    plan_cache.clear()
    for n in range(1, 10):
        assert mpicoll.all_reduce(np.ones(n), "sum", WORLD)[-1] == size
    assert sum(map(len, runtime.plans)) == 3
    for offset in range(50):
        mpicoll.shift(1, offset, WORLD).wait()
        assert sum(map(len, runtime.plans)) <= 20


def test_an_operation_in_flight_is_tracked_until_it_is_over(config):
    channel, x = WORLD._channel, np.ones(3000)
    mpicoll.barrier(WORLD)
    while channel.pending:  # an earlier test may have dropped a result
        mpicoll.progress()
    first, sent = channel.started, weakref.ref(x)
    mpicoll.all_reduce(x, "sum", WORLD, config=dataclasses.replace(config, copy_input=False))
    del x
    assert [operation.sequence for operation in channel.pending] == [first]
    while channel.pending:
        mpicoll.progress()
    assert sent() is None
