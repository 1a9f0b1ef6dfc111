"""What is particular to groups that span nodes."""

import time
import weakref

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, CollectiveMismatch, all_reduce
from tests.collectives.definitions import DEFINITIONS, Ranks
from tests.support.arrays import assert_same

pytestmark = [pytest.mark.mpi, pytest.mark.several_nodes, pytest.mark.every_world]


def test_the_transport_follows_from_the_nodes_and_the_threads():
    all_reduce(1, "sum", WORLD).wait()
    wanted = "nodes" if mpicoll._engine.background.is_enabled() else "mpi"
    is_alone = WORLD._channel.topology.widest == 1
    assert WORLD._channel.history[-1].transport == ("pairs" if is_alone else wanted)


@pytest.mark.parametrize("scale", [1, 1000, 30_000])
@pytest.mark.parametrize("most_pairwise", [8, 1], ids=["as-few-nodes", "as-many-nodes"])
def test_ranks_in_any_order_and_late(scale, most_pairwise, monkeypatch, rng, size):
    monkeypatch.setattr(mpicoll._tuning, "PAIRWISE_NODES", most_pairwise)
    group = mpicoll.new_group(rng.permutation(size).tolist())
    for draw in DEFINITIONS:
        trial, late = draw(rng, Ranks(group.rank(), size, scale)), rng.integers(size)
        time.sleep(0.01 * (group.rank() == late))
        assert_same(trial.call(trial.own, group), trial.expected)


@pytest.mark.parametrize("length", [10_001, 200_001])
@pytest.mark.parametrize("copy_input", [True, False])
def test_large_reductions_in_place_and_strided(length, copy_input, rank, size):
    config, ramp = mpicoll.Config(copy_input=copy_input), np.arange(float(size * length))
    x, total = ramp + rank, size * ramp + sum(range(size))
    assert_same(all_reduce(x[::-1], "avg", WORLD, config=config), total[::-1] / size)
    piece = mpicoll.reduce_scatter_single(x, "sum", 0, WORLD, config=config)
    assert_same(piece, total.reshape(size, -1)[rank])
    all_reduce(x, "sum", WORLD, out=x, config=config)
    assert_same(x, total)


@pytest.mark.ranks(2)
def test_an_input_that_is_not_copied_lives_while_its_call_is_pending(rank, comm):
    """MPI sends straight from it. Its contents would not tell, since a socket may take them all."""
    x, config = np.full((2, 30_000), rank), mpicoll.Config(copy_input=False)
    reference = weakref.ref(x)
    if rank:
        comm.Barrier()
    result = mpicoll.all_to_all_single(x, None, None, WORLD, config=config)
    del x
    is_kept = reference() is not None
    if not rank:
        comm.Barrier()
    assert_same(result, np.arange(2).repeat(30_000).reshape(2, -1))
    assert is_kept or rank  # the call of rank 1 may have ended at once


@pytest.mark.parametrize("length", [1, 300_000])
def test_a_rank_may_go_straight_into_a_barrier(length, rank, size, comm):
    x = np.ones((size, length // size + 1))
    for waiter in range(size):
        results = [
            all_reduce(x, "sum", WORLD),
            mpicoll.all_to_all_single(x * size, None, None, WORLD),
            mpicoll.broadcast(x * size, size - 1, WORLD),
        ]
        if rank != waiter:
            comm.Barrier()
        assert all((result.wait(60) == size).all() for result in results)
        if rank == waiter:
            comm.Barrier()


@pytest.mark.parametrize("length", [1, 300_000])
def test_a_mismatch_raises_on_every_rank_and_loses_nothing(length, rank, size):
    if length > 1 and not WORLD._channel.topology.may_relay:
        pytest.skip("without a progress thread, a large call goes to MPI before it has matched")
    for odd in (0, size - 1):
        with pytest.raises(CollectiveMismatch, match=rf"(?s)rank {odd}: all_reduce.*int64"):
            all_reduce(np.ones(length, "i8" if rank == odd else "f8"), "sum", WORLD).wait()
        call, argument = (mpicoll.broadcast, 0) if rank == odd else (all_reduce, "sum")
        with pytest.raises(CollectiveMismatch, match="broadcast"):
            call(np.ones(length), argument, WORLD).wait()
        assert all_reduce(1, "sum", WORLD) == size


@pytest.mark.ranks(4, 6)
def test_a_shift_waits_only_for_its_partners(rank, size, comm):
    if rank == size - 1:
        comm.recv(source=1)
    result = mpicoll.shift([rank + 1], 1, WORLD)
    if rank == 1:
        result.wait(30)
        comm.send(None, size - 1)
    assert result.tolist() == [rank]
