"""Every kernel that mpicoll can ask for, with inputs and NumPy's answer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mpicoll._model.arithmetic import accumulation_dtype
from mpicoll.cuda import _kernels
from tests.support.arrays import FLOATS, HALVES, NUMBERS, REDUCIBLE, reduced, values


class Case(NamedTuple):
    name: str
    kernel: _kernels.Kernel
    arrays: tuple[np.ndarray, ...]  # the arguments after the target
    integers: tuple[int, ...]
    expected: np.ndarray


def _rows(rng: np.random.Generator, dtype: np.dtype) -> np.ndarray:
    rows = values(rng, (3, 24), dtype)
    if dtype in FLOATS:
        rows[:, :3] = np.where(np.eye(3), np.nan, 1)
        rows[:, 3:7] = [[np.inf, np.inf, 2048, 60000], [1, -np.inf, 1, 60000], [1, 1, 1, -60000]]
    return rows


def _fold(op: str, rows: np.ndarray, dtype: np.dtype, expected: np.ndarray) -> Case:
    kernel = _kernels.fold(op, rows.dtype, dtype)
    stride = rows[0].nbytes // np.dtype(kernel.arrays[1]).itemsize
    integers = (stride, len(rows), len(rows) if op == "avg" else 1)
    return Case(f"{op} of {rows.dtype} to {dtype}", kernel, (rows,), integers, expected)


def _conversions(half: np.dtype, every: int) -> Iterator[Case]:
    """Every so-manieth half, and the floats at and beside each midpoint between two halves."""
    edges = [0, 1, 0x3FF, 0x400, 0x7BFE, 0x7BFF, 0x7C00, 0x7C01, 0x7F7F, 0x7F80, 0x7F81, 0x8000]
    bits = np.union1d(np.arange(0, 0xFFFF, every), edges).astype(np.uint16)
    halves, wide = bits.view(half), np.dtype(np.float32)
    exact, above = halves.astype(wide), (bits + 1).view(half).astype(wide)
    yield Case(f"{half} widened", _kernels.widen(half), (halves,), (0, 1, 1), exact)
    middle = exact / 2 + above / 2
    limits = np.array([65519.996, 65520, 1e30, 3.39e38, 3.4e38, 1e-40, -1e-40], wide)
    floats = np.concatenate(
        [exact, middle, np.nextafter(middle, 0), np.nextafter(middle, middle * 2), limits]
    )
    yield _fold("sum", floats[None], half, floats.astype(half))


def _all_cases(every: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    for op, dtypes in REDUCIBLE.items():
        for dtype in dtypes:
            rows = _rows(rng, dtype)
            yield _fold(op, rows, dtype, reduced(op, rows))
            if dtype in HALVES and op not in ("min", "max"):  # these may travel as float32
                yield _fold(op, rows.astype(np.float32), dtype, reduced(op, rows))
    for dtype in FLOATS:
        zeros = np.array([[0.0, -0.0], [-0.0, 0.0]], dtype)
        yield _fold("min", zeros, dtype, np.array([-0.0, -0.0], dtype))
        yield _fold("max", zeros, dtype, np.array([0.0, 0.0], dtype))
    stray = np.array([[2, 4, 0], [4, 0, 0]], np.uint8).view(bool)
    yield _fold("band", stray, stray.dtype, np.array([True, False, False]))
    for half in HALVES:
        yield from _conversions(half, every)
    for dtype in NUMBERS:
        given, factors = _rows(rng, dtype)[0], values(rng, (24,), accumulation_dtype(dtype))
        for step, factor in enumerate((factors[:1], factors)):
            products = given.astype(factors.dtype) * factor
            kernel = _kernels.scale(dtype)
            yield Case(f"scaled {dtype}, step {step}", kernel, (given, factor), (step,), products)


def all_cases(every: int = 1) -> list[Case]:
    with np.errstate(all="ignore"):
        return list(_all_cases(every))


def arguments(case: Case) -> list[np.ndarray]:
    """A target and the other arrays, flat and of the kernel's dtypes."""
    arrays = (np.zeros_like(case.expected), *case.arrays)
    return [x.reshape(-1).view(name) for x, name in zip(arrays, case.kernel.arrays, strict=True)]


def is_right(case: Case, target: np.ndarray) -> bool:
    """The same bits as NumPy's answer, apart from which NaN it is."""
    got, expected = target.view(case.expected.dtype), case.expected
    if expected.dtype.kind == "c":
        return np.array_equal(got, expected, equal_nan=True)
    bits = f"u{expected.itemsize}"
    with np.errstate(all="ignore"):
        both_nan = (got != got) & (expected != expected)
    return bool(((got.view(bits) == expected.view(bits)) | both_nan).all())
