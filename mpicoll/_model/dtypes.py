"""What a dtype says about its bytes, apart from how it was spelt."""

from __future__ import annotations

from typing import Any

import numpy as np


def is_native(dtype: np.dtype[Any]) -> bool:
    """`dtype.isnative` overlooks a record's sub-array fields."""
    return dtype.isnative and (dtype.names is None or dtype == dtype.newbyteorder("="))


def dtype_text(dtype: Any) -> str:
    """Equal for dtypes that NumPy holds equal, where `str` shows `align=True` and `np.record`."""
    return str(_respelt(dtype) if isinstance(dtype, np.dtype) else dtype)


def _respelt(dtype: np.dtype[Any]) -> np.dtype[Any]:
    if dtype.subdtype:
        return np.dtype((_respelt(dtype.base), dtype.shape))
    if dtype.names is None or dtype.fields is None:
        return dtype
    if dtype.kind != "V":  # a number whose parts have names
        return np.dtype(dtype.str)
    fields: list[Any] = [dtype.fields[name] for name in dtype.names]
    layout: Any = {
        "names": [str(name) for name in dtype.names],
        "formats": [_respelt(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "titles": [field[2] if field[2:] else None for field in fields],
        "itemsize": dtype.itemsize,
    }
    respelt: np.dtype[Any] = np.dtype(layout)
    return respelt
