"""Large messages cross the window in pieces, whose places are reused once they have been read."""

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, Config, _tuning
from tests.collectives.definitions import DEFINITIONS, Ranks
from tests.collectives.turns import check_one_rank_at_a_time
from tests.support.arrays import assert_same

pytestmark = [pytest.mark.mpi, pytest.mark.one_node, pytest.mark.ranks(2, 3, 4)]

UNCAPTURED = Config(copy_input=False)
EITHER_WAY = pytest.mark.parametrize("config", [Config(), UNCAPTURED], ids=["copy", "no copy"])


@pytest.fixture
def group(monkeypatch, size):
    """One on which a message of some hundred bytes has many pieces."""
    small = {"PIPELINED_BYTES": 64, "LEAST_PIECE_BYTES": 32, "MOST_PIECE_BYTES": 128}
    small |= {"LEAST_PLACES": 2, "MOST_PLACES_WITHOUT_CAPTURE": 3, "BACKGROUND_BYTES": 64}
    small |= {"TWO_STAGE_BYTES": 1024, "SHARED_REDUCTION_BYTES": 1024}
    for name, value in small.items():
        monkeypatch.setattr(_tuning, name, value)
    return mpicoll.new_group(range(size), name="small pieces")


@EITHER_WAY
@pytest.mark.parametrize("draw", DEFINITIONS, ids=lambda draw: draw.__name__)
def test_every_collective(draw, group, config, rng, rank, size):
    for scale in (3, 10, 30, 300):
        trial = draw(rng, Ranks(rank, size, scale))
        result = trial.call(trial.own, group, config=config)
        assert_same(result, trial.expected)


def test_late_peers(group, rng, comm):
    check_one_rank_at_a_time(group, 300, rng, Config(), comm)


@EITHER_WAY
def test_strided_arrays_whose_rows_straddle_the_pieces(group, config, rank, size):
    def of_rank(rank):
        return (np.arange(size * 4 * 7 * 9.0).reshape(size * 4, 7, 9) + rank)[::2, ::-1, 2:7]

    total, own = sum(map(of_rank, range(size))), slice(2 * rank, 2 * rank + 2)
    assert_same(mpicoll.all_reduce(of_rank(rank), "sum", group, config=config), total)
    scattered = mpicoll.reduce_scatter_single(of_rank(rank), "sum", 0, group, config=config)
    assert_same(scattered, total[own])
    out = np.zeros((2 * size, 8, 5 * size), order="F")[:, 1:]
    mpicoll.all_gather_single(of_rank(rank), 2, group, out=out, config=config)
    assert (out == np.concatenate(list(map(of_rank, range(size))), 2)).all()


@EITHER_WAY
@pytest.mark.parametrize("late", [None, 0, 1])
def test_large_calls_in_place(config, late, rank, size, comm):
    ramp = np.arange(300_001.0)
    x, y = ramp + rank, ramp + rank
    if rank == late:
        comm.Barrier()
    results = [
        mpicoll.all_reduce(x, "sum", WORLD, out=x, config=config),
        mpicoll.scan(y, "sum", WORLD, exclusive=True, out=y, config=config),
    ]
    if late not in (None, rank):
        comm.Barrier()
    mpicoll.wait_tensors(results)
    assert (x == size * ramp + sum(range(size))).all()
    assert (y == rank * ramp + sum(range(rank))).all()


def test_an_input_is_captured_while_the_peers_are_late(rank, size, comm):
    x = np.full(size * 200_000, rank + 1)
    if rank:
        comm.Barrier()
    results = [
        mpicoll.all_reduce(x, "sum", WORLD),
        mpicoll.reduce_scatter_single(x, "sum", 0, WORLD),
    ]
    x[:] = -1
    if not rank:
        comm.Barrier()
    assert all((result.wait() == sum(range(size + 1))).all() for result in results)


@pytest.mark.parametrize("waiter", [0, 1])
def test_a_rank_without_a_capture_needs_no_peer_to_wait(waiter, rank, size, comm):
    x = np.full(500_000, rank)
    results = [
        mpicoll.all_reduce(x, "sum", WORLD, config=UNCAPTURED),
        mpicoll.broadcast(x, 1, WORLD, config=UNCAPTURED),
    ]
    if rank != waiter:
        comm.Barrier()
    assert [int(result.wait(30)[-1]) for result in results] == [sum(range(size)), 1]
    if rank == waiter:
        comm.Barrier()


@EITHER_WAY
def test_large_calls_that_differ(config, rank, size):
    x = np.ones(500_000 + rank)
    with pytest.raises(mpicoll.CollectiveMismatch):
        mpicoll.all_reduce(x, "sum", WORLD, config=config).wait(30)
    assert mpicoll.all_reduce(x[:500_000], "sum", WORLD, config=config).wait(30)[-1] == size


@pytest.mark.parametrize("offset", [0, 1, 2, 7])
def test_an_out_may_begin_anywhere_in_a_cache_line(offset, monkeypatch, rank, size):
    monkeypatch.setattr(_tuning, "STREAMING_BYTES", 1024)
    group, ramp = mpicoll.new_group(range(size), name="streamed"), np.arange(20_003.0)
    room = np.zeros(len(ramp) + 9)
    mpicoll.all_reduce(ramp + rank, "sum", group, out=room[1 + offset :][: len(ramp)])
    assert (room == np.pad(size * ramp + sum(range(size)), (1 + offset, 8 - offset))).all()


@pytest.mark.parametrize("length", [5, 1001, 20_001])
def test_nans_get_the_same_bits_on_ranks_that_fold_differently(length, rank, comm):
    x = np.full(length, 0x7FF8_0000_0000_0001 + rank).view(np.float64)
    for out in (None, x if rank else None, None if rank else np.empty(length + 1)[1:]):
        total = mpicoll.all_reduce(x, "sum", WORLD, out=out).wait()
        assert np.isnan(total).all()
        assert len(set(comm.allgather(total.tobytes()))) == 1
