"""Conversions for every 16-bit value, and for the float32 values around each rounding point."""

import numpy as np
import pytest

from mpicoll._native.layout import Words
from mpicoll._native.loader import load
from tests.support.arrays import BFLOAT16, assert_same

ELEMENTS = [("float16", np.float16), ("portable_float16", np.float16), ("bfloat16", BFLOAT16)]


def every_value(dtype):
    return np.arange(2**16, dtype=np.uint16).view(dtype)


@pytest.mark.parametrize(("element", "dtype"), ELEMENTS)
@np.errstate(invalid="ignore")
def test_widening(element, dtype):
    halves, wide = every_value(dtype), np.empty(2**16, np.float32)
    load("reduce.convert", element).call(wide.ctypes.data, halves.ctypes.data, 2, 2**16, 0, 0)
    assert_same(wide, halves.astype(np.float32))


@pytest.mark.parametrize(("element", "dtype"), ELEMENTS)
@np.errstate(all="ignore")
def test_narrowing(element, dtype):
    exact = every_value(dtype).astype(np.float64)
    ties = ((exact[1:] + exact[:-1]) / 2).astype(np.float32)
    extremes = np.float32([65519, 65520, 3.39e38, 3.4e38, 1e-45, -1e30])
    wide = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), extremes])
    halves, sources = np.empty(len(wide), dtype), Words([wide.ctypes.data])
    narrow = load("reduce.fold", "sum", "float32", element).call
    narrow(halves.ctypes.data, sources.address, 1, wide.nbytes, 1, 0)
    assert_same(halves, wide.astype(dtype))
