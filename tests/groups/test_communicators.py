"""Calls on the caller's own communicators, and what happens when those are freed."""

import sys

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, all_gather_single, all_reduce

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


@pytest.mark.parametrize("maker", MAKERS)
def test_a_call_runs_no_more_python_than_on_the_world(maker, comm):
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
