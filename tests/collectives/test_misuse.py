"""A bad argument raises before anything is sent, and its message says which and why."""

import numpy as np
import pytest

import mpicoll as mc
from mpicoll import WORLD, Config, ReduceOp

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2)]

X = np.ones((4, 3))
PREMUL = ReduceOp.PREMUL_SUM


def line():
    return mc.init_device_mesh("cpu", (2,), mesh_dim_names=("x",))


MISTAKES = [
    (lambda: mc.all_reduce(X, "total", WORLD), ValueError, "reduceOp='total'.*sum, avg"),
    (lambda: mc.all_reduce(X, "premul_sum", WORLD), ValueError, r"PREMUL_SUM\(factor\)"),
    (lambda: mc.all_reduce(X, PREMUL, WORLD), TypeError, "lacks its factor"),
    (lambda: mc.all_reduce(X, np.add, WORLD), TypeError, "reduceOp="),
    (lambda: mc.all_reduce([1], "avg", WORLD), TypeError, "int64.*float dtype"),
    (lambda: mc.all_reduce(X, "band", WORLD), TypeError, "float64"),
    (lambda: mc.all_reduce(1j, "max", WORLD), TypeError, "no order"),
    (lambda: mc.all_reduce(["a"], "sum", WORLD), TypeError, "<U1"),
    (lambda: mc.all_reduce([1], PREMUL(0.5), WORLD), TypeError, "cannot hold"),
    (lambda: mc.all_reduce(np.int8(1), PREMUL(300), WORLD), TypeError, "cannot hold"),
    (lambda: mc.all_reduce(np.uint64(1), PREMUL(-1), WORLD), TypeError, "cannot hold"),
    (lambda: mc.all_reduce([1], PREMUL(2**70), WORLD), TypeError, "cannot hold"),
    (lambda: mc.all_reduce(np.float16(1), PREMUL(1e6), WORLD), TypeError, "cannot hold"),
    (lambda: mc.all_reduce(np.float32(1), PREMUL(1e300), WORLD), TypeError, "cannot hold"),
    (lambda: mc.all_reduce(X, PREMUL(1j), WORLD), TypeError, "cannot hold"),
    (lambda: mc.all_reduce(X, PREMUL([1, 2]), WORLD), ValueError, "broadcast"),
    (lambda: mc.all_reduce(1.0, PREMUL([2]), WORLD), ValueError, "broadcast"),
    (lambda: PREMUL("2"), TypeError, "factor='2'"),
    (lambda: PREMUL(None), TypeError, "factor=None"),
    (lambda: mc.broadcast(None, 0, WORLD), TypeError, "shape=.auto."),
    (lambda: mc.broadcast(np.array([{}]), 0, WORLD), TypeError, "Python objects"),
    (lambda: mc.broadcast([[1], [1, 2]], 0, WORLD), ValueError, "rectangular"),
    (lambda: mc.all_reduce(np.ma.array([1], mask=[1]), "sum", WORLD), TypeError, "mask"),
    (lambda: mc.all_reduce(X, "sum", WORLD, 7), TypeError, "tag=7"),
    (lambda: mc.all_reduce(X, "sum", WORLD, config={}), TypeError, "config={}"),
    (lambda: mc.all_reduce(X, "sum", None), TypeError, "group=None.*WORLD"),
    (lambda: mc.all_reduce(X, "sum", (0, 1)), TypeError, "list of ranks"),
    (lambda: mc.all_reduce(X, "sum", "x"), ValueError, r"\(mesh, 'x'\)"),
    (lambda: mc.all_reduce(X, "sum", [0, 0]), ValueError, "each once"),
    (lambda: mc.all_reduce(X, "sum", []), ValueError, "one or more"),
    (lambda: mc.all_reduce(X, "sum", [0, 2]), ValueError, "rank 2"),
    (lambda: mc.all_reduce(X, "sum", [0.0, 1.0]), TypeError, "integers"),
    (lambda: mc.all_reduce(X, "sum", [1 - WORLD.rank()]), ValueError, "no member"),
    (lambda: mc.all_reduce(X, "sum", [[1 - WORLD.rank()]]), ValueError, "in no row"),
    (lambda: mc.all_reduce(X, "sum", [[0, 1], [1]]), ValueError, "each once"),
    (lambda: mc.all_reduce(X, "sum", (line(), 1)), IndexError, "dimension"),
    (lambda: mc.all_reduce(X, "sum", (line(), "y")), ValueError, "'y'"),
    (lambda: mc.all_reduce_coalesced(X, "sum", WORLD), TypeError, "list of arrays"),
    (lambda: mc.all_reduce_coalesced([X, [1]], "avg", WORLD), TypeError, "coalesced: array 1"),
    (lambda: mc.all_gather_single(X, 2, WORLD), IndexError, "gather_dim=2"),
    (lambda: mc.all_gather_single(X, 0.0, WORLD), TypeError, "gather_dim=0.0"),
    (lambda: mc.all_gather_single(X, 0, WORLD, sizes=[4]), ValueError, "2 ranks"),
    (lambda: mc.all_gather_single(X, 0, WORLD, sizes=[3, 3]), ValueError, "contributes 4"),
    (lambda: mc.all_gather_single(X, 0, WORLD, sizes="yes"), ValueError, "'auto'"),
    (lambda: mc.all_gather_single(X, 5, WORLD, sizes="auto"), IndexError, "gather_dim=5"),
    (lambda: mc.gather(X, 0, 2, WORLD, sizes="auto"), ValueError, "dst=2"),
    (lambda: mc.reduce_scatter_single(X, "sum", 1, WORLD), ValueError, "dimension 1.*sizes"),
    (lambda: mc.reduce_scatter_single(X, "sum", 0, WORLD, sizes=[1, 2]), ValueError, "up to 3"),
    (lambda: mc.reduce_scatter_single(X, "sum", 0, WORLD, sizes=[5, -1]), ValueError, "0 or more"),
    (lambda: mc.reduce_scatter_single(1, "sum", 0, WORLD), IndexError, "0-d"),
    (lambda: mc.reduce_scatter_single_coalesced([X], "sum", [], WORLD), ValueError, "scatter_dim"),
    (lambda: mc.all_to_all_single(X, None, [2, 2], WORLD), ValueError, "both"),
    (lambda: mc.all_to_all_single(X, [2, 2], [2, 1], WORLD), ValueError, "input_split_sizes"),
    (lambda: mc.all_to_all_single(X, [1, 1], [2, 2], WORLD), ValueError, "output_split_sizes"),
    (lambda: mc.all_to_all_single(1, None, None, WORLD), IndexError, "0-d"),
    (lambda: mc.all_to_all(X, 1, 0, WORLD), ValueError, "split_sizes"),
    (lambda: mc.all_to_all(X, 0, 2, WORLD), IndexError, "concat_dim=2"),
    (lambda: mc.broadcast(X, -1, WORLD), ValueError, "src=-1"),
    (lambda: mc.scatter(X, 0, 2, WORLD), ValueError, "src=2"),
    (lambda: mc.reduce(X, "sum", True, WORLD), TypeError, "dst=True"),
    (lambda: mc.permute_tensor(X, [0, 0], WORLD), ValueError, "src_dst"),
    (lambda: mc.permute_tensor(X, [0], WORLD), ValueError, "src_dst"),
    (lambda: mc.scan(X, "avg", WORLD, exclusive=True), ValueError, "identity"),
    (lambda: mc.shift([1], 1, WORLD, fill=np.nan), TypeError, "fill=nan"),
    (lambda: mc.shift(X, 1, WORLD, fill=[1, 2]), TypeError, "single value"),
    (lambda: mc.shift(X, 1, WORLD, fill={}), TypeError, "fill={}"),
    (lambda: mc.halo_exchange(X, 5, line()), ValueError, "wider than this rank's block"),
    (lambda: mc.halo_exchange(X, (1, 1), line()), ValueError, "width="),
    (lambda: mc.halo_exchange(X, -1, line()), ValueError, "width="),
    (lambda: mc.halo_exchange(1, 0, line()), ValueError, "needs an axis"),
    (lambda: mc.halo_exchange(X, 1, WORLD), TypeError, "DeviceMesh"),
    (lambda: mc.exchange(X, [0, 1, 2, 0], WORLD), ValueError, r"dest\[2\]=2"),
    (lambda: mc.exchange(X, [0, -1, 0, 0], WORLD), ValueError, r"dest\[1\]=-1"),
    (lambda: mc.exchange([X, X[1:]], [0] * 4, WORLD), ValueError, "one rank for each row"),
    (lambda: mc.exchange(X, [0.0] * 4, WORLD), TypeError, "dest"),
    (lambda: mc.exact_sum(["1"], WORLD), TypeError, "real or complex numbers"),
    (lambda: mc.all_reduce_loc(X, 0, "sum", WORLD), ValueError, "'min' or 'max'"),
    (lambda: mc.all_reduce_loc(X, 0.5, "min", WORLD), TypeError, "index"),
    (lambda: mc.all_reduce_loc(X, [1, 2], "min", WORLD), ValueError, "broadcast"),
    (lambda: mc.wait_tensors(X), TypeError, "wait_tensor"),
    (lambda: Config(transport="tcp"), ValueError, "transport='tcp'"),
    (lambda: Config(timeout=-1), ValueError, "timeout=-1"),
    (lambda: Config(timeout="5"), TypeError, "timeout='5'"),
    (lambda: Config(check="no"), TypeError, "check='no'"),
    (lambda: mc.new_group([0, 1], name=3), TypeError, "name=3"),
    (lambda: mc.new_group([1, 0], name="world"), ValueError, "belongs to"),
    (lambda: mc.init_device_mesh("cpu", (3,)), ValueError, "start 3 ranks"),
    (lambda: mc.init_device_mesh("cpu", (0, 2)), ValueError, "positive"),
    (lambda: mc.init_device_mesh("cpu", 2), TypeError, "mesh_shape=2"),
    (lambda: mc.init_device_mesh("tpu", (2,)), ValueError, "device_type"),
    (lambda: mc.init_device_mesh("cpu", (2, 1), mesh_dim_names=("a", "a")), ValueError, "names"),
    (lambda: mc.init_device_mesh("cpu", (2, 1), periodic=(True,)), ValueError, "periodic"),
    (lambda: mc.DeviceMesh("cpu", [[0], [0, 1]]), ValueError, "equal length"),
]


@pytest.mark.parametrize(("mistake", "error", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_it_is_named_and_the_group_stays_usable(mistake, error, message):
    assert mc.all_reduce(X, "sum", WORLD)[0, 0] == mc.all_gather_single(X, 0, WORLD).size / X.size
    started = WORLD._channel.started
    with pytest.raises(error, match=message):
        mistake()
    assert WORLD._channel.started == started
