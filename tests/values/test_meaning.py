"""An input that means more than its buffer is refused."""

import collections

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, ReduceOp, all_reduce, broadcast

pytestmark = pytest.mark.mpi

ID = 2**53 + 1


class FileVariable:
    def __init__(self, array):
        self.array, self.shape = array, array.shape

    def __array__(self, dtype=None, copy=None):
        return self.array


def rows():
    return mpicoll.IndexMap(2, [0, 1], WORLD)


#: Each gets an array of two zeros, or a single one.
USES = {
    "input": lambda x, one: all_reduce(x, "sum", WORLD),
    "in a list": lambda x, one: mpicoll.exact_sum([x, x], WORLD),
    "deep in a list": lambda x, one: broadcast([([0, 0], x)], 0, WORLD),
    "in a deque": lambda x, one: broadcast(collections.deque([x]), 0, WORLD),
    "coalesced": lambda x, one: mpicoll.all_reduce_coalesced([[1], x], "sum", WORLD)[1],
    "found sizes": lambda x, one: mpicoll.all_gather_single(x, 0, WORLD, sizes="auto"),
    "factor": lambda x, one: all_reduce([1, 1], ReduceOp.PREMUL_SUM(x), WORLD),
    "factors": lambda x, one: all_reduce([[1, 1]], ReduceOp.PREMUL_SUM([x]), WORLD),
    "fill": lambda x, one: mpicoll.shift([0], 1, WORLD, fill=one),
    "field of fill": lambda x, one: mpicoll.shift(
        np.zeros(1, [("v", "i8", 2)]), 1, WORLD, fill=(x,)
    )["v"],
    "rows": lambda x, one: mpicoll.exchange([np.ones(2), x], [0, 0], WORLD)[0][1],
    "dest": lambda x, one: mpicoll.exchange([0, 0], x, WORLD)[0],
    "index": lambda x, one: mpicoll.all_reduce_loc([1, 1], x, "min", WORLD)[1],
    "ghosts": lambda x, one: mpicoll.IndexMap(1, x, WORLD).ghosts,
    "ghost rows": lambda x, one: mpicoll.ghost_reduce([0, 0], x, "sum", rows()),
}


@pytest.mark.parametrize("wrap", [lambda x: x, FileVariable], ids=["itself", "behind __array__"])
@pytest.mark.parametrize("name", USES)
def test_a_mask_is_refused(name, wrap, size):
    with pytest.raises(TypeError, match=r"is a masked array.*filled"):
        USES[name](wrap(np.ma.array([0, 0], mask=[0, 1])), wrap(np.ma.array(0, mask=True)))
    assert all_reduce(1, "sum", WORLD) == size


def new_subclass():
    kind = type("Quantity", (np.ndarray,), {})
    return lambda x: x.view(kind)


def new_container(protocol):
    return type("Quantity", (FileVariable,), {protocol: None})


@pytest.mark.parametrize("protocol", [None, "__array_ufunc__", "__array_function__"])
@pytest.mark.parametrize("name", USES)
def test_a_foreign_type_is_refused(name, protocol):
    wrap = new_container(protocol) if protocol else new_subclass()
    given = wrap(np.zeros(2, int)), wrap(np.zeros((), int))
    for _ in range(2):
        with pytest.raises(TypeError, match=r"Quantity.*np\.asarray\(x\)"):
            USES[name](*given)
    assert not np.any(USES[name](*map(np.asarray, given)))


def test_numpys_own_types_and_bare_containers_are_taken(tmp_path):
    mapped = np.memmap(tmp_path / f"zeros-{WORLD.rank()}", int, "w+", shape=2)
    lazy = broadcast([0, 0], 0, WORLD)
    for value in (mapped, np.zeros(2).view(np.recarray), FileVariable(np.zeros(2)), lazy):
        assert broadcast(value, 0, WORLD).tolist() == [0, 0]
        assert broadcast([value], 0, WORLD).tolist() == [[0, 0]]


LOSSY = {
    "ids and floats": [np.ones(2, np.float32), np.array([ID, 7])],
    "ids and complex": [np.ones(1, complex), np.array([ID])],
    "the largest": [np.ones(1), np.array([2**63 - 1])],
    "signed and unsigned": [np.array([-1]), np.array([2**64 - 1], np.uint64)],
    "numbers": [0.5, ID],
    "scalars": [[np.float32(1)], [np.int64(ID)]],
    "numbers and text": [1, "a"],
    "arrays and text": [np.ones(1), np.array(["a"])],
    "times": [np.array(["3000-01-01"], "M8[D]"), np.zeros(1, "M8[ns]")],
    "records": [np.array([(ID,)], [("a", "i8")]), np.zeros(1, [("a", "f4")])],
}
EXACT = {
    "small ids and floats": [np.ones(2, np.float32), np.array([2**53, -7])],
    "widths": [np.array([-128, 127], np.int8), np.array([ID, 0], ">i8")],
    "floats": [np.array([0.1], np.float32), np.array([np.inf])],
    "numbers": [[True, 2**60], [0.5, np.uint8(255)]],
    "text": ["a", "bcd"],
    "times": [np.array(["NaT", "2000-01-01"], "M8[D]"), np.zeros(2, "M8[s]")],
    "nothing": [[], np.zeros(0, int)],
}


@pytest.mark.parametrize("name", LOSSY)
def test_a_lossy_stacking_is_refused(name):
    with pytest.raises(TypeError, match=r"broadcast: the input is a list.*would change"):
        broadcast(LOSSY[name], 0, WORLD)


@pytest.mark.parametrize("name", EXACT)
def test_an_exact_stacking_is_numpys(name):
    np.testing.assert_array_equal(
        broadcast(EXACT[name], 0, WORLD).wait(), np.array(EXACT[name]), strict=True
    )
