"""For slurm/check, which runs it as a program and under pytest on 2 nodes of 2 ranks."""

import socket

import numpy as np
import pytest

import mpicoll

pytestmark = pytest.mark.mpi


def test_mpi_sees_two_nodes():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    node = world.Split_type(MPI.COMM_TYPE_SHARED)
    assert world.allgather(node.allgather(world.rank)) == [[0, 1], [0, 1], [2, 3], [2, 3]]
    assert world.allgather(socket.gethostname()) == ["n1", "n1", "n2", "n2"]
    node.Free()


def test_mesh_inside_and_across_nodes():
    mesh = mpicoll.init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "inside"))
    row, column = mesh.get_coordinate()
    window = mpicoll.Config(transport="shm")
    with pytest.raises(ValueError, match="spans several nodes"):
        mpicoll.all_reduce(1, "sum", (mesh, "across"), config=window)
    for length in (2, 1 << 18):
        blocks = np.random.default_rng(0).integers(-99, 99, (2, 2, length)).astype(np.float32)
        own = blocks[row, column]
        inside = mpicoll.all_reduce(own, "sum", (mesh, "inside"), config=window)
        across = mpicoll.all_gather_single(own, 0, (mesh, "across"))
        both = mpicoll.reduce_scatter_single(inside, "sum", 0, (mesh, "across"))
        np.testing.assert_array_equal(both.wait(), np.split(blocks.sum((0, 1)), 2)[row])
        np.testing.assert_array_equal(across.wait(), blocks[:, column].ravel())
        np.testing.assert_array_equal(inside.wait(), blocks[row].sum(0))


if __name__ == "__main__":
    test_mpi_sees_two_nodes()
    test_mesh_inside_and_across_nodes()
    print(f"rank {mpicoll.WORLD.rank()} is right\n", end="")  # one write, for whole lines
