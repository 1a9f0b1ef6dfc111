"""Checking the arrays that a caller passes as `out`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arrays.adapters import ArrayLibrary, as_array, library_of
from mpicoll._arrays.lazy import wait_tensor
from mpicoll._model.pattern import Shape, Spec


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
        if any(not step and n > 1 and out.nbytes for n, step in zip(out.shape, steps, strict=True)):
            raise ValueError(f"{call}: {name} is a broadcast view, whose cells coincide; copy it")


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
