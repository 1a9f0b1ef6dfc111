"""Compiled code keeps alive what it holds, and loses no error on any thread."""

import threading
import time
import weakref

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, CollectiveError, all_reduce, bind
from tests.support import jobs


def on_two_ranks(test):
    return pytest.mark.mpi(pytest.mark.ranks(2)(test))


@pytest.fixture
def numba():
    return pytest.importorskip("numba")


def _sum_of(value, **options):
    return bind(all_reduce, np.full(1, value), "sum", WORLD, **options)


@on_two_ranks
def test_a_jitclass_keeps_its_bound_call_alive(numba):
    from numba.experimental import jitclass

    @jitclass([("total", numba.typeof(_sum_of(0.0, out=np.zeros(1))))])
    class Holder:
        def __init__(self, total):
            self.total = total

        def run(self):
            return self.total()[0]

    holders = [Holder(_sum_of(value, out=np.zeros(1))) for value in (1.0, 10.0)]
    assert [holder.run() for holder in holders] == [2, 20]
    first = weakref.ref(holders[0].total)
    assert first()()[0] == 2
    del holders[0]
    assert first() is None


@on_two_ranks
def test_a_typed_list_keeps_its_bound_calls_alive(numba):
    calls = numba.typed.List()
    for value in (1.0, 10.0):
        calls.append(_sum_of(value))
    assert numba.njit(lambda calls: [call()[0] for call in calls])(calls) == [2, 20]
    last = weakref.ref(calls[1])
    assert last() is not None
    calls.pop()
    assert last() is None


@on_two_ranks
def test_results_that_compiled_code_holds_never_change(numba):
    @numba.njit(nogil=True)
    def loop(local, total, totals):
        kept, addresses = [], set()
        for step in range(4):
            local[0] = step
            kept.append(total())
            kept.append(totals()[1][:1])
        for _ in range(20):
            addresses.add(total().ctypes.data)
        return kept, len(addresses)

    local = np.zeros(1)
    totals = bind(mpicoll.all_reduce_coalesced, [np.ones((2, 2)), local], "sum", WORLD)
    kept, places = loop(local, bind(all_reduce, local, "sum", WORLD), totals)
    assert np.ravel(kept).tolist() == [0, 0, 2, 2, 4, 4, 6, 6]
    assert places == 1


@on_two_ranks
@pytest.mark.parametrize("shape", [1 << 16, (2,) * 9])
def test_compiled_code_is_told_of_a_resized_array(shape, numba):
    call, run = _sum_of(1.0, out=(out := np.zeros(1))), numba.njit(lambda call: call()[0])
    assert run(call) == 2
    out.resize(shape, refcheck=False)
    with pytest.raises(ValueError, match="has been resized"):
        run(call)


@on_two_ranks
def test_a_sum_of_truths_counts(numba):
    assert numba.njit(lambda x, group: all_reduce(x > 0, "sum", group))(1.0, WORLD) == 2


@on_two_ranks
def test_a_parallel_loop_may_lie_between_start_and_wait_but_holds_no_collective(numba):
    count = numba.njit(lambda: all_reduce(1, "sum", WORLD))
    count_deeper = numba.njit(lambda: count() + 1)

    def directly(call, u):
        for i in numba.prange(len(u)):
            u[i] = call()[0]

    def through_functions(call, u):
        for i in numba.prange(len(u)):
            u[i] = count_deeper()

    def around(call, u):
        call.start()
        for i in numba.prange(len(u)):
            u[i] = i
        return call.wait()[0] + count() + u[3]

    for loop in (directly, through_functions):
        with pytest.raises(numba.TypingError, match="cannot be used inside a prange loop"):
            numba.njit(parallel=True)(loop)(_sum_of(1.0), np.zeros(4))
    assert numba.njit(parallel=True)(around)(_sum_of(1.0), np.zeros(4)) == 2 + 2 + 3


@on_two_ranks
def test_two_threads_never_share_the_cell_of_a_number(numba, rank, comm):
    group, totals = mpicoll.new_group([0, 1], name="one cell"), []
    total = numba.njit(lambda x, group: all_reduce(x, "sum", group), nogil=True)
    assert total(1.0, group) == 2
    first = threading.Thread(target=lambda: totals.append(total(10.0, group)))
    if rank == 0:
        first.start()
        deadline = time.monotonic() + 60
        while not group._channel.pending:
            assert time.monotonic() < deadline
            time.sleep(0.001)
        with pytest.raises(CollectiveError, match="give each thread a group of its own"):
            total(500.0, group)
    comm.Barrier()
    if rank == 1:
        first.start()
    first.join()
    assert totals == [20]


def test_an_error_that_a_thread_cannot_raise_ends_the_job():
    source = """
        import _thread, time, numba, numpy as np, mpicoll
        x = np.ones(1 + mpicoll.WORLD.rank())
        call = mpicoll.bind(mpicoll.all_reduce, x, "sum", mpicoll.WORLD, out=x)
        run = numba.njit([(numba.typeof(call),)])(lambda call: call())
        _thread.start_new_thread(run, (call,))
        time.sleep(60)
    """
    job = jobs.run_script(source)
    assert job.status != 0
    assert "cannot raise this from a thread of its own" in job.stderr
    assert "CollectiveMismatch" in job.stderr
