"""Arrays of the other byte order, which travel as converted copies."""

from __future__ import annotations

import functools

import numpy as np

from mpicoll._arrays.lazy import Afterwards, AsyncCollectiveTensor, LazyOut, lazy_result
from mpicoll._model.dtypes import is_native


def native(array: np.ndarray) -> np.ndarray:
    return array if is_native(array.dtype) else array.astype(array.dtype.newbyteorder("="))


def in_dtype_of(result: AsyncCollectiveTensor, array: np.ndarray) -> AsyncCollectiveTensor:
    if is_native(array.dtype):
        if array.dtype.metadata and result.dtype is not array.dtype:  # products have none
            result._array = result._array.view(array.dtype)
        return result
    converted = np.empty(result.shape, array.dtype)
    return lazy_result(converted, Afterwards(result, functools.partial(np.copyto, converted)))


def copied_to(
    result: AsyncCollectiveTensor, out: np.ndarray, before: np.ndarray
) -> AsyncCollectiveTensor:
    """Only the cells that differ from `before` are written: the others are still the caller's."""

    def copy_changes(values: np.ndarray) -> None:
        raw = f"V{values.itemsize}"
        np.copyto(out, values, where=values.view(raw) != before.view(raw))

    return lazy_result(out, Afterwards(result, copy_changes), LazyOut)
