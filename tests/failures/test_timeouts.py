"""Timeouts that the program catches."""

import inspect

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, CollectiveTimeout, Config, all_reduce

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2, 4)]


@pytest.mark.parametrize("length", [3, 1 << 17])
def test_report_and_second_wait(comm, rank, size, config, length):
    mpicoll.barrier(WORLD)
    late = size - 1
    if rank == late:
        comm.Barrier()
    result = all_reduce(np.ones(length, np.float32), "sum", WORLD, "mass", config=config)
    line = inspect.currentframe().f_lineno - 1
    if rank != late:
        for timeout in (0, 0.1):
            with pytest.raises(CollectiveTimeout) as caught:
                result.wait(timeout)
        comm.Barrier()
        headline, _, rest = str(caught.value).partition("\n")
        assert headline == "all_reduce (tag 'mass') on group 'world' timed out after 0.1 s"
        assert f"shape=({length},), dtype=float32" in rest
        assert f"{__file__}:{line} in test_report_and_second_wait" in rest
    assert (result == size).all()


@pytest.mark.one_node
def test_missing_ranks_are_world_ranks(comm, rank, size, config):
    backwards = mpicoll.new_group(range(size)[::-1])
    if rank == 0:
        result = all_reduce(1, "sum", backwards, config=config)
        with pytest.raises(CollectiveTimeout) as caught:
            result.wait(0)
        expected = {2: "rank 1 (group rank 0)", 4: "ranks 3,2,1 (group ranks 0-2)"}[size]
        assert f"not arrived: {expected}" in str(caught.value)
    comm.Barrier()
    assert int(result if rank == 0 else all_reduce(1, "sum", backwards, config=config)) == size


def test_making_a_group_can_be_taken_up_again(comm, rank, size):
    fresh = comm.Dup()
    if rank == 0:
        with pytest.raises(CollectiveTimeout, match="while making group"):
            all_reduce(1, "sum", fresh, config=Config(timeout=0.05))
    comm.Barrier()
    assert int(all_reduce(1, "sum", fresh)) == size
    fresh.Free()
