"""Ranks that disagree about a call."""

import functools
import re

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, CollectiveMismatch, Config

_ONES = np.ones(6)


def _sum(array, **options):
    return mpicoll.all_reduce(array, "sum", WORLD, **options)


def _collective(odd, size, **options):
    return mpicoll.broadcast(_ONES, 0, WORLD, **options) if odd else _sum(_ONES, **options)


def _op(odd, size, **options):
    return mpicoll.all_reduce(_ONES, "max" if odd else "sum", WORLD, **options)


def _dtype(odd, size, **options):
    return _sum(_ONES.astype(np.int64 if odd else np.float64), **options)


def _shape(odd, size, **options):
    return _sum(_ONES.reshape((3, 2) if odd else (2, 3)), **options)


def _length(odd, size, **options):
    return _sum(np.ones(1 << 18 if odd else 1), **options)


def _root(odd, size, **options):
    return mpicoll.broadcast(_ONES, int(odd), WORLD, **options)


def _dimension(odd, size, **options):
    return mpicoll.all_gather_single(np.ones((2, 2)), int(odd), WORLD, **options)


def _sizes(odd, size, **options):
    sizes = [1] * (size - 1) + [2 if odd else 1]
    return mpicoll.all_gather_single(np.ones(1 + odd), 0, WORLD, sizes=sizes, **options)


def _splits(odd, size, **options):
    """The odd rank sends rank 0 more than it expects. The others have no wrong message."""
    sent = [2 if odd else 1] + [1] * (size - 1)
    return mpicoll.all_to_all_single(np.ones(sum(sent)), [1] * size, sent, WORLD, **options)


def _coalesced(odd, size, **options):
    return mpicoll.all_reduce_coalesced([_ONES, _ONES[odd:]], "sum", WORLD, **options)[0]


def _transport(odd, size, *, config, **options):
    return _sum(_ONES, config=Config("mpi" if odd else "auto", check=config.check), **options)


#: What the last rank's call and the others' calls must be seen to hold.
_KINDS = {
    _collective: ("broadcast(", "all_reduce("),
    _op: ("max", "sum"),
    _dtype: ("int64", "float64"),
    _shape: ("(3, 2)", "(2, 3)"),
    _length: ("(262144,)", "(1,)"),
    _root: ("src=1", "src=0"),
    _dimension: ("gather_dim=1", "gather_dim=0"),
    _sizes: ("2]", "(1,)"),
    _splits: ("[2, 1", "[1, 1"),
    _coalesced: ("(5,)", "(6,)"),
}
_each_kind = pytest.mark.parametrize("call", _KINDS, ids=lambda call: call.__name__[1:])


def _assert_mismatch(call, rank, size, config, expected):
    start = functools.partial(call, rank == size - 1, size, tag="step", config=config)
    with pytest.raises(CollectiveMismatch) as caught:
        start() if config.check else start().wait()
    headline, *lines = str(caught.value).splitlines()
    assert "(tag 'step') on group 'world'" in headline
    assert lines[0].startswith(("  rank 0: ", "  ranks 0"))
    assert expected[1] in lines[0]
    assert lines[1].startswith(f"  rank {size - 1}: ")
    assert expected[0] in lines[1]
    assert __file__ in lines[2]
    assert int(_sum(1, config=config)) == size  # the group stays usable


@pytest.mark.mpi
@pytest.mark.ranks(2, 3, 4, 6)
@pytest.mark.one_node
@_each_kind
def test_window_always_notices(call, rank, size):
    _assert_mismatch(call, rank, size, Config("shm", check=False), _KINDS[call])


@pytest.mark.mpi
@pytest.mark.ranks(2, 3, 4, 6)
@_each_kind
def test_check_mode_raises_in_the_call(call, rank, size, transport):
    _assert_mismatch(call, rank, size, Config(transport, check=True), _KINDS[call])


@pytest.mark.mpi
@pytest.mark.ranks(2, 3, 4, 6)
@pytest.mark.one_node
def test_check_mode_compares_transports(rank, size):
    _assert_mismatch(_transport, rank, size, Config(check=True), ("on mpi", "on shm"))


@pytest.mark.mpi
def test_check_mode_allows_what_may_differ(rank, size, transport):
    config = Config(transport, check=True)
    grid = np.arange(6.0).reshape(2, 3)
    own = np.asfortranarray(grid) if rank % 2 else grid
    assert (_sum(own, config=config) == grid * size).all()
    counts = list(range(size))
    rows = np.full(rank * size, rank)
    mixed = mpicoll.all_to_all_single(rows, counts, [rank] * size, WORLD, config=config)
    assert mixed.tolist() == np.repeat(counts, counts).tolist()


@pytest.mark.parametrize(
    ("ending", "env"),
    [(".wait()", {"MPICOLL_CHECK": "1", "MPICOLL_TRANSPORT": "mpi"}), ("", {})],
    ids=["checked", "never-awaited"],
)
def test_mismatch_ends_the_job(scene, ending, env):
    job = scene.fail(
        f"""
        warm_up()
        all_reduce(x, "max", WORLD).wait()
        fault()
        all_reduce(x, "max" if rank else "sum", WORLD){ending}
        """,
        env=env,
    )
    for text in (job.stderr, scene.diagnose()):
        assert "CollectiveMismatch" in text
        assert re.search(r"rank 0: .*all_reduce\(sum.*\n  rank 1: .*all_reduce\(max", text)


def test_check_mode_on_one_rank_only(scene):
    job = scene.fail("warm_up(), fault(), total(config=Config(check=rank == 1)).wait()")
    assert "rank 1: all_reduce(checking" in job.stderr


@pytest.mark.parametrize(
    "call",
    [
        "all_to_all_single(np.ones(4 + odd), [1] * 4, [1 + odd, 1, 1, 1], WORLD)",
        "halo_exchange(np.ones((2, 3, 2) if odd else (2, 2, 3)), (1, 0, 0), mesh)",
        "shift(x, 1 + odd, WORLD)",
    ],
    ids=["splits", "faces", "offset"],
)
def test_messages_that_differ_across_nodes(scene, two_nodes, call):
    source = f"""
        mesh, odd = init_device_mesh("cpu", (4, 1, 1)), int(rank > 1)
        for odd in 0, odd:
            {call}.wait()
            fault()
        barrier(WORLD)
    """
    assert "CollectiveMismatch" in scene.fail(source, ranks=4, env=two_nodes).stderr
