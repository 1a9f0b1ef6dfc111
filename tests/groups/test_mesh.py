import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, DeviceMesh, init_device_mesh

pytestmark = pytest.mark.mpi


def members(group):
    return mpicoll.all_gather_single(WORLD.rank(), 0, group).tolist()


@pytest.mark.ranks(4)
def test_members_of_a_mesh(rank):
    mesh = init_device_mesh("cpu", (2, -1), mesh_dim_names=("row", "col"), periodic=(True, False))
    row, col = divmod(rank, 2)
    assert (mesh.shape, mesh.ndim, mesh.size(), mesh.size(1)) == ((2, 2), 2, 4, 2)
    assert (mesh.device_type, mesh.mesh_dim_names) == ("cpu", ("row", "col"))
    assert (mesh.mesh.dtype, mesh.mesh.tolist()) == (np.int32, [[0, 1], [2, 3]])
    assert (mesh.get_rank(), mesh.get_coordinate()) == (rank, (row, col))
    assert (mesh.get_local_rank("row"), mesh.get_local_rank(-1)) == (row, col)
    assert mesh.get_all_groups() == [mesh.get_group("row"), mesh.get_group(1)]
    assert members((mesh, "row")) == members(mesh["row"]) == [col, col + 2]
    assert members((mesh, "col")) == [2 * row, 2 * row + 1]
    assert (mesh["row"].periodic, mesh["col"].periodic) == ((True,), (False,))
    twin = DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=["row", "col"], periodic=[1, 0])
    assert {mesh} == {twin}
    assert mesh != init_device_mesh("cpu", (2, 2))
    with pytest.raises(KeyError, match="in that order"):
        mesh["col", "row"]
    with pytest.raises(ValueError, match="mesh_dim is needed"):
        mesh.get_group()


@pytest.mark.ranks(4)
def test_an_unsorted_mesh_keeps_its_order(rank):
    mesh = DeviceMesh("cpu", [[3, 1], [0, 2]])
    assert members(mesh) == [3, 1, 0, 2]
    assert members((mesh, 0)) == ([3, 0] if rank in (0, 3) else [1, 2])
    assert mesh.get_coordinate() == (mesh.get_local_rank(0), mesh.get_local_rank(1))


@pytest.mark.ranks(8)
def test_sub_meshes_of_three_dimensions(rank):
    mesh = init_device_mesh("cpu", (-1, -1, -1), mesh_dim_names=("z", "y", "x"))
    plane = np.arange(8).reshape(2, 2, 2)[:, rank // 2 % 2]
    assert members(mesh["z", "x"]) == plane.ravel().tolist()
    assert members((mesh["z", "x"], "x")) == plane[rank // 4].tolist()


@pytest.mark.ranks(3, 4)
def test_a_mesh_smaller_than_the_world(rank):
    mesh = init_device_mesh("cpu", (1, 2))
    if rank < 2:
        assert members((mesh, 1)) == [0, 1]
    else:
        assert mesh.get_coordinate() is None
        with pytest.raises(ValueError, match="is not in DeviceMesh"):
            members((mesh, 1))


def test_a_mesh_outlives_the_communicator_it_came_from(rank, size, comm):
    half = comm.Split(rank % 2, -rank)
    mesh = init_device_mesh("cpu", (1, -1), comm=half)
    half.Free()
    assert members((mesh, 1)) == list(range(rank % 2, size, 2))[::-1]


def test_a_mesh_around_a_group(size):
    group = mpicoll.new_group(range(size - 1, -1, -1), name="wrapped")
    mesh = DeviceMesh.from_group(group, "cpu")
    assert mesh.get_group() is group
    assert members(mesh) == mesh.mesh.tolist() == list(range(size))[::-1]


def test_block_slice_cuts_like_array_split(rank, size):
    mesh = init_device_mesh("cpu", (size,))
    for n in range(20):
        items = np.arange(n)
        assert items[mesh.block_slice(n, 0)].tolist() == np.array_split(items, size)[rank].tolist()
        assert mesh.block_sizes(n) == [len(block) for block in np.array_split(items, size)]
