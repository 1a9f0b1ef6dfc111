import copy
import pickle

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, DeviceMesh, all_gather_single, init_device_mesh, new_group
from tests.support import jobs


def backwards(comm):
    return comm.Split(0, -comm.rank)


KINDS = {
    "world": lambda comm: WORLD,
    "listed": lambda comm: new_group(range(comm.size)[::-1]),
    "named": lambda comm: new_group(range(comm.size)[::-1], "pickled"),
    "split": lambda comm: mpicoll.split(comm.rank % 2, WORLD),
    "line": lambda comm: init_device_mesh("cpu", (-1,), periodic=True).get_group(),
    "mesh": lambda comm: init_device_mesh("cpu", (-1, -1), periodic=(True, False)),
    "sub-mesh": lambda comm: init_device_mesh("cpu", (-1, -1), mesh_dim_names=("y", "x"))["y"],
    "on comm": lambda comm: init_device_mesh("cpu", (-1, -1), periodic=True, comm=backwards(comm)),
    "around comm": lambda comm: DeviceMesh.from_group(backwards(comm), "cpu"),
}


def behaviour(held):
    groups = [held, *held.get_all_groups()] if isinstance(held, DeviceMesh) else [held]
    own = [WORLD.rank() + 1]
    return [
        (all_gather_single(own, 0, x).tolist(), mpicoll.shift(own, 1, x).tolist()) for x in groups
    ]


@pytest.mark.mpi
@pytest.mark.parametrize("kind", KINDS)
def test_a_restored_group_or_mesh_acts_like_the_original(kind, comm):
    held = KINDS[kind](comm)
    once = pickle.loads(pickle.dumps(held))
    twice = pickle.loads(pickle.dumps(once))
    assert behaviour(held) == behaviour(once) == behaviour(twice)
    assert copy.deepcopy(held) is copy.copy(held) is held
    if kind in ("world", "listed", "named", "line"):
        assert once is held
    elif isinstance(held, DeviceMesh):
        assert once == held


@pytest.mark.mpi
@pytest.mark.parametrize("kind", ["mesh", "on comm"])
def test_a_mesh_from_another_rank_has_this_ranks_place(kind, comm):
    mesh = KINDS[kind](comm)
    arrived = pickle.loads(comm.bcast(pickle.dumps(mesh)))
    assert arrived.get_coordinate() == mesh.get_coordinate()
    assert behaviour(arrived) == behaviour(mesh)


@pytest.mark.mpi
def test_what_cannot_be_pickled_says_so_by_name():
    for held in (
        mpicoll.IndexMap(1, [0], WORLD),
        mpicoll.BoxMap(np.s_[WORLD.rank() : WORLD.rank() + 1,], None, WORLD),
        mpicoll.bind(mpicoll.all_reduce, np.ones(1), "sum", WORLD),
    ):
        with pytest.raises(TypeError, match=type(held).__name__):
            pickle.dumps({"layout": held})


@pytest.mark.mpi
@pytest.mark.ranks(2)
def test_a_pickle_from_a_larger_world_is_refused():
    group = new_group([1, 0])
    restore, (name, _, periodic) = pickle.dispatch_table[type(group)](group)
    with pytest.raises(ValueError, match=r"unpickling a ProcessGroup.*world has ranks 0 to 1"):
        restore(name, (2, 0), periodic)


def test_a_later_job_loads_a_checkpoint(tmp_path):
    script = f"""
        import pathlib, pickle
        from mpi4py import MPI
        from mpicoll import *

        path = pathlib.Path({str(tmp_path)!r}, str(WORLD.rank()))
        if not path.exists():
            mesh = init_device_mesh("cpu", (1, 2), comm=MPI.COMM_WORLD.Split(0, -WORLD.rank()))
            path.write_bytes(pickle.dumps([(mesh, 1), new_group([1, 0], "solver"), mesh]))
        for group in pickle.loads(path.read_bytes()):
            assert all_gather_single(WORLD.rank(), 0, group).tolist() == [1, 0]
    """
    for _ in range(2):
        jobs.run_script(script, env={"MPICOLL_TIMEOUT": "60"}).succeeded()
