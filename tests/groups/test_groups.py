import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, all_gather_single, all_reduce, new_group
from mpicoll._process import session

pytestmark = pytest.mark.mpi


def members(group, config=None):
    return all_gather_single(WORLD.rank(), 0, group, config=config).tolist()


def test_every_form_of_the_world(size, comm, config):
    everyone, mesh = list(range(size)), mpicoll.init_device_mesh("cpu", (size, 1))
    forms = [WORLD, "world", comm, everyone, [everyone], range(size), np.arange(size), mesh]
    for group in (*forms, (mesh, 0), (mesh, -2), new_group(everyone)):
        assert members(group, config) == everyone


def test_listed_order_is_group_order(rng, rank, size, config):
    order = rng.permutation(size).tolist()
    group = new_group(order, name=f"shuffled for {config.transport}")
    assert (group.rank(), group.size()) == (order.index(rank), size)
    for form in (order, group, group.group_name):
        assert members(form, config) == order
        assert mpicoll.broadcast(rank, 0, form, config=config) == order[0]


def test_a_rank_list_is_called_by_its_members_only(rank, size):
    odd = list(range(size - 1, -1, -2))
    if rank in odd:
        assert members(odd) == odd
    else:
        assert new_group(odd).rank() == -1


def test_a_rank_works_with_its_own_row(rank, size):
    rows = [row for row in ([*range(1, size, 3)], [r for r in range(size) if r % 3 != 1]) if row]
    assert members(rows) == next(row for row in rows if rank in row)


def test_equal_groups_share_a_communicator(size):
    backwards = list(range(size))[::-1]
    members(backwards)
    channels = len(session.channels)
    for group in (
        backwards,
        [backwards],
        new_group(backwards),
        mpicoll.DeviceMesh("cpu", backwards),
    ):
        assert members(group) == backwards
    assert len(session.channels) == channels
    assert new_group(backwards) is new_group(backwards)


def test_a_split_communicator(rank, size, comm):
    half = comm.Split(rank % 2, -rank)
    result = all_gather_single(rank, 0, half)
    half.Free()
    assert result.tolist() == list(range(rank % 2, size, 2))[::-1]
    with pytest.raises(ValueError, match="COMM_NULL"):
        all_reduce(1, "sum", half)


def test_the_callers_messages_are_left_alone(rank, size, comm, config):
    from mpi4py import MPI

    inbox = np.zeros(1)
    anything = comm.Irecv(inbox, MPI.ANY_SOURCE, MPI.ANY_TAG)
    fresh = new_group(range(size), name=f"guest on {config.transport}")
    ring = [(peer + 1) % size for peer in range(size)]
    for group in (fresh, comm):
        assert mpicoll.permute_tensor(rank, ring, group, config=config) == (rank - 1) % size
    assert not anything.Test()
    comm.Barrier()
    comm.Send(np.full(1, 7.0), ring[rank])
    anything.Wait()
    assert inbox == 7


@pytest.mark.several_nodes
def test_a_forced_window_is_refused_across_nodes(size):
    with pytest.raises(ValueError, match="spans several nodes; use transport="):
        all_reduce(1, "sum", WORLD, config=mpicoll.Config("shm"))
    assert all_reduce(1, "sum", WORLD) == size
