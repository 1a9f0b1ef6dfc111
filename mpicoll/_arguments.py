"""Checks shared by the public functions. Each error names the call, the argument and the fix."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Set
from typing import Any

from mpicoll._model.lengths import Length, any_of


def integer(call: str, name: str, value: Any) -> int:
    if type(value) is int or type(value) is Length:
        return value  # type: ignore[return-value]
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{call}: {name}={value!r} must be an integer")


def integers(call: str, name: str, values: Any) -> tuple[int, ...]:
    try:
        if not isinstance(values, str | bytes | Mapping | Set):
            listed = values.tolist() if hasattr(values, "tolist") else values
            return tuple([integer(call, name, value) for value in listed])
    except TypeError:
        pass
    raise TypeError(f"{call}: {name}={values!r} must be a list of integers")


def flag(call: str, name: str, value: Any) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise TypeError(f"{call}: {name}={value!r} must be True or False")
    return bool(value)


def optional_integers(call: str, name: str, values: Any) -> tuple[int, ...] | None:
    return None if values is None else integers(call, name, values)


def axis_of(call: str, name: str, dim: int, shape: tuple[int, ...]) -> int:
    if not shape:
        raise IndexError(f"{call}: a 0-d input has no dimension {name}={dim}; reshape it to (1,)")
    if not -len(shape) <= dim < len(shape):
        raise IndexError(
            f"{call}: {name}={dim} is out of range for an input of shape {shape}; "
            f"use {-len(shape)} to {len(shape) - 1}"
        )
    return dim % len(shape)


def check_group_rank(call: str, name: str, rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise ValueError(f"{call}: {name}={rank} must be a rank within the group, 0 to {size - 1}")


def check_lengths(call: str, name: str, lengths: tuple[int, ...], size: int) -> None:
    if len(lengths) != size or any_of(length < 0 for length in lengths):
        raise ValueError(
            f"{call}: {name}={list(lengths)} must give a length of 0 or more "
            f"for each of the group's {size} ranks"
        )


def split_lengths(
    call: str,
    name: str,
    lengths: tuple[int, ...] | None,
    shape: tuple[int, ...],
    axis: int,
    size: int,
) -> tuple[int, ...]:
    """How a dimension of the input is cut among the ranks: as listed, or else evenly."""
    if lengths is None:
        if shape[axis] % size:
            raise ValueError(
                f"{call}: dimension {axis} of the input has length {shape[axis]}, which {size} "
                f"ranks cannot share evenly; give each rank's length as {name}"
            )
        return (shape[axis] // size,) * size
    check_lengths(call, name, lengths, size)
    if sum(lengths) != shape[axis]:
        raise ValueError(
            f"{call}: {name}={list(lengths)} adds up to {sum(lengths)}, but must add up to "
            f"{shape[axis]}, the length of dimension {axis} of the input"
        )
    return lengths


def joined_lengths(
    call: str, name: str, lengths: tuple[int, ...] | None, own: int, rank: int, size: int
) -> tuple[int, ...]:
    """The length that each rank contributes: as listed, or else the same as this rank."""
    if lengths is None:
        return (own,) * size
    check_lengths(call, name, lengths, size)
    if lengths[rank] != own:
        raise ValueError(
            f"{call}: {name}={list(lengths)} expects a length of {lengths[rank]} from this rank "
            f"(group rank {rank}), but it contributes {own}; make the two equal"
        )
    return lengths


def broadcasts_to(small: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    pairs = zip(small[::-1], shape[::-1], strict=False)
    return len(small) <= len(shape) and all(k == n or k == 1 for k, n in pairs)
