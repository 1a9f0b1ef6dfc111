"""A lazy result never shows unfinished data, and waits no sooner than it must."""

import collections
import copy
import io
import operator
import pickle

import numpy as np
import pytest

import mpicoll
from mpicoll import AsyncCollectiveTensor

VALUES = np.arange(1.0, 7.0).reshape(2, 3)


class LatePeer:
    """Fills the array only when it is waited for."""

    def __init__(self, values=VALUES):
        self.values, self.waited = np.asarray(values), False
        self.array = np.full_like(self.values, 99)
        self.result = AsyncCollectiveTensor(self.array, self)

    def wait(self, timeout=None):
        if not self.waited:
            self.array[...], self.waited = self.values, True

    def test(self):
        return self.waited


VIEWS = {
    "T": lambda x: x.T,
    "reshape": lambda x: x.reshape(3, -1),
    "ravel": lambda x: x.ravel(),
    "row": lambda x: x[np.int64(1)],
    "slices": lambda x: x[None, ::-1, ..., 1:],
    "empty": lambda x: x[:0].reshape(0, 7),
    "chain": lambda x: x.transpose(1, 0).swapaxes(0, 1)[:1].squeeze(),
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_stays_lazy(name):
    peer = LatePeer()
    view, expected = VIEWS[name](peer.result), VIEWS[name](VALUES)
    assert (view.shape, view.dtype, view.ndim) == (expected.shape, expected.dtype, expected.ndim)
    assert (view.size, len(view), np.shape(view)) == (expected.size, len(expected), expected.shape)
    assert "99" not in repr(view)
    assert not view.is_completed()
    assert not peer.waited
    np.testing.assert_array_equal(view.wait(), expected)


@pytest.mark.parametrize("stream", [None, object()], ids=["none", "any"])
def test_a_wait_with_a_stream_is_a_plain_one_on_the_host(stream):
    np.testing.assert_array_equal(LatePeer().result.wait(stream=stream), VALUES)


def saved_and_loaded(x):
    file = io.BytesIO()
    np.save(file, x)
    return np.load(io.BytesIO(file.getvalue()))


def assigned(x):
    target = np.zeros((2, 3))
    target[:] = x
    return target


def overwritten(x):
    x[0] = 0
    return x


USES = {
    "asarray": np.asarray,
    "array of them": lambda x: np.array([x, x]),
    "operators": lambda x: (2 - x) / x**2 @ x.T,
    "ndarray on the left": lambda x: VALUES * x,
    "scalar on the left": lambda x: np.float32(2) * x,
    "comparison": lambda x: x > 3,
    "in place": lambda x: operator.iadd(x, 1),
    "ufunc": lambda x: np.add.reduce(np.sqrt(x)),
    "ufunc output": lambda x: np.add(VALUES, 1, out=x, where=VALUES > 3),
    "function": lambda x: np.concatenate([x, VALUES]),
    "function of a deque": lambda x: np.stack(collections.deque([x, x])),
    "function keyword": lambda x: np.average(VALUES, weights=x),
    "linalg": np.linalg.norm,
    "fft": np.fft.fft,
    "method": lambda x: x.astype(int).sum(axis=0),
    "attribute": lambda x: x.real,
    "flat": lambda x: list(x.flat),
    "copying reshape": lambda x: x.T.reshape(6),
    "element": lambda x: x[1, 2],
    "fancy index": lambda x: x[[1, 0]],
    "mask": lambda x: x[x > 2],
    "bool index": lambda x: x[True],
    "iteration": lambda x: [row.tolist() for row in x],
    "contains": lambda x: 5 in x,
    "str": str,
    "tolist": lambda x: x.tolist(),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "save": saved_and_loaded,
    "dlpack": np.from_dlpack,
    "assignment from": assigned,
    "assignment to": overwritten,
}


@pytest.mark.parametrize("name", USES)
def test_a_use_waits(name):
    np.testing.assert_array_equal(USES[name](LatePeer().result), USES[name](VALUES.copy()))


@pytest.mark.parametrize(
    "use", [float, int, complex, bool, "{:.2f}".format, "abc".__getitem__, operator.neg, abs]
)
def test_a_scalar_use_waits(use):
    assert use(LatePeer(0).result) == use(0)


def test_round():
    assert round(LatePeer(1.26).result, 1) == 1.3


def test_every_wait_returns_the_array_itself():
    peer = LatePeer()
    result = peer.result
    waits = (result.wait(), result.trigger_wait(), result.numpy(), mpicoll.wait_tensor(result))
    assert all(array is peer.array for array in (*waits, *mpicoll.wait_tensors([result])))
    assert mpicoll.wait_tensor(VALUES) is VALUES
    assert AsyncCollectiveTensor(VALUES).wait() is VALUES
    assert not isinstance(result, np.ndarray)


@pytest.mark.mpi
@pytest.mark.ranks(2)
def test_with_a_peer_that_is_really_late(rank, config, comm):
    if rank == 1:
        comm.recv(source=0)
    total = mpicoll.all_reduce(VALUES, "sum", mpicoll.WORLD, config=config)
    if rank == 0:
        view = total.T[1:]
        assert not view.is_completed()
        assert "not yet awaited" in repr(view)
        comm.send("go", 1)
    twice = np.empty_like(VALUES)
    comm.Allreduce(total, twice)
    np.testing.assert_array_equal(twice, 4 * VALUES)
