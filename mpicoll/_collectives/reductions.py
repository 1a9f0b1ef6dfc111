"""The elementwise reductions: all_reduce, reduce_scatter_single, reduce and scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpicoll._arguments import (
    axis_of,
    check_group_rank,
    integer,
    integers,
    optional_integers,
    split_lengths,
)
from mpicoll._arrays.adapters import array_list
from mpicoll._calls.launch import launch, launch_list
from mpicoll._calls.reduce_op import (
    CANONICAL_NAMES,
    ReduceOp,
    ReduceOpLike,
    check_reducible,
    number_kind,
    resolve_op,
)
from mpicoll._calls.request import common_fields
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Box, Reduction, Spec, Spread, cut, whole


def _premultiplier(op: ReduceOp) -> ReduceOp | None:
    return None if op._factor is None else op


def _reduction(
    call: str, spec: Spec, group: ProcessGroup, op: str, arguments: str = "", **fields: Any
) -> Reduction:
    check_reducible(call, op, spec.dtype)
    agreed = ", ".join(filter(None, (op, arguments, str(spec))))
    return Reduction(
        **common_fields(call, spec, group), agreed=agreed, op=op, dtype=spec.dtype, **fields
    )


def all_reduce(
    self: Any,
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    config: Config | None = None,
) -> Any:
    """Reduce elementwise over the group. Every rank gets the result, in the input's shape.

    >>> all_reduce(np.array([1, 2]) * (rank + 1), "sum", WORLD).tolist()
    [3, 6]
    """
    if type(reduceOp) is str and reduceOp in CANONICAL_NAMES:
        return launch(describe_all_reduce, self, (reduceOp,), group, tag, config)
    op = resolve_op("all_reduce", reduceOp)
    return launch(describe_all_reduce, self, (op._name,), group, tag, config, _premultiplier(op))


def describe_all_reduce(spec: Spec, group: ProcessGroup, op: str) -> Reduction:
    parts = ([whole(spec.shape)],)
    return _reduction(
        "all_reduce", spec, group, op, outputs=(spec,), spread=Spread.ALL, parts=parts
    )


def all_reduce_coalesced(
    self: Sequence[Any],
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    config: Config | None = None,
) -> list[Any]:
    """`all_reduce` of each array in a list, as one operation for each dtype.

    >>> [x.tolist() for x in all_reduce_coalesced([[rank], [0.5, rank]], "max", WORLD)]
    [[1], [0.5, 1.0]]
    """
    call = "all_reduce_coalesced"
    op = resolve_op(call, reduceOp)
    arrays = array_list(call, "self", self)
    describe, arguments = describe_all_reduce, ((op._name,),) * len(arrays)
    return launch_list(call, describe, arrays, arguments, group, tag, config, _premultiplier(op))


def reduce_scatter_single(
    self: Any,
    reduceOp: ReduceOpLike,
    scatter_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Sequence[int] | None = None,
    config: Config | None = None,
) -> Any:
    """Reduce elementwise, and give rank r piece r of the result along `scatter_dim`.

    The pieces are equal, unless `sizes` lists each rank's length.

    >>> reduce_scatter_single([1, 2, 3], "sum", 0, WORLD, sizes=[2, 1]).tolist()  # on rank 0
    [2, 4]
    """
    call = "reduce_scatter_single"
    op = resolve_op(call, reduceOp)
    dim, lengths = (
        integer(call, "scatter_dim", scatter_dim),
        optional_integers(call, "sizes", sizes),
    )
    describe = describe_reduce_scatter_single
    return launch(describe, self, (op._name, dim, lengths), group, tag, config, _premultiplier(op))


def describe_reduce_scatter_single(
    spec: Spec, group: ProcessGroup, op: str, dim: int, sizes: tuple[int, ...] | None
) -> Reduction:
    call = "reduce_scatter_single"
    axis = axis_of(call, "scatter_dim", dim, spec.shape)
    lengths = split_lengths(call, "sizes", sizes, spec.shape, axis, group.size())
    pieces = cut(spec.shape, axis, lengths)
    uneven = f", sizes={list(lengths)}" if len(set(lengths)) > 1 else ""
    return _reduction(
        call,
        spec,
        group,
        op,
        f"scatter_dim={axis}{uneven}",
        outputs=(Spec(pieces[group.rank()].shape, spec.dtype),),
        spread=Spread.SCATTER,
        parts=tuple([piece] for piece in pieces),
    )


def reduce_scatter_single_coalesced(
    inputs: Sequence[Any],
    reduceOp: ReduceOpLike,
    scatter_dim: Sequence[int],
    group: GroupLike,
    tag: str = "",
    *,
    config: Config | None = None,
) -> list[Any]:
    """`reduce_scatter_single` of each array along its own dimension, one operation a dtype.

    >>> pieces = reduce_scatter_single_coalesced([[1, 2], [[3, 4]]], "sum", [0, 1], WORLD)
    >>> [x.tolist() for x in pieces]  # on rank 0
    [[2], [[6]]]
    """
    call = "reduce_scatter_single_coalesced"
    op = resolve_op(call, reduceOp)
    arrays, dims = array_list(call, "inputs", inputs), integers(call, "scatter_dim", scatter_dim)
    if len(dims) != len(arrays):
        raise ValueError(
            f"{call}: scatter_dim={list(dims)} must give one dimension for each of the "
            f"{len(arrays)} inputs"
        )
    describe, arguments = describe_reduce_scatter_single, tuple([(op._name, d, None) for d in dims])
    return launch_list(call, describe, arrays, arguments, group, tag, config, _premultiplier(op))


def reduce(
    self: Any,
    reduceOp: ReduceOpLike,
    dst: int,
    group: GroupLike,
    tag: str = "",
    *,
    config: Config | None = None,
) -> Any:
    """Reduce elementwise to group rank `dst`. The other ranks get an array of shape (0,).

    >>> reduce([1, 2], "sum", 0, WORLD).tolist()  # on rank 0
    [2, 4]
    """
    op, root = resolve_op("reduce", reduceOp), integer("reduce", "dst", dst)
    return launch(describe_reduce, self, (op._name, root), group, tag, config, _premultiplier(op))


def describe_reduce(spec: Spec, group: ProcessGroup, op: str, dst: int) -> Reduction:
    check_group_rank("reduce", "dst", dst, group.size())
    return _reduction(
        "reduce",
        spec,
        group,
        op,
        f"dst={dst}",
        outputs=(spec if group.rank() == dst else Spec((0,), spec.dtype),),
        spread=Spread.SCATTER,
        parts=tuple([whole(spec.shape)] if rank == dst else [] for rank in range(group.size())),
    )


def scan(
    self: Any,
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    exclusive: bool = False,
    config: Config | None = None,
) -> Any:
    """Give rank r the elementwise reduction over ranks 0 to r, in the input's shape.

    An exclusive scan stops at r - 1, and gives rank 0 the op's identity.

    >>> first_row = scan(10 + rank, "sum", WORLD, exclusive=True)
    >>> all_gather_single(first_row, 0, WORLD).tolist()
    [0, 10]
    """
    op = resolve_op("scan", reduceOp)
    if exclusive not in (True, False):
        raise TypeError(f"scan: exclusive={exclusive!r} must be True or False")
    arguments = (op._name, bool(exclusive))
    return launch(describe_scan, self, arguments, group, tag, config, _premultiplier(op))


def describe_scan(spec: Spec, group: ProcessGroup, op: str, exclusive: bool) -> Reduction:
    check_reducible("scan", op, spec.dtype)
    if exclusive and op == "avg":
        raise ValueError(
            "scan: reduceOp='avg' has no identity for rank 0 of an exclusive scan; "
            "scan the sum and divide"
        )
    fills: tuple[tuple[np.ndarray, Box], ...] = ()
    if exclusive and group.rank() == 0:
        fills = ((_identity(op, spec.dtype), whole(spec.shape)),)
    return _reduction(
        "scan",
        spec,
        group,
        op,
        f"exclusive={exclusive}",
        outputs=(spec,),
        fills=fills,
        spread=Spread.EXCLUSIVE_SCAN if exclusive else Spread.SCAN,
        parts=([whole(spec.shape)],),
    )


def _identity(op: str, dtype: np.dtype[Any]) -> np.ndarray:
    kind = number_kind(dtype)
    if op in ("min", "max"):
        if kind in "iu":
            lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
            return np.array(highest if op == "min" else lowest, dtype)
        extreme = np.inf if op == "min" else -np.inf
        return np.array(op == "min" if kind == "b" else extreme, dtype)
    if op == "band":
        return np.array(~np.zeros((), dtype))
    return np.array(int(op == "product"), dtype)
