"""An elementwise reduction of which each rank gets a piece."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mpicoll._arguments import axis_of, integer, integers, optional_integers, split_lengths
from mpicoll._arrays.adapters import array_list
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Arguments, Coalesced, Collective, Inputs
from mpicoll._calls.describing import Lengths, if_uneven, piece_shape, reduction
from mpicoll._calls.reduce_op import ReduceOpLike, op_argument
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Reduction, Shape, Spec, Spread, cut
from mpicoll._model.quoting import shown

_CALL = "reduce_scatter_single"


def reduce_scatter_single(
    self: Any,
    reduceOp: ReduceOpLike,
    scatter_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Sequence[int] | None = None,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """Reduce elementwise, and give rank r piece r of the result along `scatter_dim`.

    The pieces are equal, unless `sizes` lists each rank's length.

    >>> reduce_scatter_single([1, 2, 3], "sum", 0, WORLD, sizes=[2, 1]).tolist()  # on rank 0
    [2, 4]
    """
    return entry.launch(REDUCE_SCATTER, self, out, group, tag, config, reduceOp, scatter_dim, sizes)


def reduce_scatter_single_coalesced(
    inputs: Sequence[Any],
    reduceOp: ReduceOpLike,
    scatter_dim: Sequence[int],
    group: GroupLike,
    tag: str = "",
    *,
    out: Any = None,
    config: Config | None = None,
) -> list[Any]:
    """`reduce_scatter_single` of each array along its own dimension, one operation a dtype.

    >>> pieces = reduce_scatter_single_coalesced([[1, 2], [[3, 4]]], "sum", [0, 1], WORLD)
    >>> [x.tolist() for x in pieces]  # on rank 0
    [[2], [[6]]]
    """
    arrays = Inputs(array_list(_COALESCED.name, "inputs", inputs))
    results: list[Any] = entry.launch(
        _COALESCED, arrays, out, group, tag, config, reduceOp, scatter_dim
    )
    return results


def _check(op: Any, dim: Any, sizes: Any) -> Arguments:
    return (
        op_argument(_CALL, op),
        integer(_CALL, "scatter_dim", dim),
        optional_integers(_CALL, "sizes", sizes),
    )


def _check_each(count: int, given_op: Any, given_dims: Any) -> list[Arguments]:
    call = f"{_CALL}_coalesced"
    op, dims = op_argument(call, given_op), integers(call, "scatter_dim", given_dims)
    if len(dims) != count:
        raise ValueError(
            f"{call}: scatter_dim={shown(list(dims))} must give one dimension for each of the "
            f"{count} inputs"
        )
    return [(op, dim, None) for dim in dims]


def _describe(spec: Spec, group: ProcessGroup, op: str, dim: int, sizes: Lengths) -> Reduction:
    axis = axis_of(_CALL, "scatter_dim", dim, spec.shape)
    lengths = split_lengths(_CALL, "sizes", sizes, spec.shape, axis, group.size())
    pieces, texts = cut(spec.shape, axis, lengths), (f"scatter_dim={axis}", *if_uneven(lengths))
    outputs, parts = (Spec(pieces[group.rank()].shape, spec.dtype),), tuple([x] for x in pieces)
    return reduction(
        _CALL, spec, group, op, *texts, outputs=outputs, spread=Spread.SCATTER, parts=parts
    )


def _result_shape(shape: Shape, rank: int, size: int, op: str, dim: int, sizes: Lengths) -> Shape:
    return piece_shape(shape, rank, size, dim, sizes)


def _adjoint(shape: Shape, rank: int, size: int, op: str, dim: int, sizes: Lengths) -> Adjoint:
    return Adjoint("all_gather_single", (dim, sizes), piece_shape(shape, rank, size, dim, sizes))


REDUCE_SCATTER = Collective(_CALL, _check, _describe, _result_shape, _adjoint, reduces=True)
_COALESCED = Coalesced(f"{_CALL}_coalesced", REDUCE_SCATTER, _check_each)
