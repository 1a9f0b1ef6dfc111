"""A plan chooses its kind of store by the clock, so each kind must give the same result."""

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD
from mpicoll._native.layout import CACHED, PREFETCHED, STREAMED
from mpicoll._tuning import PAIRED_COPY_BYTES, TIMED_CAPTURE_BYTES

pytestmark = [pytest.mark.mpi, pytest.mark.one_node, pytest.mark.ranks(2, 3)]

CALLS = {
    "sum": (lambda x: mpicoll.all_reduce(x, "sum", WORLD), lambda xs, rank: sum(xs)),
    "gather": (lambda x: mpicoll.all_gather_single(x, 0, WORLD), lambda xs, rank: np.hstack(xs)),
    "permute": (
        lambda x: mpicoll.permute_tensor(x, [*range(1, WORLD.size()), 0], WORLD),
        lambda xs, rank: xs[rank - 1],
    ),
}


@pytest.mark.parametrize("nbytes", [TIMED_CAPTURE_BYTES, PAIRED_COPY_BYTES, 3 * PAIRED_COPY_BYTES])
@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_store_gives_the_same_result(name, nbytes, rank, size):
    call, definition = CALLS[name]
    for length in (nbytes // 8, nbytes // 8 + 3):  # which ends within a cache line
        call(np.zeros(length)).wait()
        plan = WORLD._channel.history[-1].plan
        for step, kind in enumerate((STREAMED, PREFETCHED, CACHED) * 3):
            xs = [np.arange(length) + 1000.0 * step + own for own in range(size)]
            plan.stores = kind
            np.testing.assert_array_equal(call(xs[rank]).wait(), definition(xs, rank))
            assert WORLD._channel.history[-1].payload_stores == kind
