"""Arrays that only a root knows, tables, and groups for the caller's own use."""

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, broadcast
from tests.support import arrays
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi
_WIDE = np.dtype([(f"field_{index}", "f4") for index in range(40)])


def test_only_the_root_knows_the_shape(rng, rank, size, config):
    for dtype in (*arrays.MOVABLE, _WIDE):
        src, x = rng.integers(size), arrays.values(rng, (size, *arrays.random_shape(rng)), dtype)
        own = x if rank == src else arrays.pick(np.random.default_rng(rank), (None, 0))
        with mpicoll.batch():
            whole = broadcast(own, src, WORLD, shape="auto", config=config)
            piece = mpicoll.scatter(own, 0, src, WORLD, shape="auto", config=config)
        assert_same(whole, x)
        assert_same(piece, x[rank : rank + 1])
    with pytest.raises(TypeError, match="the rank that must pass the array"):
        broadcast(None, rank, WORLD, shape="auto")
    with pytest.raises(ValueError, match="must be 'auto' or None"):
        broadcast(None, 0, WORLD, shape=(3,))


def mapped_file(array):
    with open("/proc/self/maps") as lines:
        for line in lines:
            first, last = (int(x, 16) for x in line.split()[0].split("-"))
            if first <= array.ctypes.data < last:
                return line.split()[4]


def test_a_shared_table_exists_once_on_each_node(rng, rank, size, config, comm):
    for src, shape, dtype in (
        (0, (5, 999), "f8"),
        (size - 1, (), arrays.RECORD),
        (0, (0, 2), "i4"),
    ):
        x = arrays.values(rng, shape, dtype)
        own = x if rank == src else None
        table = broadcast(own, src, WORLD, shape="auto", shared=True, config=config).wait()
        assert_same(table, x)
        assert not table.flags.writeable
        if x.size:
            assert len(set(comm.allgather(mapped_file(table)))) == len(
                WORLD._channel.topology.nodes
            )
    with pytest.raises(ValueError, match="shared=True goes with neither"):
        broadcast(x, 0, WORLD, shared=True, out=x)


def test_split_is_like_mpis(rng, rank, size, comm):
    from mpi4py import MPI

    for _ in range(4):
        color, key = rng.integers(3, size=(2, size))[:, rank].tolist()
        theirs = comm.Split(MPI.UNDEFINED if color == 2 else color, key)
        ours = mpicoll.split(None if color == 2 else color, WORLD, key=key)
        assert mpicoll.split(None if color == 2 else color, WORLD, key=key) is ours
        if color == 2:
            assert ours is None
        else:
            assert mpicoll.all_gather_single(rank, 0, ours).tolist() == theirs.allgather(rank)
            assert ours.comm.allgather(rank) == theirs.allgather(rank)
            theirs.Free()


def test_the_callers_communicators(rank, size, comm):
    mesh = mpicoll.init_device_mesh("cpu", (1, size), periodic=(False, True))
    assert mesh.comm.Get_topo() == ([1, size], [0, 1], [0, rank])
    assert WORLD.comm is WORLD.comm != WORLD._channel.comm
    WORLD.comm.Free()
    assert WORLD.comm.allreduce(1) == size
    if rank:
        with pytest.raises(ValueError, match="no member"):
            _ = mpicoll.new_group([0]).comm
