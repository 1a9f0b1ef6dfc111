"""Staging of arrays that are too large to pin whole."""

import numpy as np
import pytest

import mpicoll
from gpu import stand_in
from mpicoll import WORLD, ReduceOp, _tuning
from mpicoll._native.memory import free_list
from tests.collectives.definitions import DEFINITIONS, Ranks
from tests.cuda.support import assert_equal, counting, last_transport, needs_stand_in, on_device
from tests.cuda.test_properties import draw_trials
from tests.support.arrays import reduced, values

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(1, 2, 3, 4)]

MIB = _tuning.MIB


@pytest.fixture
def tiny_pieces(use_route, monkeypatch):
    use_route("staged")
    monkeypatch.setattr(_tuning, "PINNED_WHOLE_BYTES", 16)
    monkeypatch.setattr(_tuning, "STAGED_PIECE_BYTES", 256)
    monkeypatch.setattr(_tuning, "DEVICE_FAN", 2)


@needs_stand_in
@pytest.mark.ranks(2)
def test_256_mebibytes_overlap_through_little_pinned_memory(cupy, use_route, rank, size):
    use_route("staged")
    host, own = np.arange(32 * MIB), cupy.empty(32 * MIB, np.int64)
    own.set(host)  # `asarray` would pin a copy
    cupy.cuda.get_current_stream().synchronize()
    free_list.trim_all(0)
    counters = stand_in.counters()
    counters.most_pinned = before = counters.pinned
    with counting() as done:
        result = mpicoll.all_reduce(own, "sum", WORLD).wait()
    assert counters.most_pinned - before <= 64 * MIB
    assert (done.to_host, done.to_device) == (256 * MIB, 256 * MIB)
    # The engine takes the steps in this order, and the stand-in copies no sooner than it is told.
    steps = str(WORLD._channel.history[-1].plan).splitlines()
    downs, sends, ups = (
        [at for at, step in enumerate(steps) if text in step]
        for text in ("to pinned", "MPI_Isend", "from pinned")
    )
    assert sends[0] < downs[2] < ups[0] < downs[5] < downs[-1]
    host *= size
    assert np.array_equal(result.get(), host)
    del own, result
    cupy.get_default_memory_pool().free_all_blocks()


def test_an_all_reduce_in_pieces(cupy, tiny_pieces, rng, rank, size):
    local = rng.spawn(size)[rank]
    for op, dtype, length in [("sum", "i8", 100), ("avg", "f2", 777), ("max", "f4", 64 * 5)]:
        rows = values(rng, (size, 3, length), np.dtype(dtype))
        own, expected = on_device(local, rows[rank]), reduced(op, rows)
        assert_equal(mpicoll.all_reduce(own, op, WORLD), expected)
        assert last_transport() == "cuda-pieces"
        first, second = mpicoll.all_reduce_coalesced([own[0], own[1:]], op, WORLD)
        assert_equal(first, expected[0])
        assert_equal(second, expected[1:])
        assert_equal(mpicoll.all_reduce(own, op, WORLD, out=own), expected)
    halves = cupy.asarray(np.full(999, 3, np.float16))
    scaled = mpicoll.all_reduce(halves, ReduceOp.PREMUL_SUM(2), WORLD)
    assert_equal(scaled, np.full(999, 6 * size, np.float16))


@pytest.mark.ranks(2)
def test_the_pieces_need_neither_the_input_nor_the_ranks_python(cupy, tiny_pieces, comm, rank):
    own = cupy.asarray(np.arange(1000.0))
    if rank:
        comm.Barrier()  # so the first rank's call has not waited for this one
    total = mpicoll.all_reduce(own, "sum", WORLD)
    own.fill(-5)
    cupy.cuda.get_current_stream().synchronize()
    total.wait() if rank else comm.Barrier()
    comm.Barrier()
    assert_equal(total, 2 * np.arange(1000.0))


@pytest.mark.parametrize("transport", ["shm", "mpi"])
def test_all_other_calls_cross_in_pieces(
    cupy, tiny_pieces, transport, rng, monkeypatch, rank, size
):
    monkeypatch.setattr(_tuning, "STAGED_PIECE_BYTES", 24)
    local, config = rng.spawn(size)[rank], mpicoll.Config(transport=transport)
    for trial in draw_trials(rng, Ranks(rank, size), monkeypatch, DEFINITIONS * 3):
        assert_equal(trial.call(on_device(local, trial.own), WORLD, config=config), trial.expected)
    ring, u = (
        mpicoll.init_device_mesh("cuda", (size,), periodic=True),
        cupy.asarray(np.ones((3, 9))),
    )
    assert_equal(mpicoll.halo_reduce(u, 1, ring, config=config), np.full((1, 9), 3.0))
    rows, _ = mpicoll.exchange(u.T, [(rank + 1) % size] * 9, WORLD, config=config)
    assert_equal(rows, np.ones((9, 3)))


@pytest.mark.ranks(2)
def test_a_numpy_rank_can_take_part_on_a_named_transport(cupy, tiny_pieces, monkeypatch, rank):
    own = (cupy if rank else np).asarray(np.ones(1000))
    named = mpicoll.all_reduce(own, "sum", WORLD, config=mpicoll.Config(transport="shm"))
    assert (named.numpy() == 2).all()
    with pytest.raises(mpicoll.CollectiveMismatch, match="on cuda-pieces"):
        mpicoll.all_reduce(own, "sum", WORLD, config=mpicoll.Config(check=True))
