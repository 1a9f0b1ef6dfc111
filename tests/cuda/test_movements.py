import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, _tuning
from tests.cuda.support import assert_equal, counting, needs_stand_in

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(1, 2, 4)]


@pytest.mark.parametrize("dim", [0, 1])
def test_uneven_gathers_and_scatters(cupy, route, rng, rank, size, dim):
    sizes, root = [3, 0, 1, 2][:size], size - 1
    whole = np.moveaxis(rng.random((sum(sizes), 2)), 0, dim)
    piece = np.split(whole, np.cumsum(sizes), dim)[rank]
    own = cupy.asarray(piece.T).T
    for given in (sizes, "auto"):
        assert_equal(mpicoll.all_gather_single(own, dim, WORLD, sizes=given, config=route), whole)
        gathered = mpicoll.gather(own, dim, root, WORLD, sizes=given, config=route)
        assert_equal(gathered, whole if rank == root else np.empty(0))
    source = cupy.asarray(whole * (rank == root))
    assert_equal(mpicoll.scatter(source, dim, root, WORLD, sizes=sizes, config=route), piece)


def test_scalars_and_empty_arrays(cupy, route, rank, size):
    own, nothing = cupy.asarray(np.array(rank)), cupy.empty((0, 2))
    assert_equal(mpicoll.all_gather_single(own, 0, WORLD, config=route), np.arange(size))
    assert_equal(mpicoll.gather(own, 0, 0, WORLD, config=route), np.arange(0 if rank else size))
    assert_equal(mpicoll.broadcast(own, size - 1, WORLD, config=route), size - 1)
    assert_equal(mpicoll.broadcast(nothing, 0, WORLD, config=route), np.empty((0, 2)))
    assert_equal(mpicoll.all_gather_single(nothing, 0, WORLD, config=route), np.empty((0, 2)))
    assert_equal(mpicoll.all_to_all(nothing, 0, 0, WORLD, config=route), np.empty((0, 2)))


@pytest.mark.parametrize(("split", "concat"), [(0, 1), (1, 0), (2, 1)])
def test_transpose(cupy, route, rng, rank, size, split, concat):
    whole = rng.random((size, 2 * size, 3 * size)).astype(np.complex128)
    own = cupy.asarray(np.split(whole, size, concat)[rank])
    result = mpicoll.all_to_all(own, split, concat, WORLD, config=route)
    assert_equal(result, np.split(whole, size, split)[rank])


def test_shift_fills_the_edge(cupy, route, rank):
    own = cupy.asarray(np.full(3, rank, np.int16))
    for fill in (-1, cupy.asarray(np.array(-1))):
        result = mpicoll.shift(own, 1, WORLD, fill=fill, config=route)
        assert_equal(result, np.full(3, rank - 1, np.int16))


@pytest.mark.parametrize("periodic", [False, True])
def test_halo_exchange(cupy, route, rng, size, periodic):
    mesh = mpicoll.init_device_mesh("cuda", (-1, -1), periodic=periodic)
    whole = rng.random((5, 7, 2))
    rows, columns = mesh.block_slice(5, 0), mesh.block_slice(7, 1)
    how = {"mode": "wrap"} if periodic else {"constant_values": 9}
    padded = np.pad(whole, [(1, 1), (2, 2), (0, 0)], **how)
    own = cupy.asarray(whole)[rows, columns]
    result = mpicoll.halo_exchange(own, (1, 2), mesh, fill=9, config=route)
    assert_equal(result, padded[rows.start : rows.stop + 2, columns.start : columns.stop + 4])


def test_counts_beyond_a_c_int(cupy, route, monkeypatch, rank, size):
    monkeypatch.setattr(_tuning, "MAX_COUNT", 100)
    whole = np.arange(40.0 * size * size).reshape(size, -1)
    own, total = cupy.asarray(whole[rank]), whole.sum(0)
    assert_equal(mpicoll.broadcast(own, 0, WORLD, config=route), whole[0])
    assert_equal(mpicoll.all_gather_single(own, 0, WORLD, config=route), whole.ravel())
    swapped = mpicoll.all_to_all(own, 0, 0, WORLD, config=route)
    assert_equal(swapped, np.split(whole, size, 1)[rank].ravel())
    assert_equal(mpicoll.all_reduce(own, "sum", WORLD, config=route), total)
    piece = mpicoll.reduce_scatter_single(own, "sum", 0, WORLD, config=route)
    assert_equal(piece, np.split(total, size)[rank])


@needs_stand_in
@pytest.mark.ranks(2, 4)
def test_staging_copies_only_what_peers_need(cupy, use_route, rank, size):
    use_route("staged")
    ring, block = mpicoll.init_device_mesh("cuda", (size,), periodic=True), cupy.empty((100, 10))
    with counting() as done:
        mpicoll.halo_exchange(block, 1, ring).wait()
    assert (done.to_host, done.to_device) == (2 * 80, 2 * 80)
    with counting() as done:
        mpicoll.scatter(block, 0, 0, WORLD).wait()
    assert done.to_host == (0 if rank else block.nbytes)


@needs_stand_in
@pytest.mark.parametrize("route", ["moved", "direct"], indirect=True)
def test_other_routes_hand_mpi_device_memory(cupy, route, size):
    own = cupy.empty((size, 3), np.float16)
    for call in (mpicoll.all_reduce(own, "avg", WORLD), mpicoll.all_to_all(own, 0, 1, WORLD)):
        call.wait()
    for operation in WORLD._channel.history[-2:]:
        assert operation.plan.transport.startswith("cuda-")
        assert "pinned" not in str(operation.plan)


def test_a_root_tells_the_shape(cupy, route, rank):
    own = cupy.asarray(np.arange(6).reshape(2, 3)).T if rank == 0 else cupy.empty(0)
    result = mpicoll.broadcast(own, 0, WORLD, shape="auto", config=route)
    assert_equal(result, np.arange(6).reshape(2, 3).T)
