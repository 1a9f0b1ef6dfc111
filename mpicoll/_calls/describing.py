"""What the records of several collectives have in common."""

from __future__ import annotations

from typing import Any

from mpicoll._calls.reduce_op import check_reducible
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.lengths import all_equal
from mpicoll._model.pattern import Reduction, Shape, Spec

Lengths = tuple[int, ...] | None


def common_fields(name: str, spec: Spec, group: ProcessGroup) -> dict[str, Any]:
    """What every describe function passes on to its Pattern."""
    return {"name": name, "rank": group.rank(), "size": group.size(), "inputs": (spec,)}


def reduction(
    call: str, spec: Spec, group: ProcessGroup, op: str, *arguments: str, **fields: Any
) -> Reduction:
    check_reducible(call, op, spec.dtype)
    agreed = ", ".join((op, *arguments, str(spec)))
    return Reduction(
        **common_fields(call, spec, group), agreed=agreed, op=op, dtype=spec.dtype, **fields
    )


def if_uneven(lengths: tuple[int, ...]) -> list[str]:
    return [] if all_equal(lengths) else [f"sizes={list(lengths)}"]


def as_written(*arguments: Any) -> tuple[Any, ...]:
    """The `check` of a collective whose arguments are mpicoll's own."""
    return arguments


# Result shapes


def same_shape(shape: Shape, *_: Any) -> Shape:
    return shape


def piece_shape(shape: Shape, rank: int, size: int, dim: int, sizes: Lengths) -> Shape:
    return _resized(shape, dim, shape[dim] // size if sizes is None else sizes[rank])


def joined_shape(shape: Shape, rank: int, size: int, dim: int, sizes: Lengths) -> Shape:
    shape = shape or (1,)
    return _resized(shape, dim, shape[dim] * size if sizes is None else sum(sizes))


def _resized(shape: Shape, dim: int, length: int) -> Shape:
    lengths = list(shape)
    lengths[dim] = length
    return tuple(lengths)
