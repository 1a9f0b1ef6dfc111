import numpy as np
import pytest

import mpicoll
from tests.support import arrays
from tests.support.arrays import assert_same

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("op", ["min", "max"])
def test_it_equals_argmin_and_argmax_in_index_order(op, rng, rank, size, config):
    for dtype in (*arrays.REDUCIBLE[op], np.dtype(">f4")):
        for shape in ((), (0,), (5, 3), (2000,)):
            values = arrays.values(rng, (size, *shape), dtype)
            if dtype in arrays.FLOATS:
                odd = rng.random(values.shape) < 0.2
                values[odd] = rng.choice([np.nan, np.inf, -np.inf, -0.0], odd.sum())
            indices = arrays.values(rng, values.shape, np.int64)
            value, index = mpicoll.all_reduce_loc(
                values[rank, ...], indices[rank], op, mpicoll.WORLD, config=config
            )
            order = np.argsort(indices, axis=0)
            values, indices = (np.take_along_axis(x, order, 0) for x in (values, indices))
            comparable = values.astype(np.float32) if dtype == arrays.BFLOAT16 else values
            first = getattr(np, f"arg{op}")(comparable, axis=0, keepdims=True)
            assert_same(index, np.take_along_axis(indices, first, 0)[0, ...])
            assert_same(value, np.take_along_axis(values, first, 0)[0, ...])
