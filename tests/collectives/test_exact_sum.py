import math
import sys

import numpy as np
import pytest

import mpicoll
from tests.support import arrays

pytestmark = pytest.mark.mpi

LARGEST, TINY, INF, NAN = sys.float_info.max, 5e-324, math.inf, math.nan


def exact_sum(everything, rank, size, config):
    own = np.array_split(np.asarray(everything), size)[rank]
    total = mpicoll.exact_sum(own, mpicoll.WORLD, config=config)
    assert (total.shape, total.dtype) == ((), np.float64)
    return float(total)


@pytest.mark.parametrize(
    ("terms", "total"),
    [
        ([1e16, 1, -1e16, 1], 2.0),
        ([], 0.0),
        ([TINY] * 7, 7 * TINY),
        ([1.0, TINY, -1.0], TINY),
        ([2.0**53, 1.0], 2.0**53),  # a tie goes to even
        ([2.0**53, 1.0, TINY], 2.0**53 + 2),
        ([LARGEST] * 3000 + [-LARGEST] * 2999, LARGEST),
        ([LARGEST, LARGEST], INF),
        ([-LARGEST, -LARGEST, 1.0], -INF),
        ([1.0, INF, -LARGEST], INF),
        ([-INF, 1.0], -INF),
        ([INF, 1.0, -INF], NAN),
        ([INF, NAN], NAN),
    ],
    ids=range(13),
)
def test_hard_sums(terms, total, rank, size, config):
    assert repr(exact_sum(terms, rank, size, config)) == repr(total)


@pytest.mark.parametrize("spread", [0, 10, 51, 53, 300, 1000])
def test_it_equals_fsum(spread, rng, rank, size, config):
    """Blocks of similar magnitudes take a vectorised path, whose limit is 52 binary digits."""
    for centre in (0, 1005 - spread, spread - 1074, spread - 1000):
        count = rng.integers(1, 9000)
        exponents = centre - rng.integers(0, spread + 1, count)
        terms = np.ldexp(rng.uniform(1, 2, count) * rng.choice([-1, 0, 1, 1], count), exponents)
        for everything in (terms, np.concatenate([terms, -terms[count // 50 :]])):
            assert exact_sum(everything, rank, size, config) == math.fsum(everything)


def test_other_dtypes_and_layouts(rng, rank, size):
    for dtype in (arrays.BOOL, *arrays.INTEGERS, *arrays.FLOATS, np.dtype(">f8")):
        inputs = arrays.for_each_rank(rng, size, (3, 20_000), dtype)
        own = arrays.in_some_layout(rng, inputs[rank], rank)
        if dtype.kind in "iu":  # which are not rounded before they are added
            expected = float(sum(np.ravel(inputs).tolist()))
        else:
            expected = math.fsum(np.ravel(inputs).astype(np.float64).tolist())
        assert mpicoll.exact_sum(own, mpicoll.WORLD) == expected


@pytest.mark.parametrize("dtype", ["f8", "f4", "c16", "c8", ">f8"])
def test_along_axes(dtype, rng, rank, size, config):
    for shape, axis in (
        ((4, 3, 2), 0),
        ((3, 1500), -1),
        ((30, 2, 41), (2, 0)),
        ((0, 2), 0),
        ((5, 2), None),
    ):
        parts = rng.standard_normal((2, size, *shape)) * 10.0 ** rng.integers(-20, 20, shape)
        inputs = (parts[0] + 1j * parts[1] if "c" in dtype else parts[0]).astype(dtype)
        summed = [0, *(1 + np.arange(len(shape))[np.s_[:] if axis is None else np.ravel(axis)])]
        lines = np.moveaxis(inputs, summed, range(len(summed)))
        kept = lines.shape[len(summed) :]
        lines = lines.reshape(math.prod(lines.shape[: len(summed)]), math.prod(kept)).T
        sums = np.array([complex(math.fsum(x.real), math.fsum(x.imag)) for x in lines]).reshape(
            kept
        )
        own = arrays.in_some_layout(rng, inputs[rank], rank)
        result = mpicoll.exact_sum(own, mpicoll.WORLD, axis=axis, config=config)
        arrays.assert_same(result, sums if "c" in dtype else sums.real)
    with pytest.raises(ValueError, match="names an axis twice"):
        mpicoll.exact_sum(own, mpicoll.WORLD, axis=(0, -2))
