"""An absurd argument is refused quickly, briefly and by name, and the group stays usable."""

import itertools
import time

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, DeviceMesh, ReduceOp, all_gather_single, all_reduce, init_device_mesh

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2, 3, 4)]

X = np.ones(12)


def from_others(length, own):
    return [own if rank == WORLD.rank() else length for rank in range(WORLD.size())]


def share():
    return len(X) // WORLD.size()


def line():
    return init_device_mesh("cpu", (-1,))


def containing_itself():
    rows = []
    rows += rows, rows
    return rows


WITH_A_LIST = {
    "all_gather_single": lambda x: all_gather_single(X, 0, WORLD, sizes=x),
    "all_to_all_single": lambda x: mpicoll.all_to_all_single(X, x, x, WORLD),
    "scatter": lambda x: mpicoll.scatter(X, 0, 0, WORLD, sizes=x),
    "permute_tensor": lambda x: mpicoll.permute_tensor(X, x, WORLD),
    "reduce_scatter_single_coalesced": lambda x: mpicoll.reduce_scatter_single_coalesced(
        [X], "sum", x, WORLD
    ),
    "halo_exchange": lambda x: mpicoll.halo_exchange(X, x, line()),
    "all_reduce": lambda x: all_reduce(X, "sum", x),
    "new_group": mpicoll.new_group,
    "DeviceMesh": lambda x: DeviceMesh("cpu", [x]),
    "init_device_mesh": lambda x: init_device_mesh("cpu", x),
}
LISTS = {
    "range": lambda: range(2**40),
    "range beyond len()": lambda: range(2**70),
    "list": lambda: [1] * 10**6,
    "list within the limit": lambda: [1] * 2000,
    "array": lambda: np.broadcast_to(1, 2**40),
    "empty array": lambda: np.zeros((2**40, 0), int),
    "iterator": itertools.count,
    "huge entries": lambda: [10**5000] * WORLD.size(),
    "cycle": containing_itself,
}
CALLS = [
    ("broadcast", lambda: mpicoll.broadcast(X, 2**70, WORLD)),
    ("broadcast", lambda: mpicoll.broadcast(X, 10**5000, WORLD)),
    ("broadcast", lambda: mpicoll.broadcast(np.broadcast_to(0.0, 2**50), 0, WORLD)),
    ("all_reduce", lambda: all_reduce(X, "sum" * 10**5, WORLD)),
    ("all_reduce", lambda: all_reduce(X, "sum", "name" * 10**5)),
    ("all_reduce", lambda: all_reduce(X, ReduceOp.PREMUL_SUM(10**5000), WORLD)),
    ("shift", lambda: mpicoll.shift(X, 1, WORLD, fill=10**5000)),
    ("shift", lambda: mpicoll.shift(X, 1, WORLD, fill="x" * 10**6)),
    ("halo_exchange", lambda: mpicoll.halo_exchange(X, 10**9, line())),
    (
        "halo_exchange",
        lambda: mpicoll.halo_exchange(
            np.ones((1,) * 20), 1, init_device_mesh("cpu", (-1, *[1] * 19))
        ),
    ),
    ("all_gather_single", lambda: all_gather_single(X, 0, WORLD, sizes=from_others(2**62, 12))),
    ("all_gather_single", lambda: all_gather_single(X, 0, WORLD, sizes=from_others(2**46, 12))),
    (
        "all_to_all",
        lambda: mpicoll.all_to_all(X, 0, 0, WORLD, concat_sizes=from_others(2**62, share())),
    ),
]


def check_refusal(name, call):
    began = time.process_time()
    with pytest.raises((ValueError, TypeError), match=f"^{name}: ") as refusal:
        call()
    assert time.process_time() - began < 2
    assert len(str(refusal.value)) < 1000
    assert all_reduce(1, "sum", WORLD) == WORLD.size()


@pytest.mark.parametrize("kind", LISTS)
@pytest.mark.parametrize("name", WITH_A_LIST)
def test_an_absurd_list(name, kind):
    line()
    check_refusal(name, lambda: WITH_A_LIST[name](LISTS[kind]()))


@pytest.mark.parametrize(("name", "call"), CALLS)
def test_an_absurd_value(name, call):
    check_refusal(name, call)


@pytest.mark.parametrize(("length", "row"), [(2**62, 1), (2**39, 2**25), (2**39, 2**7)])
def test_also_once_a_plan_has_operands(length, row, size):
    for n in range(1, 9):
        all_gather_single(np.ones((n, n)), 0, WORLD, sizes=from_others(n, n)).wait()
    x, sizes = np.broadcast_to(1.0, (2, row)), from_others(length, 2)
    check_refusal("all_gather_single", lambda: all_gather_single(x, 0, WORLD, sizes=sizes))


def test_ranges_that_change_from_call_to_call(rank, size):
    for first in range(1, 10):
        sizes = range(first, first + size)
        got = all_gather_single(np.full(sizes[rank], rank), 0, WORLD, sizes=sizes)
        assert got.tolist() == np.repeat(range(size), sizes).tolist()
