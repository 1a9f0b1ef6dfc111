"""Plans, index maps and custom ops give their memory back, and keep nothing of the program."""

import gc
import math
import types
import weakref

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, ReduceOp, _tuning
from mpicoll._engine.plan import Plan
from tests.support import jobs

settings = types.ModuleType("settings")


def latest_plan():
    return weakref.ref(WORLD._channel.history[-1].plan)


def described(operation):
    pattern = operation.pattern
    return operation.resolved((pattern.description, pattern.signature, pattern.balance))


@pytest.mark.mpi
def test_plans_of_long_lists_are_dropped_by_their_bytes(monkeypatch, size):
    monkeypatch.setattr(_tuning, "PLAN_CACHE_BYTES", 1 << 18)
    blocks, plans = [np.ones(2) for _ in range(130)], []
    for count in range(110, 130):
        assert mpicoll.all_reduce_coalesced(blocks[:count], "sum", WORLD)[-1][0] == size
        plans.append(latest_plan())
    gc.collect()
    kept = [isinstance(plan(), Plan) for plan in plans]
    assert kept == [False] * (20 - _tuning.PLANS_ALWAYS_KEPT) + [True] * _tuning.PLANS_ALWAYS_KEPT


@pytest.mark.mpi
def test_a_dropped_index_map_leaves_only_descriptions(rng, size):
    rows = mpicoll.IndexMap(50, rng.integers(50 * size, size=80), WORLD)
    routes, calls = weakref.ref(rows._routes), []
    for width in range(1, 8):  # the last plans take their lengths as operands
        assert mpicoll.ghost_gather(np.ones((50, width)), rows).wait().all()
        calls.append(WORLD._channel.history[-1])
    before = list(map(described, calls))
    mpicoll.barrier(WORLD)
    del rows
    gc.collect()
    assert routes() is None
    assert list(map(described, calls)) == before


@pytest.mark.mpi
@pytest.mark.parametrize("length", [100, 3000])
def test_nested_sizes_are_not_read_in_full(length):
    with pytest.raises(TypeError, match="sizes"):
        mpicoll.all_gather_single(np.ones(4), 0, WORLD, sizes=[[[1] * length] * length] * length)


def capped_at(cap):
    return ReduceOp.custom(lambda a, b: min(a + b, cap))


def test_a_custom_op_is_made_once_for_the_same_code_and_values():
    assert capped_at(2.5) == capped_at(2.5)
    assert capped_at(math.nan) == capped_at(math.nan)
    caps = (1, 1.0, True, 0.0, -0.0, np.float32(1), np.zeros(2), np.zeros((2, 1)), np.zeros(2, int))
    assert len({capped_at(cap) for cap in caps}) == len(caps)
    ops = set()
    for cap in (1, 2, 1):
        settings.cap = cap
        ops.add(ReduceOp.custom(lambda a, b: (lambda: min(a + b, settings.cap))()))
    assert len(ops) == 2


@pytest.mark.mpi
@pytest.mark.ranks(2)
def test_a_custom_op_keeps_the_arrays_and_settings_that_it_was_made_with():
    settings.cap, offset = 5.0, np.ones(1)
    op = ReduceOp.custom(lambda a, b: min(a + b, settings.cap) + offset[0] + 0 * np.pi)
    settings.cap, offset[0] = 7.0, 3
    assert mpicoll.all_reduce(4.0, op, WORLD) == 6


def test_the_programs_globals_are_finalised(tmp_path):
    source = f"""
        import typing, mpicoll

        log = open({str(tmp_path / "log")!r}, "w")
        log.write("kept")

        class Sizes(typing.NamedTuple):
            own: int

            def method(self):
                pass

        def helper(a, b):
            return a + b

        op = mpicoll.ReduceOp.custom(lambda a, b: a + b)
        mpicoll.ReduceOp.custom(lambda a, b: helper(a, b))
        assert mpicoll.all_reduce(1.0, op, mpicoll.WORLD) == 1
        assert mpicoll.all_gather_single([1], 0, mpicoll.WORLD, sizes=Sizes(1)) == 1
    """
    jobs.run_script(source, ranks=1).succeeded()
    assert (tmp_path / "log").read_text() == "kept"
