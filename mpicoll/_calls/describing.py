"""What the records of several collectives have in common."""

from __future__ import annotations

from typing import Any

from mpicoll._arguments import check_group_rank
from mpicoll._calls.reduce_op import check_reducible
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.lengths import all_equal
from mpicoll._model.pattern import Flow, Movement, Reduction, Shape, Spec, whole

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


def from_root(call: str, spec: Spec, group: ProcessGroup, src: int, agreed: str) -> Movement:
    check_group_rank(call, "src", src, group.size())
    receivers = range(group.size() if group.rank() == src else 0)
    return Movement(
        **common_fields(call, spec, group),
        agreed=f"src={src}, {agreed}",
        outputs=(spec,),
        flow=Flow.BROADCAST,
        sends={rank: [whole(spec.shape)] for rank in receivers},
        receives={src: [whole(spec.shape)]},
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
