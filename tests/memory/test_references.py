"""The kernels count references by hand. No collective may keep one, or give one back twice."""

import gc
import sys

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, _tuning
from tests.random_programs import calls

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2, 4)]

_CALLS = 100
#: By then the history is full, and each call frees what an earlier one held.
_WARM_UP = _tuning.HISTORY_LENGTH + 10


def check_references(make, *watched):
    """A leak shows in the count of an object that lives on, or else in the number of objects."""

    def counts_after(repeats):
        for _ in range(repeats):
            results = make()
            mpicoll.wait_tensors(results if isinstance(results, list | tuple) else [results])
        del results
        gc.collect(0)
        return [sys.getallocatedblocks(), *map(sys.getrefcount, watched)]

    counts_after(_WARM_UP)
    # A leak is in every round, whereas a pool or a table grows only now and then.
    rounds = np.array([counts_after(_CALLS) for _ in range(4)])
    assert abs(np.diff(rounds, axis=0)).min(axis=0).max() < _CALLS // 2, rounds


@pytest.mark.parametrize("name", calls.NAMES)
def test_a_repeated_call_holds_no_more_than_the_first(name, rng, config):
    call, tag = calls.on_world(name, rng, scale=40), f"the {name}"
    arrays = [*call.inputs, *call.expected]
    watched = [*arrays, *(x.dtype for x in arrays), np.dtype(np.int64), tag, config, WORLD, None]
    check_references(lambda: call.make(tag=tag, config=config), *watched)
    if call.takes_out and all(x.size for x in call.expected):
        outs = [np.zeros_like(x) for x in call.expected]
        options = {"tag": tag, "config": config, "out": outs if call.is_list else outs[0]}
    else:
        outs, options = [], {"tag": tag, "config": config}
    check_references(lambda: call.make(**options), *watched, *outs)
    if call.takes_out:
        check_references(call.make(bound=True, **options), *watched, *outs)


def test_calls_that_make_their_own_results_hold_no_more_than_the_first(size, config):
    small, large, options = np.ones((2, 3)), np.ones(5000), {"group": WORLD, "config": config}
    dest, objs = np.arange(2, dtype=np.int32), [{"field": large}, "text"] * (size // 2)

    def make():
        mpicoll.all_to_all_object(objs, **options)
        mpicoll.gather_object(objs, 0, **options)
        mpicoll.gather(small, 1, 0, sizes="auto", **options).wait()
        mpicoll.scatter(large, 0, 1, shape="auto", **options).wait()
        return mpicoll.exchange([small, dest], dest, **options)[0]

    check_references(make, small, large, dest, small.dtype, np.dtype(np.uint8), None, ())


@pytest.mark.every_world
@pytest.mark.parametrize("length", [12, 5000])
def test_the_usual_exchange_holds_no_more_than_the_first(length, size):
    """A call with a plan takes a native way of its own."""
    rows, dest = np.ones((length, 3)), np.arange(length) % size
    watched = rows, dest, rows.dtype, dest.dtype, np.dtype(np.uint8)
    check_references(lambda: mpicoll.exchange(rows, dest, WORLD, neighbours=range(size)), *watched)


def test_a_list_of_one_out_holds_no_more_than_the_first():
    """Its tuple is made anew for each call, and may be kept as a spare."""
    x, out = np.ones(3), np.ones(3)
    check_references(lambda: mpicoll.all_reduce_coalesced([x], "sum", WORLD, out=[out]), x, out)
