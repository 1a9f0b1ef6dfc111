"""Members that describe different groups find out, and separate communicators stay separate."""

import copy

import pytest

import mpicoll
from mpicoll import WORLD, CollectiveMismatch, DeviceMesh, all_reduce, init_device_mesh, new_group
from mpicoll._process import session
from tests.support import jobs


def members(group):
    return mpicoll.all_gather_single(WORLD.rank(), 0, group).tolist()


@pytest.mark.mpi
@pytest.mark.ranks(2, 3, 4)
def test_orders_that_differ(rank, size):
    own_first = [(rank + step) % size for step in range(size)]
    with pytest.raises(CollectiveMismatch, match=r"rank 1: ranks \[1[,-].*name='rotated'"):
        new_group(own_first, name="rotated")
    backwards = list(range(size))[::-1]
    assert members(new_group(backwards, name="rotated")) == backwards


@pytest.mark.mpi
@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("aspect", ["shape", "dimensions", "periodic", "names"])
def test_meshes_that_differ(aspect, rank, size, comm):
    odd = {
        "shape": {"mesh_shape": (1, size)},
        "dimensions": {"mesh_shape": (size,), "mesh_dim_names": ("a",)},
        "periodic": {"periodic": True},
        "names": {"mesh_dim_names": ("b", "a")},
    }[aspect]
    usual = {"mesh_shape": (size, 1), "mesh_dim_names": ("a", "b"), "comm": comm.Dup()}
    with pytest.raises(CollectiveMismatch, match=r"making a mesh(?s:.*)rank 1: shape="):
        init_device_mesh("cpu", **(usual | odd if rank == 1 else usual))
    assert members((init_device_mesh("cpu", **usual), "a")) == list(range(size))
    usual["comm"].Free()


def test_the_first_groups_of_a_program():
    """On rank 0 the list names WORLD itself, which has no communicator yet."""
    script = """
        import pytest
        from mpicoll import *

        rank = WORLD.rank()
        for make in (
            lambda: new_group([rank, 1 - rank]),
            lambda: new_group([0, 1], name="ab"[rank]),
            lambda: all_reduce(1, "sum", [rank, 1 - rank]),
            lambda: DeviceMesh("cpu", [[rank], [1 - rank]]),
            lambda: init_device_mesh("cpu", [(2, 1), (1, 2)][rank]),
        ):
            with pytest.raises(CollectiveMismatch, match="its members disagree"):
                make()
        assert all_gather_single(rank, 0, [1, 0]).tolist() == [1, 0]
        assert all_gather_single(rank, 0, WORLD).tolist() == [0, 1]
    """
    jobs.run_script(script, env={"MPICOLL_TIMEOUT": "60"}).succeeded()


def test_a_mesh_that_a_peer_does_not_make_times_out_and_answers_ctrl_c():
    script = """
        import os, signal, threading
        import pytest
        from mpicoll import *
        from mpicoll._config import default_config

        all_reduce(1, "sum", WORLD, config=Config("mpi")).wait()
        if WORLD.rank() == 0:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                init_device_mesh("cpu", (1, 2))
            object.__setattr__(default_config(), "timeout", 0.2)
            with pytest.raises(CollectiveTimeout, match="making a mesh"):
                init_device_mesh("cpu", (1, 2))
            object.__setattr__(default_config(), "timeout", 60)
        assert all_reduce(1, "sum", WORLD, config=Config("mpi")) == 2
        assert all_reduce(1, "sum", (init_device_mesh("cpu", (1, 2)), 1)) == 2
    """
    jobs.run_script(script, env={"MPICOLL_TIMEOUT": "60"}).succeeded()


def plane(comm):
    mesh = init_device_mesh("cpu", (1, -1, 1), mesh_dim_names=("z", "y", "x"), comm=comm)
    return copy.deepcopy(mesh)["y", "x"]


ON_A_COMMUNICATOR = {
    "mesh": lambda comm: init_device_mesh("cpu", (-1,), comm=comm),
    "line": lambda comm: (init_device_mesh("cpu", (1, -1), comm=comm), 1),
    "sub-mesh": plane,
    "around it": lambda comm: DeviceMesh.from_group(comm, "cpu"),
    "Cartesian line": lambda comm: (comm.Create_cart((1, comm.size)), 1),
}


def check_independent(groups, rank, config):
    for group in groups:
        mpicoll.barrier(group)  # makes the group
    order = range(len(groups))[:: 1 if rank % 2 else -1]
    sums = {at: all_reduce(100**at, "max", groups[at], config=config) for at in order}
    assert {at: int(total) for at, total in sums.items()} == {at: 100**at for at in order}


@pytest.mark.mpi
@pytest.mark.parametrize("name", ON_A_COMMUNICATOR)
def test_meshes_are_as_independent_as_their_communicators(name, rank, comm, config):
    groups = [WORLD, *(ON_A_COMMUNICATOR[name](comm.Dup()) for _ in range(2))]
    check_independent(groups, rank, config)


@pytest.mark.mpi
@pytest.mark.ranks(4)
def test_so_are_groups_of_some_of_their_ranks(rank, comm, config):
    comms = [comm.Dup(), comm.Dup()]
    check_independent([(x.Create_cart((2, 2)), 1) for x in comms], rank, config)
    if rank < 3:
        check_independent([init_device_mesh("cpu", (3,), comm=x) for x in comms], rank, config)
    lines = [(init_device_mesh("cpu", (2, 2), comm=x), 1) for x in comms]
    check_independent(lines, rank, config)


@pytest.mark.mpi
def test_meshes_on_one_communicator_share_its_groups(comm):
    duplicate = comm.Dup()
    first = init_device_mesh("cpu", (1, -1), comm=duplicate)
    channels = len(session.channels)
    again = init_device_mesh("cpu", (-1, 1), comm=duplicate)
    assert again.get_group(0) is first.get_group(1)
    assert len(session.channels) <= channels


@pytest.mark.mpi
@pytest.mark.ranks(2)
def test_a_freed_cartesian_communicator_gives_its_lines_back(comm):
    before = len(session.channels)
    for _ in range(20):
        grid = comm.Create_cart((1, 2), (True, True))
        assert [int(all_reduce(1, "sum", (grid, dim))) for dim in (0, 1)] == [1, 2]
        grid.Free()
    assert len(session.channels) <= before + 6
