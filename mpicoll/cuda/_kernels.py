"""The two Numba CUDA kernels, built for each op and dtype that a program uses.

Both work on flat arrays, with any number of threads.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import cuda

from mpicoll._model import arithmetic
from mpicoll.cuda._elements import combiner, divider, element


class Kernel(NamedTuple):
    """Not yet compiled. Its arguments are the arrays, and then the integers."""

    function: Callable[..., None]
    arrays: tuple[str, ...]  # their dtypes
    integers: int

    @property
    def signature(self) -> str:
        arguments = [f"{name}[::1]" for name in self.arrays] + ["int64"] * self.integers
        return f"void({', '.join(arguments)})"


def _on_device(*functions: Callable[..., Any]) -> list[Any]:
    return [cuda.jit(function, device=True) for function in functions]


def fold(op: str, wire: np.dtype[Any], result: np.dtype[Any]) -> Kernel:
    """Reduce `count` rows of `sources`, `stride` apart, in order. Then divide, and round once."""
    plain = arithmetic.simplify(op, wire)
    return _fold(*plain, plain.element if wire == result else result.name)


@functools.cache
def _fold(op: str, source_type: str, target_type: str) -> Kernel:
    source, result = element(source_type), element(target_type)
    widen, combine, divide, narrow = _on_device(
        source.widen, combiner(op, source.working), divider(source.working), result.narrow
    )

    def fold_rows(target: Any, sources: Any, stride: int, count: int, divisor: int) -> None:
        for index in range(cuda.grid(1), len(target), cuda.gridsize(1)):
            total = widen(sources[index])
            for row in range(1, count):
                total = combine(total, widen(sources[row * stride + index]))
            if divisor > 1:
                total = divide(total, divisor)
            target[index] = narrow(total)

    return Kernel(fold_rows, (result.stored, source.stored), 3)


def widen(dtype: np.dtype[Any]) -> Kernel:
    """A fold to be run on one row, which turns half precision into float32."""
    return fold("sum", dtype, arithmetic.accumulation_dtype(dtype))


def scale(dtype: np.dtype[Any]) -> Kernel:
    """Multiply by factors that lie `step` apart. They and the products are widened."""
    return _scale(*arithmetic.simplify("product", dtype))


@functools.cache
def _scale(op: str, source_type: str) -> Kernel:
    source = element(source_type)
    widen, widen_factor, multiply = _on_device(
        source.widen,
        element(source_type if source.stored == source.working else source.working).widen,
        combiner(op, source.working),
    )

    def scale_values(target: Any, values: Any, factors: Any, step: int) -> None:
        for index in range(cuda.grid(1), len(target), cuda.gridsize(1)):
            target[index] = multiply(widen(values[index]), widen_factor(factors[index * step]))

    return Kernel(scale_values, (source.working, source.stored, source.working), 1)
