"""Joining the ranks' arrays: all_gather_single and gather."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, cast

import numpy as np

from mpicoll._arguments import axis_of, check_group_rank, integer, integers, joined_lengths
from mpicoll._arrays.adapters import array_list, as_array
from mpicoll._calls.launch import first_round, launch, launch_list
from mpicoll._calls.request import Request, common_fields, shape_text
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._model.pattern import Box, Flow, Movement, Spec, cut, whole, with_entry

Sizes = Sequence[int] | Literal["auto"] | None


def all_gather_single(
    self: Any,
    gather_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Sizes = None,
    config: Config | None = None,
) -> Any:
    """Join the ranks' arrays along `gather_dim`, on every rank. A 0-d input counts as shape (1,).

    The arrays have equal shapes, unless `sizes` lists each rank's length along the dimension.
    `sizes="auto"` finds those lengths out, for which the call waits for its peers.

    >>> all_gather_single(np.full(rank + 1, rank), 0, WORLD, sizes="auto").tolist()
    [0, 1, 1]
    """
    dim = integer("all_gather_single", "gather_dim", gather_dim)
    lengths = None
    if sizes is not None:
        lengths = _lengths("all_gather_single", self, dim, group, tag, sizes, config)
    return launch(describe_all_gather_single, self, (dim, lengths), group, tag, config)


def describe_all_gather_single(
    spec: Spec, group: ProcessGroup, dim: int, sizes: tuple[int, ...] | None
) -> Movement:
    return _all_gather("all_gather_single", spec, group, dim, sizes)


def _all_gather(
    call: str, spec: Spec, group: ProcessGroup, dim: int, sizes: tuple[int, ...] | None
) -> Movement:
    shape = spec.shape or (1,)
    axis = axis_of(call, "gather_dim", dim, shape)
    lengths = joined_lengths(call, "sizes", sizes, shape[axis], group.rank(), group.size())
    joined, even = with_entry(shape, axis, sum(lengths)), len(set(lengths)) == 1
    own = Spec(shape, spec.dtype)
    layout = str(own) if even else f"sizes={list(lengths)}, {shape_text(own, axis)}"
    return Movement(
        **common_fields(call, spec, group),
        agreed=f"gather_dim={axis}, {layout}",
        outputs=(Spec(joined, spec.dtype),),
        uniform=even,
        flow=Flow.ALL_GATHER,
        sends={rank: [whole(spec.shape)] for rank in range(group.size())},
        receives={rank: [box] for rank, box in enumerate(cut(joined, axis, lengths))},
    )


def all_gather_single_coalesced(
    self: Sequence[Any], group: GroupLike, tag: str = "", *, config: Config | None = None
) -> list[Any]:
    """`all_gather_single` of each array along dimension 0, as one operation for each dtype.

    >>> [x.tolist() for x in all_gather_single_coalesced([[rank], [[5, 6]]], WORLD)]
    [[0, 1], [[5, 6], [5, 6]]]
    """
    call = "all_gather_single_coalesced"
    arrays = array_list(call, "self", self)
    arguments = ((0, None),) * len(arrays)
    return launch_list(call, describe_all_gather_single, arrays, arguments, group, tag, config)


def gather(
    self: Any,
    gather_dim: int,
    dst: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Sizes = None,
    config: Config | None = None,
) -> Any:
    """Like `all_gather_single`, for group rank `dst` alone. The others get shape (0,).

    >>> gather([[rank]], 1, 0, WORLD).tolist()  # on rank 0
    [[0, 1]]
    """
    dim, root = integer("gather", "gather_dim", gather_dim), integer("gather", "dst", dst)
    lengths = None
    if sizes is not None:
        check_group_rank("gather", "dst", root, resolve_group("gather", group).size())
        lengths = _lengths("gather", self, dim, group, tag, sizes, config)
    return launch(describe_gather, self, (dim, root, lengths), group, tag, config)


def describe_gather(
    spec: Spec, group: ProcessGroup, dim: int, dst: int, sizes: tuple[int, ...] | None
) -> Movement:
    check_group_rank("gather", "dst", dst, group.size())
    to_all, is_root = _all_gather("gather", spec, group, dim, sizes), group.rank() == dst
    nothing: dict[int, list[Box]] = {}
    return dataclasses.replace(
        to_all,
        agreed=f"dst={dst}, {to_all.agreed}",
        outputs=to_all.outputs if is_root else (Spec((0,), spec.dtype),),
        flow=Flow.FEW_TO_FEW,
        sends={dst: to_all.sends[dst]},
        receives=to_all.receives if is_root else nothing,
    )


def _lengths(
    call: str, value: Any, dim: int, group: GroupLike, tag: str, sizes: Any, config: Config | None
) -> tuple[int, ...]:
    if not isinstance(sizes, str):
        return integers(call, "sizes", sizes)
    if sizes != "auto":
        raise ValueError(f"{call}: sizes={sizes!r} must be 'auto' or a list of lengths")
    array = as_array(call, value)[0]
    shape, dtype = tuple(array.shape) or (1,), array.dtype
    axis = axis_of(call, "gather_dim", dim, shape)
    # PyTorch's dtypes print like NumPy's, behind a prefix.
    name = dtype.newbyteorder("=") if isinstance(dtype, np.dtype) else str(dtype).split(".")[-1]
    agreed = f"sizes='auto', gather_dim={axis}, {shape_text(Spec(shape, cast(Any, name)), axis)}"
    request = Request(describe_size_round, np.array([shape[axis]], np.int64), (call, agreed))
    return tuple(first_round(call, request, resolve_group(call, group), tag, config).tolist())


def describe_size_round(spec: Spec, group: ProcessGroup, call: str, agreed: str) -> Movement:
    return dataclasses.replace(_all_gather(call, spec, group, 0, None), agreed=agreed)
