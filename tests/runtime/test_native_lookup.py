"""A repeated call finds its plan natively, in every documented form.

A miss gives the right result and takes ten times as long, so no other test would notice it.
Each form is source text. It runs anew for every call, as the arguments in a time loop do.
"""

import functools
import inspect
import operator
import sys

import ml_dtypes
import numpy as np
import pytest

import mpicoll
from mpicoll import _tuning
from mpicoll._calls import entry, planning

pytestmark = pytest.mark.mpi

_MISSES = {planning.make_plan.__code__, entry.slow_path.__code__}

GROUPS = [
    *("WORLD", "named", "named.group_name", "from_split", "mesh.get_group(0)"),
    *("MPI.COMM_WORLD", "dup", "comm_split", "cart", "cart_sub", "named.comm", "mesh.comm"),
    *("list(range(n))", "range(n)", "np.arange(n)", "[list(range(n))]", "np.arange(n)[None]"),
    *("mesh", "mesh['y']", "mesh_on_dup", "(mesh, 0)", "(mesh, 'y')", "(mesh, -2)", "(cart, 0)"),
]
MESHES = ["line", "mesh", "mesh['y']", "mesh_on_dup", "cart", "cart_sub", "mesh.comm"]
#: One op in each kind of spelling. These are given integers.
OPS = ["'sum'", "'SUM'", "ReduceOp.SUM", "MPI.SUM", "custom", "ReduceOp.custom(add)"]
#: Each needs kernels for each collective, so only `all_reduce` is given them.
OTHER_OPS = [
    *map(repr, ("Max", "min", "prod", "product", "band", "bor", "bxor", "land", "lor", "lxor")),
    *("ReduceOp.PRODUCT", "ReduceOp.MAX", "ReduceOp.LXOR", "MPI.PROD", "MPI.MIN", "MPI.BAND"),
]
OPS_OF_FLOATS = [
    *("'avg'", "'mean'", "ReduceOp.AVG", "ReduceOp.PREMUL_SUM(step + 0.5)"),
    *("ReduceOp.PREMUL_SUM(step)", "ReduceOp.PREMUL_SUM(np.float64(step))"),
]
OPTIONS = [
    *("tag='residual'", "tag=f'step {step}'", "config=Config()", "config=Config(timeout=60)"),
    *("config=Config(copy_input=False)", "config=Config(transport='mpi')"),
]
INPUTS = [
    *("x[::2]", "x[::-1]", "x.T", "x[:0]", "x[0, 0, ...]", "np.broadcast_to(1.0, 4)"),
    *("x.astype(np.float32)", "x.astype(complex)", "x > 0", "x.astype(ml_dtypes.bfloat16)"),
    *("step + 0.5", "step", "step > 1", "np.float64(step)", "np.float32(step)", "np.int64(step)"),
    *("np.bool_(step)", "complex(step)", "[step + 0.5, 1.0]", "[step, 1]"),
    *("all_reduce(x, 'sum', dup)", "np.ones(100_000)"),
]

