"""The geometry of a BoxMap, which needs no communication.

A box is an int64 array of shape (2, ndim): its first cell, and the cell beyond its last. The boxes
of all ranks are stacked in rank order.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arguments import integer
from mpicoll._model.pattern import Shape
from mpicoll._model.quoting import shown

_CALL = "BoxMap"
_MOST_DIMENSIONS = 64  # NumPy's limit
_MOST_CELLS = 2**47  # all that a process can address, so that counts of cells fit into an int64

Slices = tuple[slice, ...]


def checked_slices(name: str, given: Any) -> Slices | None:
    """With a start and a stop that are Python's integers, and no step."""
    if given is None:
        return None
    listed = (given,) if isinstance(given, slice) else given
    if not isinstance(listed, tuple | list) or not 0 < len(listed) <= _MOST_DIMENSIONS:
        raise TypeError(
            f"{_CALL}: {name}={shown(given)} must be a tuple with a slice for each axis, "
            "such as np.s_[0:4, 2:6] or mesh.block(shape), or None for nothing"
        )
    slices = tuple(_checked_slice(f"{name}[{axis}]", x) for axis, x in enumerate(listed))
    if math.prod(x.stop - x.start for x in slices) > _MOST_CELLS:
        raise ValueError(f"{_CALL}: {name}={shown(given)} must have at most 2**47 cells")
    return slices


def _checked_slice(name: str, given: Any) -> slice:
    subject = f"{_CALL}: {name}={shown(given)}"
    if not isinstance(given, slice):
        raise TypeError(f"{subject} must be a slice; write start:stop, or i : i + 1 for one index")
    if given.step is not None and integer(_CALL, f"{name}.step", given.step) != 1:
        raise ValueError(f"{subject} has a step; a box has no gaps, so thin out the array itself")
    if given.stop is None:
        raise ValueError(f"{subject} has no stop; the array's length is not known, so write 0:n")
    start = 0 if given.start is None else integer(_CALL, f"{name}.start", given.start)
    stop = integer(_CALL, f"{name}.stop", given.stop)
    if min(start, stop) < 0:
        raise ValueError(
            f"{subject} has a negative bound; count from the start of the whole array, "
            "and end an overlap at its edge, as in max(start - 1, 0)"
        )
    if max(start, stop) >= 2**63:
        raise ValueError(f"{subject} must have bounds below 2**63")
    return slice(start, max(start, stop))


def as_box(slices: Slices | None, ndim: int) -> np.ndarray:
    if slices is None:
        return np.zeros((2, ndim), np.int64)
    return np.array([[x.start for x in slices], [x.stop for x in slices]], np.int64)


def shape_of(box: np.ndarray) -> Shape:
    return tuple((box[1] - box[0]).tolist())


def text_of(box: np.ndarray) -> str:
    return f"[{', '.join(f'{start}:{stop}' for start, stop in box.T.tolist())}]"


class Overlaps(NamedTuple):
    """The ranks whose boxes share cells with one box, and those cells."""

    ranks: np.ndarray
    boxes: np.ndarray

    @classmethod
    def between(cls, box: np.ndarray, others: np.ndarray) -> Overlaps:
        starts, stops = np.maximum(others[:, 0], box[0]), np.minimum(others[:, 1], box[1])
        ranks = np.flatnonzero((starts < stops).all(axis=1))
        return cls(ranks, np.stack([starts[ranks], stops[ranks]], axis=1))

    @property
    def cells(self) -> int:
        return int((self.boxes[:, 1] - self.boxes[:, 0]).prod(axis=1).sum())


def other_holders(rank: int, held: np.ndarray) -> Overlaps:
    """The other ranks that hold cells of this one."""
    ranks, boxes = Overlaps.between(held[rank], held)
    return Overlaps(ranks[ranks != rank], boxes[ranks != rank])


def is_covered(box: np.ndarray, held: np.ndarray) -> bool:
    """The held boxes must be disjoint."""
    return Overlaps.between(box, held).cells == math.prod(shape_of(box))


def gap_in(box: np.ndarray, held: np.ndarray) -> np.ndarray:
    """Of a box that is not covered, a part in which no cell is held."""
    parts = Overlaps.between(box, held)
    # Halve the box at the faces of what is held, and keep a half that still lacks cells.
    while parts.ranks.size:
        is_inside = parts.boxes != box
        axis = int(is_inside.any(axis=(0, 1)).argmax())
        faces = np.sort(parts.boxes[..., axis][is_inside[..., axis]])
        lower, upper = box.copy(), box.copy()
        lower[1, axis] = upper[0, axis] = faces[len(faces) // 2]
        box = upper if is_covered(lower, parts.boxes) else lower
        parts = Overlaps.between(box, parts.boxes)
    return box
