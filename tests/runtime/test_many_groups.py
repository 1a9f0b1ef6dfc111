"""What happens on one group neither limits nor changes what happens on another."""

import threading
import time

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, CollectiveMismatch, Config, _tuning, all_reduce

pytestmark = pytest.mark.mpi


@pytest.mark.ranks(3, 4, 6)
@pytest.mark.several_nodes
def test_a_leader_may_leave_any_number_of_calls_to_its_thread(rank, size, comm):
    groups = [mpicoll.new_group(range(size), name=f"pending {k}") for k in range(6)]
    for group in groups:
        mpicoll.barrier(group)
    if not groups[0]._channel.topology.may_relay:
        pytest.skip("there is no progress thread")
    if rank:
        comm.Barrier()  # so that all calls of rank 0 are pending at once
    totals = [all_reduce(float(k), "sum", group) for group in groups for k in range(800)]
    if rank == 0:
        comm.Barrier()
        comm.Barrier()
    values = [float(total.wait(60)) for total in totals]
    if rank:
        comm.Barrier()
    assert values == [k * size for k in range(800)] * 6


def test_the_thread_finishes_the_jobs_that_are_left(rng, size):
    """Those around them are taken back in any order."""
    length = _tuning.BACKGROUND_BYTES // 8
    totals = [all_reduce(np.full(length, float(k)), "sum", WORLD) for k in range(7)]
    operations, order = WORLD._channel.history[-7:], rng.permutation(7)
    for k in order[:4]:
        assert (totals[k].wait() == k * size).all()
    deadline = time.monotonic() + 60
    while operations[0].plan.uses_thread and not all(x.status for x in operations):
        assert time.monotonic() < deadline
        time.sleep(0.001)
    assert all((totals[k].wait() == k * size).all() for k in order[4:])


@pytest.mark.ranks(2)
def test_a_call_that_another_thread_finishes_is_no_job(rank):
    """`progress()` may retire it before its own thread has got the GIL back in `start`."""
    alone, large = mpicoll.new_group([rank], name="raced"), np.ones(1 << 17)
    stop = threading.Event()

    def keep_moving():
        while not stop.is_set():
            mpicoll.progress()
            time.sleep(0)

    helper = threading.Thread(target=keep_moving)
    helper.start()
    try:
        for _ in range(1500):
            assert all_reduce(large, "sum", alone).wait()[-1] == 1
            assert not alone._channel.history[-1].job
    finally:
        stop.set()
        helper.join()


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("fused_on_world", [False, True])
def test_a_batch_may_fuse_on_some_groups_only(fused_on_world, rank, size):
    alone = mpicoll.new_group([rank], name="batched alone")
    own = np.ones(_tuning.FUSED_INPUT_BYTES // 8 - rank % 2)  # odd ranks fuse it
    with mpicoll.batch():
        shifted = [mpicoll.shift(np.full(1 << 14, k), 0, WORLD) for k in range(2)]
        counts = [all_reduce(1, "sum", WORLD)] * fused_on_world
        total = all_reduce(own, "sum", alone)
    assert (total[0], shifted[1][0], sum(counts)) == (1, 1, size * fused_on_world)
    assert all_reduce(1, "sum", WORLD) == size


@pytest.mark.ranks(3, 4)
def test_a_mismatch_in_a_batch_leaves_other_groups_in_step(rank, size):
    pair = mpicoll.new_group([0, 1] if rank < 2 else [rank], name="batched pair")
    totals, mismatches = [], 0
    try:
        with mpicoll.batch():
            all_reduce(1, "sum", pair, f"from {rank}", config=Config(check=True))
            totals += (all_reduce(rank, op, WORLD) for op in ("max", "min"))
    except CollectiveMismatch:
        mismatches += 1
    assert (mismatches, *totals) == (rank < 2, size - 1, 0)
    assert all_reduce(1, "sum", WORLD) == size