#: The first form of each takes every group, op and option. The others vary its own arguments.
CALLS = {
    "all_reduce": ["x, op, group", "x, op, group, out=x", "x, op, group, out=like(x)"],
    "all_gather_single": [
        *("x, 0, group", "x, -1, group", "x, np.int64(1), group", "step + 0.5, 0, group"),
        *("x[0], 0, group, out=np.empty(4 * n)", "x[0, :1], 0, group, sizes=[1] * n"),
        *("x[0, :1], 0, group, sizes=(1,) * n", "x[0, :1], 0, group, sizes=np.ones(n, int)"),
        *("x[0, :1], 0, group, sizes=line.block_sizes(n)", "x[: rank + 1], 0, group, sizes='auto'"),
    ],
    "reduce_scatter_single": [
        *("x, op, 0, group", "x, op, 0, group, sizes=[2] * n", "x, op, 0, group, out=like(x[:2])"),
    ],
    "all_to_all_single": [
        *("x, None, None, group", "x, [2] * n, [2] * n, group", "x, twos, twos, group"),
        *("x, list(twos), list(twos), group", "x, None, None, group, out=x"),
        *("x.astype('U3'), None, None, group", "x.view('f4, i4'), None, None, group"),
        "x.view('M8[s]'), None, None, group",
    ],
    "broadcast": [
        *("x, 0, group", "x, np.int64(0), group", "x, 0, group, out=x"),
        *("None if rank else x, 0, group, shape='auto'", "np.broadcast_to(0.0, 4), 0, group"),
    ],
    "permute_tensor": [
        *("x, list(range(n))[::-1], group", "x, np.arange(n), group", "x, range(n), group"),
    ],
    "all_reduce_coalesced": [
        *("[x, x], op, group", "(x, x[0]), op, group", "[x, k], op, group"),
        *("[step + 0.5, 1.0], op, group", "[x, x], op, group, out=[like(x), like(x)]"),
    ],
    "all_gather_single_coalesced": ["[x, x], group", "[x, k], group"],
    "reduce_scatter_single_coalesced": ["[x, x], op, [0, 0], group"],
    "all_to_all": [
        *("x, 0, 1, group", "x, 0, -1, group, out=np.empty((2, 4 * n))"),
        "x, 0, 1, group, split_sizes=[2] * n, concat_sizes=np.full(n, 4)",
    ],
    "exchange": [
        *("x, dest, group", "x, dest.astype(np.int32), group", "x, dest.tolist(), group"),
        *("[x, k], dest, group", "x, dest, group, neighbours=others"),
        "x, dest * 0 + rank, line, neighbours=line.neighbours()",
    ],
    "shift": ["x, 1, group", "x, -1, group, fill=step + 0.5", "k, 1, group, fill=7"],
    "scan": ["x, op, group", "x, op, group, exclusive=True"],
    "reduce": ["x, op, 0, group", "x, op, 0, group, out=None if rank else like(x)"],
    "gather": [
        "x, 0, 0, group",
        "x, 0, 0, group, sizes=[2 * n] * n",
        "x, 0, 0, group, sizes='auto'",
    ],
    "scatter": [
        *("x, 0, 0, group", "x, 0, 0, group, sizes=twos"),
        "None if rank else x, 0, 0, group, shape='auto'",
    ],
    "exact_sum": ["x, group", "x, group, axis=0", "x, group, axis=(0, 1)", "step + 0.5, group"],
    "all_reduce_loc": [
        *("x, rank, 'min', group", "x, k, 'max', group", "x, step, MPI.MINLOC, group"),
        "step + 0.5, rank, MPI.MAXLOC, group",
    ],
    "barrier": ["group"],
    "halo_exchange": [
        *("x, 1, grid", "x, (1, 2), mesh", "x, ((1, 2), (0, 1)), mesh, corners=False"),
        *("x, 1, grid, axes=[-1]", "x, 1, grid, fill=step + 0.5", "x[1:-1], 1, grid, out=x"),
        *("x, 1, grid, mode='edge'", "x, 1, grid, mode='reflect'", "x, 1, grid, mode='symmetric'"),
        "x[1:-1], 1, grid, mode='keep', out=x",
    ],
    "halo_exchange_coalesced": ["[x, x], 1, grid", "[x, k], 1, grid"],
    "halo_reduce": ["np.tile(x, (2, 1)), 1, grid, reduceOp=op", "x, 1, grid, out=x[1:-1]"],
    "ghost_gather": ["x, index_map", "x, by_ids", "x, index_map, out=like(x[:1])"],
    "ghost_reduce": ["x, x[:1], op, index_map", "x, x[:1].copy(), op, index_map, out=x"],
    "redistribute": ["x, box_map", "x, box_map, out=like(x[:1])"],
    "broadcast_object": ["{'step': step}, 0, group"],
    "all_gather_object": ["{'step': step}, group"],
    "gather_object": ["{'step': step}, 0, group"],
    "scatter_object": ["[step] * n, 0, group"],
    "all_to_all_object": ["[step] * n, group"],
}


def add(a, b):
    return a + b


def three_in_a_batch(*arguments):
    with mpicoll.batch():
        return [mpicoll.all_reduce(*arguments) for _ in range(3)]


