"""A tag identifies its collective, so ranks whose tags differ have made different calls."""

import enum
import functools
import gc
import sys
import tracemalloc

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, CollectiveMismatch, Config, all_reduce
from mpicoll._engine import plan_cache
from mpicoll._native.records import runtime

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2, 3, 4, 6)]
_X = np.ones(12)


def _ring(group):
    return [(group.rank() + step) % group.size() for step in (-1, 1)]


def _in_batch(group, **options):
    with mpicoll.batch():
        all_reduce(1.0, "sum", group, config=options["config"])
        return all_reduce(2.0, "sum", group, **options)


def _exchange_nearby(group, **options):
    return mpicoll.exchange(_X, [group.rank()] * 12, group, neighbours={*_ring(group)}, **options)


#: Each takes a group, a tag and a config. In these, all ranks hear from all.
_AMONG_ALL = {
    "sum": lambda g, **x: all_reduce(1.0, "sum", g, **x),
    "large": lambda g, **x: all_reduce(np.ones(1 << 16), "sum", g, **x),
    "broadcast": lambda g, **x: mpicoll.broadcast(_X, 0, g, **x),
    "gather": lambda g, **x: mpicoll.gather(_X, 0, 0, g, **x),
    "scan": lambda g, **x: mpicoll.scan(_X, "sum", g, **x),
    "all_to_all": lambda g, **x: mpicoll.all_to_all_single(_X, None, None, g, **x),
    "exact_sum": lambda g, **x: mpicoll.exact_sum(_X, g, **x),
    "barrier": lambda g, **x: mpicoll.barrier(g, **x),
    "coalesced": lambda g, **x: mpicoll.all_reduce_coalesced([_X, _X], "sum", g, **x)[1],
    "sizes": lambda g, **x: mpicoll.all_gather_single(_X, 0, g, sizes="auto", **x),
    "shape": lambda g, **x: mpicoll.broadcast(_X, 0, g, shape="auto", **x),
    "exchange": lambda g, **x: mpicoll.exchange(_X, [0] * 12, g, **x),
    "object": lambda g, **x: mpicoll.all_gather_object({}, g, **x),
    "bound": lambda g, **x: mpicoll.bind(all_reduce, _X, "sum", g, **x)(),
    "batched": _in_batch,
}


@pytest.fixture
def group(size, request):
    """A mismatch may leave it unusable, if messages had gone to MPI by then."""
    return mpicoll.new_group(range(size), name=request.node.name)


def _mismatch(call):
    with pytest.raises(CollectiveMismatch) as caught:
        mpicoll.wait_tensor(call())
    return str(caught.value)


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("kind", _AMONG_ALL)
def test_every_kind_of_call_compares_them(kind, check, rank, size, group):
    call = functools.partial(_AMONG_ALL[kind], group, config=Config(check=check))
    mpicoll.wait_tensor(call(tag="mass"))
    message = _mismatch(lambda: call(tag="energy" if rank == size - 1 else "mass"))
    listed = message.partition("\n")[2]
    assert "mass'" in listed
    assert "energy'" in listed


@pytest.mark.one_node
def test_the_mpi_transport_compares_them(rank, group):
    config = Config("mpi")
    assert "on mpi, tag '0'" in _mismatch(
        lambda: all_reduce(_X, "sum", group, str(rank), config=config)
    )


@pytest.mark.parametrize("kind", ["halo", "shift", "ghosts", "boxes", "exchange"])
def test_neighbours_compare_them(kind, rank, size, comm):
    cart = comm.Create_cart([size], [True])
    rows = mpicoll.IndexMap(12, [12 * ((rank + 1) % size)], cart)
    held, wanted = (np.s_[12 * x : 12 * x + 12] for x in (rank, (rank + 1) % size))
    calls = {
        "halo": functools.partial(mpicoll.halo_exchange, _X, 1, cart),
        "shift": functools.partial(mpicoll.shift, _X, 1, cart),
        "ghosts": functools.partial(mpicoll.ghost_gather, _X, rows),
        "boxes": functools.partial(mpicoll.redistribute, _X, mpicoll.BoxMap(held, wanted, cart)),
        "exchange": functools.partial(_exchange_nearby, rows.group),
    }
    mpicoll.wait_tensor(calls[kind](tag="u"))
    comm.Barrier()
    result = functools.partial(calls[kind], tag=f"field {rank}")
    with pytest.raises(mpicoll.CollectiveError, match=f"tag 'field {rank}'"):
        mpicoll.wait_tensor(result())


