"""Checks shared by the public functions. Each error names the call, the argument and the fix."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping, Set
from typing import Any

from mpicoll import _mpi
from mpicoll._model.lengths import Length, any_of
from mpicoll._model.pattern import Pattern
from mpicoll._model.quoting import shown

# The limits that docs/api.md states.
MOST_ENTRIES = 2**16  # of a list, unless the world has more ranks
_MOST_BITS = 128
_MOST_BYTES = 2**47  # all that a process can address
_LONGEST = 2**47


def integer(call: str, name: str, value: Any) -> int:
    if type(value) is Length:
        return value  # type: ignore[return-value]
    number = value if type(value) is int else _index(call, name, value)
    check_width(call, name, number)
    return number


def check_width(call: str, name: str, number: int) -> None:
    if abs(number) >= 2**_MOST_BITS:
        raise ValueError(f"{call}: {name}={shown(number)} must fit into {_MOST_BITS} bits")


def _index(call: str, name: str, value: Any) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"{call}: {name}={shown(value)} must be an integer")


def most_entries() -> int:
    return max(MOST_ENTRIES, _mpi.MPI.COMM_WORLD.size if _mpi.is_running() else 0)


def is_too_long(count: int) -> bool:
    return count > MOST_ENTRIES and count > most_entries()


def entries_in(shape: tuple[int, ...]) -> int:
    """In the nested lists of an array, which has many even if its last axis is empty."""
    return math.prod([n or 1 for n in shape])


def entries(call: str, name: str, values: Any) -> list[Any] | tuple[Any, ...]:
    """Those of a list, an array or any iterable. An endless one is refused at once."""
    if hasattr(values, "tolist"):
        count = entries_in(getattr(values, "shape", ()))
        listed = () if is_too_long(count) else list(values.tolist())
    else:
        is_list = isinstance(values, list | tuple)
        listed = values if is_list else list(itertools.islice(values, most_entries() + 1))
        count = len(listed)
    if is_too_long(count):
        raise ValueError(
            f"{call}: {name}={shown(values)} is too long; "
            f"a list may have at most {most_entries()} entries"
        )
    return listed


def integers(call: str, name: str, values: Any) -> tuple[int, ...]:
    try:
        if not isinstance(values, str | bytes | Mapping | Set):
            return tuple([integer(call, name, value) for value in entries(call, name, values)])
    except TypeError:
        pass
    raise TypeError(f"{call}: {name}={shown(values)} must be a list of integers")


def flag(call: str, name: str, value: Any) -> bool:
    if getattr(value, "ndim", 0) or value not in (True, False):
        raise TypeError(f"{call}: {name}={shown(value)} must be True or False")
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
            f"{call}: {name}={shown(list(lengths))} must give a length of 0 or more "
            f"for each of the group's {size} ranks"
        )
    # No plan with operands serves lengths near this, so the check need not join its formulas.
    if any(_at_present(length) > _LONGEST for length in lengths):
        raise ValueError(
            f"{call}: {name}={shown(list(lengths))} must give lengths of at most 2**47"
        )


def _at_present(length: Any) -> int:
    value: int = length.formulas.values[length.index] if type(length) is Length else length
    return value


def check_result(call: str, pattern: Pattern) -> None:
    """One that could never be allocated is refused before anything overflows."""
    for result in pattern.outputs:
        if math.prod(map(_at_present, result.shape)) * result.dtype.itemsize > _MOST_BYTES:
            raise ValueError(
                f"{call}: the result would have {result}, which is over 128 TiB; "
                "check the input's shape and any list of lengths"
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
            f"{call}: {name}={shown(list(lengths))} adds up to {sum(lengths)}, but must add up "
            f"to {shape[axis]}, the length of dimension {axis} of the input"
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
            f"{call}: {name}={shown(list(lengths))} expects a length of {lengths[rank]} from "
            f"this rank (group rank {rank}), but it contributes {own}; make the two equal"
        )
    return lengths


def broadcasts_to(small: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    pairs = zip(small[::-1], shape[::-1], strict=False)
    return len(small) <= len(shape) and all(k == n or k == 1 for k, n in pairs)