@functools.cache
def namespace():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    rank, n, dup, cart = world.rank, world.size, world.Dup(), world.Create_cart([world.size])
    rows = max(2 * n, 4)
    made = {
        "named": mpicoll.new_group(range(n), name="native look-up"),
        "from_split": mpicoll.split(0, mpicoll.WORLD),
        "mesh": mpicoll.init_device_mesh("cpu", (n, 1), mesh_dim_names=("y", "x")),
        "line": mpicoll.init_device_mesh("cpu", (n,)),
        "mesh_on_dup": mpicoll.init_device_mesh("cpu", (n,), comm=dup),
        "comm_split": world.Split(0, rank),
        "cart_sub": cart.Sub([True]),
        "index_map": mpicoll.IndexMap(rows, [0], dup),
        "by_ids": mpicoll.IndexMap(np.arange(rows) * n + rank, [0], dup),
        "box_map": mpicoll.BoxMap(np.s_[rank * rows : (rank + 1) * rows], np.s_[0:1], dup),
        "custom": mpicoll.ReduceOp.custom(add),
    }
    arrays = {"x": np.ones((rows, 4)), "k": np.ones((rows, 4), int), "twos": np.full(n, 2)}
    arrays |= {"dest": np.arange(rows) % n, "others": [r for r in range(n) if r != rank]}
    modules = {
        "np": np,
        "MPI": MPI,
        "ml_dtypes": ml_dtypes,
        "like": np.empty_like,
        "add": add,
        "three_in_a_batch": three_in_a_batch,
    }
    return (
        vars(mpicoll) | made | arrays | modules | {"rank": rank, "n": n, "dup": dup, "cart": cart}
    )


def make(code, step):
    names = namespace() | {"step": step}
    exec(code, names)
    result = names["result"]
    for part in result if isinstance(result, tuple | list) else [result]:
        mpicoll.wait_tensors(part if isinstance(part, list) else [part])


def misses(call, group="dup", grid="cart", op="'sum'", x="x"):
    """Whether Python plans a call that has been made before, or takes the slow path for it."""
    source = f"group, grid, op, x = {group}, {grid}, {op}, {x}; result = {call}"
    code, seen = compile(source, "<form>", "exec"), set()
    # Numbers that change from step to step get a common plan once they have had some of their own.
    for step in range(_tuning.FIXED_VARIANTS + 1 if "step" in source else 2):
        make(code, 100 + step)
    sys.setprofile(lambda frame, *_: seen.add(frame.f_code))
    try:
        make(code, 99)
    finally:
        sys.setprofile(None)
    return bool(seen & _MISSES)


def first_form(name, *more):
    return f"{name}({', '.join((CALLS[name][0], *more))})"


def taking(word):
    return [
        name for name, forms in CALLS.items() if word in forms[0].replace("=", ", ").split(", ")
    ]


def test_every_collective_is_listed():
    functions = filter(inspect.isroutine, operator.attrgetter(*mpicoll.__all__)(mpicoll))
    assert {f.__name__ for f in functions if "tag" in inspect.signature(f).parameters} == set(CALLS)


def test_the_two_forms_that_need_numpy_first_are_noticed():
    assert misses("all_reduce(x.astype('>f8'), op, group)")
    assert misses("all_reduce(x, ReduceOp.PREMUL_SUM(np.ones(4)), group)")


@pytest.mark.ranks(2, 3, 4)
class TestForms:
    @pytest.mark.parametrize("name", taking("group"))
    def test_of_group(self, name):
        assert [group for group in GROUPS if misses(first_form(name), group=group)] == []

    @pytest.mark.parametrize("name", taking("grid"))
    def test_of_mesh(self, name):
        assert [mesh for mesh in MESHES if misses(first_form(name), grid=mesh)] == []

    @pytest.mark.parametrize("name", taking("op"))
    def test_of_op(self, name):
        missed = [
            op
            for op in OPS + OTHER_OPS * (name == "all_reduce")
            if misses(first_form(name), op=op, x="k")
        ]
        if name not in ("halo_reduce", "ghost_reduce"):
            missed += [op for op in OPS_OF_FLOATS if misses(first_form(name), op=op)]
        assert missed == []

    @pytest.mark.parametrize("name", CALLS)
    def test_of_argument(self, name):
        calls = [f"{name}({arguments})" for arguments in CALLS[name]]
        calls += [first_form(name, option) for option in OPTIONS]
        assert list(filter(misses, calls)) == []

    @pytest.mark.parametrize("name", ["all_reduce", "all_gather_single", "broadcast"])
    def test_of_input(self, name):
        assert [x for x in INPUTS if misses(first_form(name), x=x)] == []

    def test_in_a_batch(self):
        assert not misses("three_in_a_batch(x, op, group)")
