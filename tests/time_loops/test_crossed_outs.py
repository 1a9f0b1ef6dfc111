"""Long lists whose outputs lie over the inputs of other arrays."""

from unittest import mock

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("dtypes", [["f8"], ["f8", "i8"]], ids="+".join)
@pytest.mark.parametrize("count", [3, 40])
def test_outs_in_any_order_over_the_inputs(count, dtypes, rng, size):
    for axis in 0, 1:
        table = np.zeros((count, count, 50))
        slabs = list(np.moveaxis(table, axis, 0))
        kinds = [dtypes[index % len(dtypes)] for index in range(count)]
        inputs = [slab.view(kind) for slab, kind in zip(slabs, kinds, strict=True)]
        order = rng.permutation(count)
        outs = [slabs[at][::-1].view(kind) for at, kind in zip(order, kinds, strict=True)]
        for x in inputs:
            x[...] = rng.integers(100, size=x.shape)
        expected = [x * size for x in inputs]
        mpicoll.wait_tensors(mpicoll.all_reduce_coalesced(inputs, "sum", WORLD, out=outs))
        assert all(map(np.array_equal, outs, expected))


def test_the_columns_of_a_table_are_not_compared_in_pairs(size):
    table = np.arange(1200.0).reshape(4, 300)
    expected, columns = table * size, [*table.T, np.ones(4, np.int64)]
    with mock.patch.object(np, "shares_memory", wraps=np.shares_memory) as comparing:
        mpicoll.wait_tensors(mpicoll.all_reduce_coalesced(columns, "sum", WORLD, out=columns))
    assert comparing.call_count <= len(columns)
    assert (table == expected).all()
