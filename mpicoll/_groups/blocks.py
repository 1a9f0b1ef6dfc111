"""A rank's block of an array that a mesh splits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mpicoll._arguments import integer, integers
from mpicoll._model.quoting import shown

_CALL = "block"


def block_of(
    shape: Any, axes: Any, ndim: int, block_slice: Callable[[int, int], slice]
) -> tuple[slice, ...]:
    """`ndim` and `block_slice` are the mesh's."""
    lengths = _one_or_several("shape", shape)
    split = tuple(range(ndim)) if axes is None else _one_or_several("axes", axes)
    if len(lengths) < ndim or min(lengths) < 0:
        raise ValueError(
            f"{_CALL}: shape={shown(shape)} must hold lengths of 0 or more, and at least one for "
            f"each of the mesh's {ndim} dimensions"
        )
    if len(split) != ndim:
        raise ValueError(
            f"{_CALL}: axes={shown(axes)} must give an array axis for each of the mesh's "
            f"{ndim} dimensions"
        )
    if not all(-len(lengths) <= axis < len(lengths) for axis in split):
        raise IndexError(
            f"{_CALL}: axes={shown(axes)} is out of range for shape={shown(shape)}; "
            f"use {-len(lengths)} to {len(lengths) - 1}"
        )
    if len({axis % len(lengths) for axis in split}) < ndim:
        raise ValueError(
            f"{_CALL}: axes={shown(axes)} names an axis twice; each mesh dimension splits its own"
        )
    slices = [slice(0, length) for length in lengths]
    for dim, axis in enumerate(split):
        slices[axis] = block_slice(lengths[axis], dim)
    return tuple(slices)


def _one_or_several(name: str, value: Any) -> tuple[int, ...]:
    return integers(_CALL, name, value) if np.iterable(value) else (integer(_CALL, name, value),)
