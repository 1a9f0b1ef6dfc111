"""Calls on the caller's own communicators, and what happens when those are freed."""

import sys
import threading

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, CollectiveError, Config, all_gather_single, all_reduce
from mpicoll._calls import planning
from mpicoll._process import opening, reuse, state

pytestmark = pytest.mark.mpi


def python_calls(call):
    for _ in range(3):
        call().wait()
    counts = []
    for _ in range(2):  # one of them may pass a checkpoint
        events = []
        sys.setprofile(lambda frame, event, _, events=events: events.append(event))
        result = call()
        sys.setprofile(None)
        result.wait()
        counts.append(events.count("call"))
    return min(counts)


def of_a_subclass(comm):
    return type("Own", (type(comm),), {})(comm.Dup())


MAKERS = {
    "Dup": lambda comm: comm.Dup(),
    "Split": lambda comm: comm.Split(0, -comm.rank),
    "Create_cart": lambda comm: comm.Create_cart([comm.size]),
    "subclass": of_a_subclass,
}


@pytest.mark.one_node
@pytest.mark.parametrize("maker", MAKERS)
def test_a_call_runs_no_more_python_than_on_the_world(maker, comm):
    """Across nodes the counts vary, since a rank may lead its node in only one of the groups."""
    own, x = MAKERS[maker](comm), np.ones(4)
    least = python_calls(lambda: all_reduce(x, "sum", WORLD))
    assert python_calls(lambda: all_reduce(x, "sum", own)) <= least
    if maker == "Create_cart":
        assert python_calls(lambda: all_reduce(x, "sum", (own, 0))) <= least
        assert python_calls(lambda: mpicoll.halo_exchange(x, 1, own)) <= least
    own.Free()


def test_a_handle_that_mpi_uses_again_means_the_new_communicator(rng, rank, size, comm):
    for _ in range(12):
        colors, keys = rng.integers(2, size=size), rng.permutation(size)
        part = comm.Split(colors[rank], keys[rank])
        members = [peer for peer in np.argsort(keys) if colors[peer] == colors[rank]]
        for _ in range(2):
            assert all_gather_single(rank, 0, part).tolist() == members
        part.Free()


def test_so_it_does_for_a_grid(size, comm):
    for periodic in (True, False, True):
        grid = comm.Create_cart([size], [periodic])
        padded = mpicoll.halo_exchange(np.ones(2), 1, grid)
        assert padded[0] == (periodic or grid.rank > 0)
        grid.Free()


def test_a_new_communicator_takes_over_the_channel_and_the_plans(monkeypatch, size, comm, config):
    def step(value):
        own = comm.Split(0)
        total = all_reduce(np.full(500, value), "sum", own, config=config)
        assert total.tolist() == [value * size] * 500
        own.Free()

    reuse.retire_all()
    step(1.0)
    monkeypatch.setattr(planning, "_plan", None)
    monkeypatch.setattr("mpicoll._engine.channel.Channel.connect", None)
    for value in range(300):  # beyond a checkpoint
        step(float(value))


def test_ranks_may_free_at_different_times(rng, rank, size, comm, config):
    live, unfreed, own_rng = [], [], np.random.default_rng(rank)
    before = len(state.channels)
    for step in range(120):
        if len(live) < 2 or rng.random() < 0.4:
            keys = np.arange(size)[:: rng.choice([1, -1])]
            live.append((comm.Split(0, keys[rank]), np.argsort(keys)))
        own, members = live[rng.integers(len(live))]
        length = rng.choice([1, 100, 1000])
        result = all_gather_single(np.full(length, step + rank), 0, own, config=config)
        if len(live) > 3 or rng.random() < 0.4:
            unfreed.append(live.pop(rng.integers(len(live)))[0])
        while unfreed and own_rng.random() < 0.6:
            unfreed.pop(own_rng.integers(len(unfreed))).Free()
        assert np.array_equal(result, np.repeat(step + members, length))
    for own in unfreed + [own for own, _ in live]:
        own.Free()
    assert len(state.channels) <= before + 2 * reuse.MOST_IDLE


