"""Joining the ranks' arrays on every rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from mpicoll._arguments import axis_of, integer, joined_lengths, optional_integers
from mpicoll._arrays.adapters import array_list
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Arguments, Coalesced, Collective, Inputs
from mpicoll._calls.describing import Lengths, common_fields, joined_shape
from mpicoll._collectives.size_round import with_found_sizes
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.lengths import all_equal
from mpicoll._model.pattern import Flow, Movement, Shape, Spec, cut, whole, with_entry

Sizes = Sequence[int] | Literal["auto"] | None
_CALL = "all_gather_single"


def all_gather_single(
    self: Any,
    gather_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Sizes = None,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """Join the ranks' arrays along `gather_dim`, on every rank. A 0-d input counts as shape (1,).

    The arrays have equal shapes, unless `sizes` lists each rank's length along the dimension.
    `sizes="auto"` finds those lengths out, for which the call waits for its peers.

    >>> all_gather_single(np.full(rank + 1, rank), 0, WORLD, sizes="auto").tolist()
    [0, 1, 1]
    """
    if isinstance(sizes, str):
        return with_found_sizes(ALL_GATHER, self, out, group, tag, config, sizes, gather_dim)
    return entry.launch(ALL_GATHER, self, out, group, tag, config, gather_dim, sizes)


def all_gather_single_coalesced(
    self: Sequence[Any],
    group: GroupLike,
    tag: str = "",
    *,
    out: Any = None,
    config: Config | None = None,
) -> list[Any]:
    """`all_gather_single` of each array along dimension 0, as one operation for each dtype.

    >>> [x.tolist() for x in all_gather_single_coalesced([[rank], [[5, 6]]], WORLD)]
    [[0, 1], [[5, 6], [5, 6]]]
    """
    arrays = Inputs(array_list(_COALESCED.name, "self", self))
    results: list[Any] = entry.launch(_COALESCED, arrays, out, group, tag, config)
    return results


def _check(dim: Any, sizes: Any) -> Arguments:
    return integer(_CALL, "gather_dim", dim), optional_integers(_CALL, "sizes", sizes)


def describe(
    spec: Spec, group: ProcessGroup, dim: int, sizes: Lengths, call: str = _CALL
) -> Movement:
    shape = spec.shape or (1,)
    axis = axis_of(call, "gather_dim", dim, shape)
    lengths = joined_lengths(call, "sizes", sizes, shape[axis], group.rank(), group.size())
    joined, even = with_entry(shape, axis, sum(lengths)), all_equal(lengths)
    own = Spec(shape, spec.dtype)
    layout = str(own) if even else f"sizes={list(lengths)}, {own.text(axis)}"
    return Movement(
        **common_fields(call, spec, group),
        agreed=f"gather_dim={axis}, {layout}",
        outputs=(Spec(joined, spec.dtype),),
        uniform=even,
        flow=Flow.ALL_GATHER,
        sends={rank: [whole(spec.shape)] for rank in range(group.size())},
        receives={rank: [box] for rank, box in enumerate(cut(joined, axis, lengths))},
    )


def _adjoint(shape: Shape, rank: int, size: int, dim: int, sizes: Lengths) -> Adjoint:
    joined = joined_shape(shape, rank, size, dim, sizes)
    return Adjoint("reduce_scatter_single", ("sum", dim, sizes), joined)


ALL_GATHER = Collective(_CALL, _check, describe, joined_shape, _adjoint)
_COALESCED = Coalesced(f"{_CALL}_coalesced", ALL_GATHER, lambda count: [(0, None)] * count)