_LONG = "/scratch/run/" * 20


@pytest.mark.parametrize(
    ("usual", "odd", "shown"),
    [
        ("", "a", "tag 'a'"),
        ("step 10", "step 01", "tag 'step 01'"),
        ("12345678", "12345678\0", "tag '12345678'"),
        ("température", "températurè", "tag 'températurè'"),
        ("file \udc80", "file \udc81", r"\udc81'"),
        (_LONG + "u", np.str_(_LONG + "v"), "run/v'"),
        (_LONG + "u" + _LONG, _LONG + "v" + _LONG, "run/'"),
    ],
    ids=["empty", "order", "padding", "accents", "surrogates", "long", "middle"],
)
def test_any_difference_counts(usual, odd, shown, rank, size, group):
    assert all_reduce(1, "sum", group, odd if rank else str(odd)) == size
    message = _mismatch(lambda: all_reduce(1, "sum", group, odd if rank else usual))
    assert shown in message.partition("\n")[2]
    if "\0" not in odd and group._channel.window:
        assert all_reduce(1, "sum", group, usual) == size


@pytest.mark.parametrize("check", [False, True])
def test_only_its_text_counts(check, rank, size):
    text, config = "mass, in kg", Config(check=check)
    tag = [text, np.str_(text), enum.Enum("Field", {"MASS": text}, type=str).MASS][-rank % 3]
    assert all_reduce(1, "sum", WORLD, tag, config=config) == size
    with mpicoll.batch():
        totals = [all_reduce(1, "sum", WORLD, own, config=config) for own in (tag, "energy")]
    assert totals == [size] * 2


def test_a_long_description_leaves_room_for_the_tag(rank, group):
    arrays = [np.ones((1,) * 30)] * 3
    message = _mismatch(
        lambda: mpicoll.all_reduce_coalesced(arrays, "sum", group, f"from {rank}")[0]
    )
    assert ", tag 'from " in message


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        (["a", "b"], ["b", "a"]),
        (["a", "a", "b"], ["a", "b", "b"]),
        (["", "a"], ["a", ""]),
        (["a", "a"], ["a", ""]),
        (["a, b", "c"], ["a", "b, c"]),
        (["a, b", "a, b"], ["a", "b"]),
        ([*map(str, range(900))], [*map(str, range(450)), "x", *map(str, range(451, 900))]),
    ],
    ids=["order", "repeats", "empty", "one-empty", "commas", "equal", "many"],
)
def test_each_call_of_a_bucket_counts(usual, odd, rank, size, group):
    def totals(tags):
        with mpicoll.batch():
            return [all_reduce(1, "sum", group, tag) for tag in tags]

    assert totals(odd)[-1] == size
    _mismatch(lambda: totals(odd if rank else usual)[0])


def test_one_that_changes_at_every_step_leaves_nothing_behind(size):
    def run(steps):
        for step in steps:
            assert float(all_reduce(1.0, "sum", WORLD, f"step {step}")) == size
            with mpicoll.batch():
                totals = [all_reduce(1.0, "sum", WORLD, f"{name} {step}") for name in "uv"]
            assert float(totals[1]) == size

    run(range(200))
    plans = plan_cache._added
    tracemalloc.start()
    try:
        run(range(200, 1700))
        gc.collect()  # which also empties Python's lists of free objects
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert plan_cache._added == plans
    # The history holds the latest tags, and the memory of one operation is kept for the next.
    assert kept < 60_000 + sys.getsizeof(runtime.spare_memory)
