"""`sizes="auto"` and `shape="auto"`, whose data travels with its size on the window."""

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD
from tests.support import arrays
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi


@pytest.mark.every_world
def test_random_arrays_take_one_operation_on_the_window(rng, rank, size, config):
    operations, options = 1 + (config.transport != "shm"), {"group": WORLD, "config": config}
    for _ in range(30):
        shape, root = arrays.random_shape(rng, 1), int(rng.integers(size))
        axis, dtype = int(rng.integers(-len(shape), len(shape))), arrays.pick(rng, arrays.MOVABLE)
        sizes = [n * arrays.pick(rng, [1, 1, 700]) for n in arrays.random_lengths(rng, size)]
        pieces = [arrays.values(rng, arrays.with_length(shape, axis, n), dtype) for n in sizes]
        whole, nothing = arrays.joined(pieces, axis), np.empty(0, dtype)
        own = arrays.in_some_layout(rng, pieces[rank], rank)
        held = arrays.in_some_layout(rng, whole, rank)
        held = held if rank == root else None
        calls = [
            (mpicoll.all_gather_single, (own, axis), {"sizes": "auto"}, whole),
            (
                mpicoll.gather,
                (own, axis, root),
                {"sizes": "auto"},
                nothing if held is None else whole,
            ),
            (mpicoll.broadcast, (held, root), {"shape": "auto"}, whole),
            (mpicoll.scatter, (held, axis, root), {"shape": "auto", "sizes": sizes}, pieces[rank]),
        ]
        for function, arguments, keywords, expected in calls:
            started = WORLD._channel.started
            result = function(*arguments, **keywords, **options).wait()
            assert WORLD._channel.started - started == operations
            assert_same(result, expected)
            assert result.flags.writeable


def test_results_cannot_be_used_inside_a_batch(rank, size, config):
    own = np.full(rank, rank)
    mpicoll.all_gather_single(own, 0, WORLD, sizes="auto", config=config).wait()  # for its plan
    with mpicoll.batch():
        joined = mpicoll.all_gather_single(own, 0, WORLD, sizes="auto", config=config)
        spread = mpicoll.broadcast(rank + 2.5, 0, WORLD, shape="auto", config=config)
        for result in (joined, spread):
            with pytest.raises(mpicoll.CollectiveError, match="inside the batch"):
                result.wait()
    assert joined.tolist() == np.repeat(range(size), range(size)).tolist()
    assert (spread.shape, float(spread)) == ((), 2.5)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("difference", ["dst", "scatter_dim", "sizes"])
def test_the_other_arguments_are_compared(difference, rank, size, config):
    group = mpicoll.new_group(range(size), name=f"auto {difference} {config.transport}")
    x, other, options = np.ones((size, size)), min(rank, 1), {"group": group, "config": config}
    sizes = np.roll([size] + [0] * (size - 1), other)
    call = {
        "dst": lambda: mpicoll.gather(x, 0, other, sizes="auto", **options),
        "scatter_dim": lambda: mpicoll.scatter(x, other, 0, shape="auto", **options),
        "sizes": lambda: mpicoll.scatter(x, 0, 0, shape="auto", sizes=sizes, **options),
    }[difference]
    with pytest.raises(mpicoll.CollectiveMismatch, match=f"{difference}="):
        call().wait()
