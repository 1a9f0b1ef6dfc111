"""A job for test_checks_on_mpi.py, in which the last rank's calls differ from the others'."""

import contextlib
import functools
import itertools

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, CollectiveError, CollectiveMismatch, all_reduce
from mpicoll._native.upcalls import upcalls

rank, size = WORLD.rank(), WORLD.size()
odd = int(rank == size - 1)
_names = itertools.count()


def _new_group():
    group = mpicoll.new_group(range(size), name=str(next(_names)))
    mpicoll.barrier(group)
    return group


def _raises(call, group, *texts):
    with pytest.raises(CollectiveMismatch) as caught:
        call(group).wait(60)
    for text in texts:
        assert text in str(caught.value), caught.value


def _ones(length, dtype="f8"):
    return np.ones(length, dtype)


def _in_any_collective(n):
    """Calls on `n` elements, each with what its error must show."""
    typed, root, op = _ones(n * size, "i8" if odd else "f8"), odd, "max" if odd else "sum"
    dtypes = "int64", "float64"
    yield lambda g: all_reduce(typed, "sum", g), *dtypes
    yield lambda g: all_reduce(_ones(n), op, g), "(max", "(sum"
    yield lambda g: all_reduce(_ones(n + odd), "sum", g), f"({n},)", f"({n + 1},)"
    yield lambda g: mpicoll.reduce_scatter_single(typed, "sum", 0, g), *dtypes
    yield lambda g: mpicoll.all_gather_single(typed[:n], 0, g), *dtypes
    yield lambda g: all_reduce(_ones(n), "sum", g, tag=op), "tag 'max'", "tag 'sum'"
    yield lambda g: mpicoll.broadcast(_ones(n), root, g), "src=0", "src=1"
    yield lambda g: mpicoll.broadcast(typed, 0, g) if odd else all_reduce(typed, op, g), "src="


def small_calls_leave_the_group_usable():
    group = _new_group()
    for call, *texts in _in_any_collective(1):
        _raises(call, group, *texts)
        assert all_reduce(1, "sum", group) == size


def _goes_on(group):
    try:
        total = all_reduce(1, "sum", group)
    except CollectiveError:
        return False
    assert total == size
    return True


def other_calls_end_the_group():
    """Between pairs they need not, if nothing but the first messages had been sent."""
    typed, sent = _ones(size, "i8" if odd else "f8"), [1 + odd] + [1] * (size - 1)
    cases = [
        *_in_any_collective(100),
        *_in_any_collective(100_000),
        (lambda g: all_reduce(_ones(100_000 if odd else 1), "sum", g), "(100000,)", "(1,)"),
        (lambda g: mpicoll.scan(typed, "sum", g), "int64", "float64"),
        (lambda g: mpicoll.gather(typed, 0, 0, g), "int64", "float64"),
        (lambda g: mpicoll.all_to_all_single(_ones(sum(sent)), [1] * size, sent, g), "[2, 1"),
    ]
    for call, *texts in cases:
        group = _new_group()
        _raises(call, group, *texts)
        may_go_on = group._channel.history[-1].transport == "pairs"
        assert set(WORLD.comm.allgather(_goes_on(group))) in ({False}, {may_go_on})


def lengths_that_differ_overrun_no_buffer():
    """In the barrier, MPI has the time to deliver all that has been posted."""
    calls = [
        lambda x, g: all_reduce(x, "sum", g),
        lambda x, g: mpicoll.broadcast(x, 0, g),
        lambda x, g: mpicoll.all_gather_single(x, 0, g),
        lambda x, g: mpicoll.all_to_all_single(x, None, None, g),
        lambda x, g: mpicoll.permute_tensor(x, [1, 0], g),
    ]
    for call, lengths in itertools.product(calls, [(200_000, 50_000), (40, 90_000), (9000, 100)]):
        group = _new_group()
        result = call(_ones(lengths[odd]), group)
        for _ in range(20):
            WORLD.comm.Barrier()
        with pytest.raises(CollectiveMismatch):
            result.wait(60)


def neighbours_compare_their_messages():
    partners = list(range(size))[::-1]
    for x, tag, texts in [
        (_ones(3), "uv"[odd], ("tag 'u'", "tag 'v'")),
        (_ones(3, "i8" if odd else "f8"), "", ("int64", "float64")),
        (_ones(3 + odd), "", ("(3,)", "(4,)")),
        (_ones(100_000 + odd), "", ("(100000,)", "(100001,)")),
    ]:
        group, swap = _new_group(), functools.partial(mpicoll.permute_tensor, x, partners, tag=tag)
        if rank in (0, size - 1):
            _raises(swap, group, *texts)
        else:
            swap(group).wait(60)
        WORLD.comm.Barrier()


def _swap_rows(rows, group, **options):
    return mpicoll.exchange(rows, np.full(len(rows), size - 1 - rank), group, **options)[0]


def exchanges_compare_their_rows():
    for length, neighbours in itertools.product((3, 100_000), (None, range(size))):
        rows = _ones(length, "i8" if odd else "f8")
        with pytest.raises(CollectiveError) as caught:
            _swap_rows(rows, _new_group(), neighbours=neighbours)
        if rank in (0, size - 1):
            assert caught.type is CollectiveMismatch, caught.value
        WORLD.comm.Barrier()
    if _new_group()._channel.topology.is_pairwise:
        group = _new_group()
        _raises(
            lambda g: _swap_rows(_ones(9), g) if odd else all_reduce(1, "sum", g), group, "rows"
        )
        assert _goes_on(group)


def an_exchange_is_cut_short(trouble):
    """The last rank sends nothing. It gives up before its peer comes, or has no room for rows."""
    group, rows = _new_group(), _ones(0 if odd else 1 << 20)
    _swap_rows(rows[:1], group)  # which loads the kernels
    if odd:
        upcalls.take_result_block = _no_memory
        with pytest.raises(CollectiveError, match="timed out" if trouble == "timeout" else trouble):
            _swap_rows(
                rows, group, config=mpicoll.Config(timeout=0.2 if trouble == "timeout" else 60)
            )
    if trouble == "timeout":
        WORLD.comm.Barrier()
    if not odd:
        with contextlib.suppress(CollectiveError):  # unless MPI has stored the rows for the peer
            _swap_rows(rows, group)
    with pytest.raises(CollectiveError, match=r"refuses all calls|cannot be used"):
        mpicoll.barrier(group)
    print("refused", flush=True)
    WORLD.comm.Barrier()


def _no_memory(nbytes):
    raise MemoryError


def a_later_result_is_not_wrong_either():
    """One rank's first call posts fewer collectives, so MPI pairs the later ones wrongly."""
    group, x = _new_group(), _ones(100)
    first = mpicoll.gather(x, 0, 0, group) if odd else all_reduce(x * 7, "sum", group)
    sums = [all_reduce(x * step, "sum", group) for step in range(3)]
    print("the sum is", sums[1].wait(60)[0], flush=True)
    first.wait(60)


def main():
    small_calls_leave_the_group_usable()
    other_calls_end_the_group()
    neighbours_compare_their_messages()
    exchanges_compare_their_rows()
