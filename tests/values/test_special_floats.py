"""The signs of zeros in min and max, and NaN as a fill."""

import ml_dtypes
import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, _tuning
from mpicoll._engine import plan_cache

pytestmark = pytest.mark.mpi


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
@pytest.mark.parametrize("repeats", [1, 5000])
@pytest.mark.parametrize("op", ["min", "max"])
def test_minus_zero_lies_below_zero(op, repeats, dtype, rank, size, config):
    is_negative = np.tile(np.arange(2**size) >> np.arange(size)[:, None] & 1, repeats) == 1
    own = np.where(is_negative[rank], -0.0, 0.0).astype(dtype)
    combined = np.any if op == "min" else np.all
    for got, expected in (
        (mpicoll.all_reduce(own, op, WORLD, config=config), is_negative),
        (mpicoll.scan(own, op, WORLD, config=config), is_negative[: rank + 1]),
    ):
        np.testing.assert_array_equal(np.signbit(got.astype(float)), combined(expected, axis=0))


def batched(x, fill):
    with mpicoll.batch():
        results = [mpicoll.shift(x, 1, WORLD, fill=fill) for _ in range(2)]
    return results[0]


FILLED = {
    "shift": lambda x, fill: mpicoll.shift(x, 1, WORLD, fill=fill),
    "list": lambda x, fill: mpicoll.shift(x.tolist(), 1, WORLD, fill=fill),
    "other byte order": lambda x, fill: mpicoll.shift(x.astype(">f8"), 1, WORLD, fill=fill),
    "batch": batched,
    "halo": lambda x, fill: mpicoll.halo_exchange(
        x, 1, mpicoll.init_device_mesh("cpu", (-1,)), fill=fill
    ),
}


@pytest.mark.parametrize("kind", [float, np.float32, lambda text: np.array(float(text))])
@pytest.mark.parametrize("name", FILLED)
def test_a_fill_of_nan_finds_its_plan_again(name, kind, rank, monkeypatch):
    fills = [kind("nan") for _ in range(_tuning.FIXED_VARIANTS + 3)]  # each unequal to the others
    FILLED[name](np.ones(2), fills.pop()).wait()
    added = []
    monkeypatch.setattr(plan_cache, "_make_room", lambda: added.append(name))
    for fill in fills:
        assert np.isnan(FILLED[name](np.ones(2), fill)[0]) == (rank == 0)
    assert not added
