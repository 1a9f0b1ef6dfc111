"""Checking the arrays that a caller passes as `out`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from mpicoll._arrays.adapters import ArrayLibrary, as_array, library_of
from mpicoll._arrays.lazy import wait_tensor
from mpicoll._model.lengths import any_of, current
from mpicoll._model.pattern import Shape, Spec
from mpicoll._transports.placement import is_packed


def listed(call: str, out: Any, is_list: bool) -> list[Any]:
    """The arrays in `out`. A lazy result is awaited."""
    outs = out if is_list and isinstance(out, list | tuple) else [out]
    arrays = list(map(wait_tensor, outs))
    if len(set(map(id, arrays))) < len(arrays):
        raise ValueError(f"{call}: out lists an array twice; give each result an array of its own")
    return arrays


def writable(call: str, outs: Sequence[Any], library: ArrayLibrary | None) -> list[np.ndarray]:
    """Their memory. `library` is that of the inputs."""
    views = []
    for index, out in enumerate(outs):
        name = _name(index, len(outs))
        if library_of(out) is not library or not (library or isinstance(out, np.ndarray)):
            raise TypeError(
                f"{call}: {name} is a {type(out).__module__}.{type(out).__name__}, but must be "
                "an array of the input's library; for a number, pass np.empty(())"
            )
        view = library.writable(call, out, name) if library else as_array(call, out, name)[0]
        if not view.flags.writeable:
            raise ValueError(f"{call}: {name} is read-only; pass an array that may be written")
        views.append(view)
    return views


def check_fit(
    call: str, results: Sequence[Spec], outs: Sequence[Spec], strides: Sequence[Shape]
) -> None:
    if len(outs) != len(results):
        raise ValueError(
            f"{call}: out has {len(outs)} arrays, but must list one for each of the "
            f"{len(results)} results"
        )
    for index, (result, out, steps) in enumerate(zip(results, outs, strides, strict=True)):
        name = _name(index, len(outs))
        if out.dtype != result.dtype:
            raise wrong_dtype(call, name, out.dtype, result.dtype)
        if out.shape != result.shape:
            raise ValueError(
                f"{call}: {name} has shape {out.shape}, but must have the result's, {result.shape}"
                + "; a rank that gets no result may pass out=None" * (result.shape == (0,))
            )
        if not _is_nested(out, steps) and _overlaps_itself(out, steps):
            raise ValueError(
                f"{call}: {name} is a view whose cells coincide, as a broadcast or sliding "
                "windows do; copy it"
            )


def _is_nested(array: Spec, strides: Shape) -> bool:
    """Whether each axis steps past all finer ones, as after any slicing."""
    if is_packed(array.shape, strides, array.dtype.itemsize):
        return True
    # Any order and signs that pass are a proof, so this call's may be tried for all.
    axes = sorted(zip(strides, array.shape, strict=True), key=lambda axis: abs(current(axis[0])))
    span, falls_short = array.dtype.itemsize, []
    for stride, length in axes:
        step = stride if current(stride) >= 0 else -stride
        falls_short.append((length > 1) * (step < span))
        span += (length - 1) * step
    return not any_of(falls_short)


def _overlaps_itself(array: Spec, strides: Shape) -> bool:
    if not array.nbytes:
        return False
    # Only addresses are compared, so this view needs no memory.
    cell = np.empty(1, f"V{array.dtype.itemsize}")
    view = as_strided(cell, [*map(int, array.shape)], [*map(int, strides)], writeable=False)
    # Two cells first differ in some axis, and may both be shifted to its start.
    tails = (view[(0,) * axis] for axis in range(view.ndim))
    return any(np.shares_memory(tail[:1], tail[1:]) for tail in tails)


def wrong_dtype(call: str, name: str, given: np.dtype[Any], wanted: np.dtype[Any]) -> TypeError:
    return TypeError(f"{call}: {name} has dtype {given}, but must have the result's, {wanted}")


def refuse_with(call: str, option: str, out: Any) -> None:
    if out is not None:
        raise ValueError(
            f"{call}: {option} goes with neither out= nor bind, since the call itself must make "
            "the result; leave one of them out"
        )


def _name(index: int, count: int) -> str:
    return f"out[{index}]" if count > 1 else "out"