@pytest.mark.ranks(2)
def test_few_channels_stay_idle(comm):
    before = len(state.channels) - len(reuse._idle)
    many = [comm.Dup() for _ in range(2 * reuse.MOST_IDLE)]
    for own in many:
        mpicoll.barrier(own)
    for own in many[:: 1 if comm.rank else -1]:  # so each rank keeps what the other does not
        own.Free()
    assert len(reuse._idle) == reuse.MOST_IDLE
    for number in range(3):
        mpicoll.new_group([0, 1], f"tidies up {number}")
    assert len(state.channels) <= before + 3


def test_what_refers_to_a_freed_communicator_cannot_reach_the_next(size, comm):
    first, x = comm.Dup(), np.ones(3)
    mesh = mpicoll.DeviceMesh.from_group(first, "cpu")
    bound = mpicoll.bind(all_reduce, x, "sum", first)
    stale = [
        bound,
        lambda: all_reduce(x, "sum", mesh),
        lambda: all_reduce(x, "sum", mesh.get_group()),
    ]
    for call in stale:
        assert call()[0] == size
    first.Free()
    second = comm.Dup()
    assert mpicoll.bind(all_reduce, x, "sum", second)()[0] == size
    assert all_reduce(x, "sum", second)[0] == size
    for call in stale:
        with pytest.raises(CollectiveError, match="its communicator has been freed"):
            call()
    second.Free()


@pytest.mark.ranks(2)
def test_a_bad_first_call_waits_for_nobody(rank, comm):
    for _ in range(2):
        own = comm.Dup()
        if rank:
            with pytest.raises(ValueError, match="all_reduce"):
                all_reduce(1.0, "no such op", own)
        comm.Barrier()
        assert all_reduce(1.0, "sum", own) == 2
        own.Free()


@pytest.mark.ranks(2)
def test_a_first_call_that_timed_out_can_be_made_again(rank, comm):
    for is_reused in (False, True):
        own = comm.Dup()
        if rank and is_reused:
            with pytest.raises(mpicoll.CollectiveTimeout, match="while making group 'comm"):
                all_reduce(1.0, "sum", own, config=Config(timeout=0.1))
        comm.Barrier()
        assert all_reduce(1.0, "sum", own) == 2
        mpicoll.barrier(WORLD)
        if rank:  # a long wait, in which it hears what its peer has said of the earlier one
            threading.Event().wait(0.1)
        assert all_reduce(1.0, "sum", own) == 2
        own.Free()


@pytest.mark.ranks(2)
def test_so_can_one_that_timed_out_after_the_search(monkeypatch, rank, comm):
    connect = opening.connect

    def connect_late(*arguments):
        comm.Barrier()
        connect(*arguments)

    reuse.retire_all()
    monkeypatch.setattr(opening, "connect", connect_late if rank else connect)
    own = comm.Dup()
    if rank == 0:
        for _ in range(2):
            with pytest.raises(mpicoll.CollectiveTimeout):
                all_reduce(1.0, "sum", own, config=Config(timeout=0.1))
        comm.Barrier()
    assert all_reduce(1.0, "sum", own) == own.allreduce(1) == 2
    own.Free()


@pytest.mark.ranks(2)
def test_threads_get_separate_channels(rank, comm):
    def work(parent, value):
        for _ in range(40):
            own = parent.Dup()
            totals.append(float(all_reduce(value, "sum", own).wait(60)) / value)
            own.Free()

    totals, parents = [], [comm.Dup(), comm.Dup()]
    for parent in parents:
        mpicoll.barrier(parent)
    threads = [threading.Thread(target=work, args=x) for x in zip(parents, (1.0, 9.0), strict=True)]
    for thread in threads[:: 1 if rank else -1]:
        thread.start()
    for thread in threads:
        thread.join()
    assert totals == [2] * 80
