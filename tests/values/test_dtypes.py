"""A result has its own input's dtype, and dtypes that NumPy holds equal are no mismatch."""

import itertools

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, ReduceOp, all_gather_single, all_reduce, broadcast
from mpicoll._model.dtypes import dtype_text

FIELDS = [("x", "f8"), ("id", "i8")]
EQUAL = {
    "recarray": (FIELDS, (np.record, FIELDS)),
    "aligned": (FIELDS, np.dtype(FIELDS, align=True)),
    "nested": ([("p", FIELDS, 2)], [("p", np.dtype(FIELDS, align=True), 2)]),
    "padded": (
        np.dtype([("a", "i1"), ("b", "f8")], align=True),
        {"names": ["a", "b"], "formats": ["i1", "f8"], "offsets": [0, 8]},
    ),
    "NumPy's strings as names": (FIELDS, [(np.str_(name), kind) for name, kind in FIELDS]),
    "metadata": (FIELDS, np.dtype(FIELDS, metadata={"unit": "m"})),
    "long long": ("l", "q"),
}
DIFFERENT = [
    [("id", "i8"), ("x", "f8")],
    [("y", "f8"), ("id", "i8")],
    [(("title", "x"), "f8"), ("id", "i8")],
    [("x", "f8", 1), ("id", "i8")],
    {"names": ["x", "id"], "formats": ["f8", "i8"], "offsets": [8, 0]},
    {"names": ["x", "id"], "formats": ["f8", "i8"], "itemsize": 24},
    "V16",
]


def test_texts_are_equal_just_if_the_dtypes_are():
    dtypes = [np.dtype(x) for x in (*itertools.chain(*EQUAL.values()), *DIFFERENT)]
    for one, other in itertools.combinations(dtypes, 2):
        assert (dtype_text(one) == dtype_text(other)) == (one == other), (one, other)


def batched(x, config):
    with mpicoll.batch():
        results = [broadcast(x, 0, WORLD, config=config) for _ in range(2)]
    return results[1]


def line():
    return mpicoll.init_device_mesh("cpu", (-1,), periodic=True)


MOVES = {
    "broadcast": lambda x, config: broadcast(x, 0, WORLD, config=config),
    "out": lambda x, config: broadcast(x, 0, WORLD, out=np.zeros_like(x), config=config),
    "bound": lambda x, config: mpicoll.bind(broadcast, x, 0, WORLD, config=config)(),
    "batch": batched,
    "gather": lambda x, config: all_gather_single(x, 0, WORLD, config=config),
    "found sizes": lambda x, config: all_gather_single(x, 0, WORLD, sizes="auto", config=config),
    "coalesced": lambda x, config: mpicoll.all_gather_single_coalesced(
        [np.ones(1, "i1"), x], WORLD, config=config
    )[1],
    "exchange": lambda x, config: mpicoll.exchange(
        x, np.full(len(x), (WORLD.rank() + 1) % WORLD.size()), WORLD, config=config
    )[0],
    "halo": lambda x, config: mpicoll.halo_exchange(x, 1, line(), config=config),
}


def finished(move, x, config):
    return mpicoll.wait_tensor(MOVES[move](x, config))


@pytest.mark.mpi
@pytest.mark.parametrize("move", MOVES)
def test_equal_dtypes_are_no_mismatch(move, rank, transport):
    for length, pair in enumerate(EQUAL.values(), 1):  # a new length finds no earlier plan
        x = np.ones(length, pair[rank % 2])
        got = finished(move, x, mpicoll.Config(transport, check=True))
        assert (got == x[0]).all()
        assert repr(got.dtype) == repr(x.dtype)


@pytest.mark.mpi
@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("is_nested", [False, True])
def test_the_byte_order_of_a_sub_array_may_differ(move, is_nested, rank, config):
    field = "><"[rank % 2] + "f8"
    x = np.zeros(2, [("v", [("w", field)] if is_nested else field, (3,))])
    x["v"] = np.arange(3)
    got = finished(move, x, config)
    assert got.dtype == x.dtype
    assert (got == x[0]).all()


SUMS = {
    "sum": lambda x: all_reduce(x, "sum", WORLD),
    "factor": lambda x: all_reduce(x, ReduceOp.PREMUL_SUM(2.0), WORLD),
    "factors": lambda x: all_reduce(x, ReduceOp.PREMUL_SUM(np.ones(3)), WORLD),
    "bound factors": lambda x: mpicoll.bind(all_reduce, x, ReduceOp.PREMUL_SUM([1] * 3), WORLD)(),
    "location": lambda x: mpicoll.all_reduce_loc(x, 0, "min", WORLD)[0],
    "reduce": lambda x: mpicoll.reduce(x, "sum", 0, WORLD),
    "found shape": lambda x: broadcast(x, 0, WORLD, shape="auto"),
}


@pytest.mark.mpi
@pytest.mark.parametrize("name", [*MOVES, *SUMS])
@pytest.mark.parametrize("kind", ["f8", "f2", ">f8"])
def test_a_result_has_the_metadata_of_its_own_input(name, kind):
    for metadata in ({"unit": "m"}, {"unit": "s"}, None):
        x = np.ones(3, np.dtype(kind, metadata=metadata) if metadata else kind)
        got = SUMS[name](x) if name in SUMS else MOVES[name](x, None)
        assert (got.dtype, got.dtype.metadata) == (x.dtype, metadata)


@pytest.mark.mpi
def test_renaming_the_fields_of_a_result_changes_no_other_call(rank):
    for _ in range(3):
        x = np.ones(2, [("old", "f8")]) if rank == 0 else None
        got = broadcast(x, 0, WORLD, shape="auto").wait()
        assert got.dtype.names == ("old",)
        got.dtype.names = ("new",)
