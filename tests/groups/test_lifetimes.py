"""Groups that have been dropped are given back, and those that can still be reached are not."""

import numpy as np
import pytest

import mpicoll
from mpicoll import all_reduce, init_device_mesh
from mpicoll._process import closing, state
from tests.support import jobs


def mesh_on_a_freed_communicator(comm):
    own = comm.Dup()
    mesh = init_device_mesh("cpu", (1, -1), mesh_dim_names=("y", "x"), periodic=True, comm=own)
    own.Free()
    return mesh


@pytest.mark.mpi
def test_dropped_meshes_give_their_communicators_back(rank, size, comm):
    channels, late = [], []
    for step in range(6):
        mesh = mesh_on_a_freed_communicator(comm)
        part = mpicoll.split(0, mesh, key=-rank)
        assert all_reduce(1, "sum", mesh["x"]) == all_reduce(1, "sum", part) == size
        assert mpicoll.halo_exchange(np.ones((2, 2)), 1, mesh).sum() == 16
        mpicoll.ghost_gather(np.ones(1), mpicoll.IndexMap(1, [0], mesh))  # and never awaited
        channels += [x._channel for x in (part, *mesh.get_all_groups())]
        late = [*late[-1:], mesh] if (step + rank) % 2 else []
    del mesh, part, late
    for number in range(3):
        comm.Barrier()
        closing.retire_dropped(at_once=True)
        mpicoll.new_group(range(size), f"after the meshes {number}")
    assert not [x.name for x in channels if x.comm or x in state.channels]


@pytest.mark.mpi
@pytest.mark.ranks(2)
def test_a_loop_of_meshes_keeps_few_open(comm):
    closing.retire_dropped(at_once=True)
    before, held = len(state.channels), len(closing._owners)
    for _ in range(held + 20):
        assert all_reduce(1, "sum", mesh_on_a_freed_communicator(comm)) == 2
    assert len(state.channels) <= before + held + 12


@pytest.mark.mpi
def test_whatever_can_make_a_call_keeps_its_group(size, comm):
    def fresh():
        return mesh_on_a_freed_communicator(comm)

    x = np.ones(1)
    group, part = fresh().get_group("x"), fresh()["x"]
    bound, rows = mpicoll.bind(all_reduce, x, "sum", fresh()), mpicoll.IndexMap(1, [0], fresh())
    pending = all_reduce(x, "sum", fresh())
    for _ in range(2):
        closing.retire_dropped(at_once=True)
        fresh()
    assert all_reduce(1, "sum", group) == all_reduce(1, "sum", part) == size
    assert (bound()[0], pending[0], mpicoll.ghost_gather(x, rows)[0]) == (size, size, 1)


def test_a_call_on_a_communicator_that_a_peer_has_freed_raises():
    script = """
        import pytest
        from mpi4py import MPI
        from mpicoll import *

        barrier(WORLD)
        first, second = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
        barrier(first)
        if WORLD.rank():
            with pytest.raises(CollectiveError, match="rank 0 freed the communicator without"):
                barrier(first)
        first.Free()
        assert all_reduce(1, "sum", second) == 2
        print("went on", flush=True)
    """
    job = jobs.run_script(script, env={"MPICOLL_TIMEOUT": "60"})
    assert job.stdout.count("went on") == 2, job.output
    assert job.status  # for the call that can never finish


def test_a_channel_on_which_one_rank_made_more_calls_is_not_taken_over():
    script = """
        from mpi4py import MPI
        from mpicoll import *

        barrier(WORLD)
        first, second = MPI.COMM_WORLD.Dup(), MPI.COMM_WORLD.Dup()
        barrier(first)
        if WORLD.rank() == 0:
            shift(1, 2, first).wait()  # which has no partner, and so ends without the peer
        first.Free()
        assert all_reduce(1, "sum", second) == 2
        print("went on", flush=True)
    """
    job = jobs.run_script(script, env={"MPICOLL_TIMEOUT": "60"})
    assert job.stdout.count("went on") == 2, job.output


def test_running_out_of_communicators():
    if not jobs.is_mpich():
        pytest.skip("Open MPI has 65,000, which take too long to use up")
    script = """
        import contextlib
        import pytest
        from mpi4py import MPI
        from mpicoll import *

        barrier(WORLD)
        own, hoard = MPI.COMM_WORLD.Dup(), []
        with contextlib.suppress(MPI.Exception):
            while True:
                hoard.append(MPI.COMM_SELF.Dup())
        for _ in range(2):  # the first has no communicator, and the second lacks one for its node
            with pytest.raises(CollectiveError, match="MPI has run out of communicators"):
                barrier(own)
            hoard.pop().Free()
        for comm in hoard:
            comm.Free()
        assert all_reduce(1, "sum", own) == 2
    """
    jobs.run_script(script, env={"MPICOLL_TIMEOUT": "60"}).succeeded()


SPAWNING = """
import os, sys, time
import pytest, pickle
from mpi4py import MPI
import mpicoll

def is_running(pid):
    try:
        with open(f"/proc/{pid}/status") as status:
            return "zombie" not in status.read()  # MPICH's launcher may leave one for long
    except OSError:
        return False

parent = MPI.Comm.Get_parent()
is_worker = bool(parent)
bridge = parent or MPI.COMM_SELF.Spawn(sys.executable, [__file__], 2)
merged = bridge.Merge(is_worker)
assert mpicoll.all_reduce(1, "sum", merged) == 3
with pytest.raises(TypeError, match="DeviceMesh that includes spawned ranks"):
    pickle.dumps(mpicoll.DeviceMesh.from_group(merged, "cpu"))
workers = merged.allgather(os.getpid())[1:]
merged.Free()
bridge.Disconnect()
deadline = time.monotonic() + 20
while not is_worker and any(map(is_running, workers)):
    assert time.monotonic() < deadline, "the workers are still there"
    time.sleep(0.05)
"""


def test_spawned_ranks_leave_before_their_parent(tmp_path):
    (program := tmp_path / "spawning.py").write_text(SPAWNING)
    loopback = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    jobs.run_python(program, ranks=1, env=loopback).succeeded()
