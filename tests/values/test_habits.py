"""A spelling from mpi4py works, or raises an error that names the one to use."""

import operator

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, CollectiveMismatch, all_reduce

pytestmark = pytest.mark.mpi

AS_A_NUMBER = {
    "==": lambda x: x == 0,
    "!=": lambda x: x != 0,
    "reflected": lambda x: operator.eq(0, x),
    ">": lambda x: x > 1,
    "in": lambda x: x in (0, 1),
    "key": lambda x: {0: "root"}.get(x),
    "not": lambda x: not x,
    "f-string": lambda x: f"part-{x}.npy",
    "padded": lambda x: f"part-{x:04d}.npy",
    "percent": lambda x: operator.mod("part-%s.npy", x),
    "str": str,
    "range": range,
    "sum": lambda x: x + 1,
    "modulo": lambda x: 5 % x,
    "array": lambda x: np.full(2, x),
    "mask": lambda x: np.arange(2) == x,
}


@pytest.mark.parametrize("use", AS_A_NUMBER)
def test_rank_and_size_are_never_taken_for_numbers(use):
    mesh = mpicoll.init_device_mesh("cpu", (-1,))
    for method in (WORLD.rank, WORLD.size, mesh.size, mesh.get_group().rank):
        with pytest.raises(TypeError, match=r"write (rank|size)\(\)"):
            AS_A_NUMBER[use](method)


def test_they_are_still_methods(comm):
    mesh, method = mpicoll.init_device_mesh("cpu", (1, -1)), WORLD.rank
    assert (method(), mpicoll.ProcessGroup.size(WORLD)) == (comm.rank, comm.size)
    assert (mesh.size(0), mesh.size(mesh_dim=1), mesh.size()) == (1, comm.size, comm.size)
    assert "rank" in repr(method)


def test_mpi4pys_names_lead_to_ours():
    mesh = mpicoll.init_device_mesh("cpu", (-1,))
    for owner in (mpicoll, WORLD, mesh):
        for name, ours in ("allreduce", "all_reduce"), ("Bcast", "broadcast"), ("Gatherv", "auto"):
            with pytest.raises(AttributeError, match=ours):
                getattr(owner, name)
            assert name not in dir(owner)
    for owner, name, ours in (
        (WORLD, "Get_rank", "rank"),
        (mesh, "rank", "get_rank"),
        (mesh, "coords", "get_coordinate"),
        (mpicoll, "COMM_WORLD", r"mpicoll\.WORLD"),
    ):
        with pytest.raises(AttributeError, match=f"use .*{ours}"):
            getattr(owner, name)


def test_membership_is_tested_as_for_a_communicator(comm, rank):
    from mpi4py import MPI

    first, mesh = mpicoll.new_group([0]), mpicoll.init_device_mesh("cpu", (1,))
    assert comm == WORLD != MPI.COMM_NULL
    assert (first == MPI.COMM_NULL) == (mesh == MPI.COMM_NULL) == (rank != 0)
    if rank:
        with pytest.raises(TypeError, match=r"rank\(\) >= 0"):
            bool(first)
    else:
        assert first


def test_mpi4pys_buffers_name_the_fix(size):
    from mpi4py import MPI

    x = np.ones(2)
    for call in (
        lambda: all_reduce(MPI.IN_PLACE, "sum", WORLD, out=x),
        lambda: mpicoll.all_reduce_coalesced([x, MPI.IN_PLACE], "sum", WORLD),
        lambda: mpicoll.all_gather_single(MPI.IN_PLACE, 0, WORLD, sizes="auto"),
        lambda: mpicoll.broadcast(MPI.IN_PLACE, 0, WORLD),
        lambda: mpicoll.bind(all_reduce, MPI.IN_PLACE, "sum", WORLD),
        lambda: mpicoll.exchange(MPI.IN_PLACE, [], WORLD),
        lambda: all_reduce([MPI.IN_PLACE, MPI.DOUBLE], "sum", WORLD),
    ):
        with pytest.raises((TypeError, ValueError), match=r"IN_PLACE.*out=x|pass the array alone"):
            call()
    with pytest.raises(ValueError, match="pass the array alone"):
        all_reduce([x, MPI.DOUBLE], "sum", WORLD)
    with pytest.raises(TypeError, match="out="):
        all_reduce(x, x.copy(), WORLD)
    assert all_reduce(1, "sum", WORLD) == size


def test_maxloc(rank, size):
    from mpi4py import MPI

    for op in (MPI.MAXLOC, "maxloc"):
        with pytest.raises(ValueError, match=r"all_reduce_loc\(value, index, 'max'"):
            all_reduce((1.5, rank), op, WORLD)
    assert mpicoll.all_reduce_loc(rank / 2, rank, MPI.MAXLOC, WORLD)[1] == size - 1
    assert mpicoll.all_reduce_loc(rank / 2, rank, MPI.MINLOC, WORLD)[1] == 0


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize(
    ("call", "fix"),
    [
        (lambda n: mpicoll.all_gather_single(np.ones(n + 1), 0, WORLD), "sizes='auto'"),
        (lambda n: mpicoll.gather(np.ones(n + 1), 0, 0, WORLD), "sizes='auto'"),
        (lambda n: all_reduce(sum([0.5] * n), "sum", WORLD), r"pass 0\.0"),
        (lambda n: all_reduce(sum([np.ones(3)] * n), "sum", WORLD), r"np\.zeros"),
        (lambda n: all_reduce(2**63 * bool(n), "max", WORLD), r"np\.uint64"),
        (lambda n: mpicoll.all_gather_single([1] * n, 0, WORLD, sizes="auto"), "empty list"),
    ],
)
@pytest.mark.one_node  # across nodes, a mismatch may leave the group unusable
def test_the_usual_mismatches_name_the_fix(call, fix, rank):
    with pytest.raises(CollectiveMismatch, match=fix):
        call(rank).wait()


def test_a_list_of_fields_for_one_halo_names_the_coalesced_call(size):
    mesh = mpicoll.init_device_mesh("cpu", (size,))
    with pytest.raises(TypeError, match="use halo_exchange_coalesced"):
        mpicoll.halo_exchange([np.ones(3), np.ones(3)], 1, mesh)
    with pytest.raises(TypeError, match=r"np\.stack\(fields, axis=-1\)"):
        mpicoll.halo_reduce([np.ones(3), np.ones(3)], 1, mesh)
