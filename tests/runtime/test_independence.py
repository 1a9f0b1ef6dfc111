"""A call does not wait for peers, and peers need nothing more from a rank that has made it."""

import gc
import time

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, _tuning, all_reduce
from tests.collectives.turns import check_one_rank_at_a_time

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2, 3, 4, 6)]


@pytest.mark.parametrize("scale", [1, 30_000])
def test_one_rank_at_a_time(scale, rng, config, comm):
    check_one_rank_at_a_time(WORLD, scale, rng, config, comm)


def test_a_payload_outlives_later_calls_until_it_is_read(rank, size, comm):
    """From a group's very first call on, when no slot has been written before."""
    mesh = mpicoll.init_device_mesh("cpu", (size,), comm=(own := comm.Dup()))
    results = []
    for step in range(3):
        results.append(mpicoll.all_gather_single(np.full(700, step * size + rank), 0, mesh))
        comm.Barrier()
        if rank == 0:
            results[-1].wait()
    assert np.concatenate(results).tolist() == np.arange(3 * size).repeat(700).tolist()
    own.Free()


@pytest.mark.parametrize("polls", [False, True])
def test_a_wait_keeps_the_callers_own_messages_moving(polls, rank, size, comm, config):
    message = np.full(2**21, rank, np.float32)
    if rank == 1:
        comm.Send(message, 0)
    request = comm.Irecv(message, 1) if rank == 0 else None
    total, deadline = all_reduce(1, "sum", WORLD, config=config), time.monotonic() + 60
    while polls and not total.is_completed():
        assert time.monotonic() < deadline
    assert total == size
    if request:
        request.Wait()
        assert (message == 1).all()


@pytest.mark.parametrize("length", [1, 3000])
def test_1024_calls_before_any_peer_starts(length, rank, size, config, comm):
    if rank:
        comm.Barrier()
    steps = range(_tuning.MAX_OUTSTANDING)
    results = [all_reduce(np.full(length, step), "sum", WORLD, config=config) for step in steps]
    if not rank:
        comm.Barrier()
    assert [result[-1] for result in results] == [step * size for step in steps]


@pytest.mark.ranks(2)
def test_back_pressure_can_time_out_and_loses_nothing(rank, transport, comm):
    hasty, calls = mpicoll.Config(transport, timeout=0.05), 1500
    results = []

    def start_the_rest(config):
        while len(results) < calls:
            results.append(all_reduce(len(results), "sum", WORLD, config=config))

    if rank == 0:
        with pytest.raises(mpicoll.CollectiveTimeout):
            start_the_rest(hasty)
        assert len(results) >= _tuning.MAX_OUTSTANDING
    comm.Barrier()
    start_the_rest(mpicoll.Config(transport))
    assert [result.wait(60) for result in results] == list(range(0, 2 * calls, 2))


def test_results_may_be_awaited_long_after_the_ring_has_turned(rank, size, config):
    results = []
    for step in range(5000):
        results.append(all_reduce(np.full(40, step), "sum", WORLD, config=config))
        if rank == 0:
            results[-1].wait()
    assert [result[39] for result in results] == [step * size for step in range(5000)]


@pytest.mark.parametrize("copy_input", [True, False])
def test_dropped_inputs_and_results(copy_input, rank, size, transport):
    config, length = mpicoll.Config(transport, copy_input), 2**20
    for step in range(6):
        result = all_reduce(np.full(length, step + 1.0), "sum", WORLD, config=config)
        if rank != step % size:
            result = None
        gc.collect(0)
        litter = np.full(length, -1.0)
        assert result is None or (result == (step + 1) * size).all()
        del litter


def test_writing_to_a_result_does_not_reach_a_slower_peer(rank, size, config, comm):
    x = np.ones((size, 20_000))
    results = [
        all_reduce(x, "max", WORLD, config=config),
        mpicoll.all_gather_single(x, 0, WORLD, config=config),
        mpicoll.reduce_scatter_single(x, "max", 0, WORLD, config=config),
        mpicoll.broadcast(x, 0, WORLD, config=config),
    ]
    for turn in range(size):
        for result in results * (turn == rank):
            assert (result == 1).all()
            result[...] = -1
        comm.Barrier()


@pytest.mark.parametrize("length", [1, 100, 1000], ids=["slot", "annex", "block"])
def test_a_payload_outlasts_any_number_of_later_calls(length, rank, size, comm):
    for count in range(1, 12):
        sums = []
        for step in range(count):
            sums.append(all_reduce(np.full(length, step + rank), "sum", WORLD))
            if rank == step == 0:  # it learns that all have finished the calls before this one
                sums[0].wait()
        comm.Barrier()
        for step, total in enumerate(sums):
            assert (total == step * size + sum(range(size))).all()


def test_a_rank_that_needs_no_peer_does_not_overtake_the_ring(rank):
    """After the ring's first lap, the kernels pass the checkpoints by themselves."""
    for step in range(8000):
        if rank and step == 3000:
            time.sleep(0.2)
        assert mpicoll.shift(step + 1, 1, WORLD) == (step + 1) * (rank > 0)
