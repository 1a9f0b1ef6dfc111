"""An elementwise reduction of which each rank gets a piece."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

from mpicoll._arguments import axis_of, integer, integers, optional_integers, split_lengths
from mpicoll._arrays.adapters import array_list
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Arguments, Coalesced, Collective, Inputs
from mpicoll._calls.describing import Lengths, if_uneven, piece_shape, reduction
from mpicoll._calls.reduce_op import ReduceOpLike, op_argument
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._hints import Array, ArrayT, Input, InputOfAnyDtype, Integers, LazyTensor, TorchTensor
from mpicoll._model.pattern import Reduction, Shape, Spec, Spread, cut
from mpicoll._model.quoting import shown

_CALL = "reduce_scatter_single"


@overload
def reduce_scatter_single(
    self: TorchTensor,
    reduceOp: ReduceOpLike,
    scatter_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Integers | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def reduce_scatter_single(
    self: Input[ArrayT],
    reduceOp: ReduceOpLike,
    scatter_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Integers | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def reduce_scatter_single(
    self: Input[Any],
    reduceOp: ReduceOpLike,
    scatter_dim: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Integers | None = None,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Combine the ranks' arrays element by element, and give each rank a piece of the result.

    `reduce_scatter_tensor`, `reduce_scatter_tensor_autograd` and `reduce_scatter_single_autograd`
    are PyTorch's other names for this function.

    Parameters
    ----------
    self : array
        This rank's values. All ranks pass the same shape and dtype.
    reduceOp : str or ReduceOp
        How values are combined, such as "sum" or "max". `ReduceOp` lists the choices.
    scatter_dim : int
        The axis along which the result is cut. Rank r gets piece r.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    sizes : list of int, optional
        The length of every rank's piece, which may be zero. By default the pieces are equal.
    out : array, optional
        An array to write the result into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        This rank's piece. It has the input's shape, except along `scatter_dim`.

    Raises
    ------
    IndexError
        If the input has no axis `scatter_dim`.
    ValueError
        If the op is unknown, if `sizes` does not add up to the length of the axis, or if there is
        no `sizes` and the ranks cannot share the axis evenly.
    TypeError
        If the op cannot reduce the input's dtype.

    Examples
    --------
    >>> reduce_scatter_single([1, 2, 3], "sum", 0, WORLD, sizes=[2, 1]).tolist()  # on rank 0
    [2, 4]
    """
    return entry.launch(REDUCE_SCATTER, self, out, group, tag, config, reduceOp, scatter_dim, sizes)


@overload
def reduce_scatter_single_coalesced(
    inputs: Sequence[TorchTensor],
    reduceOp: ReduceOpLike,
    scatter_dim: Sequence[int],
    group: GroupLike,
    tag: str = "",
    *,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> list[LazyTensor]: ...
@overload
def reduce_scatter_single_coalesced(
    inputs: Sequence[InputOfAnyDtype[ArrayT]],
    reduceOp: ReduceOpLike,
    scatter_dim: Sequence[int],
    group: GroupLike,
    tag: str = "",
    *,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> list[AsyncCollectiveTensor[ArrayT]]: ...
def reduce_scatter_single_coalesced(
    inputs: Sequence[Input[Any]],
    reduceOp: ReduceOpLike,
    scatter_dim: Sequence[int],
    group: GroupLike,
    tag: str = "",
    *,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> Sequence[AsyncCollectiveTensor]:
    """Do a `reduce_scatter_single` of each array in a list, with one operation for each dtype.

    `reduce_scatter_tensor_coalesced` is PyTorch's older name for this function.

    Parameters
    ----------
    inputs : list of arrays
        This rank's values. All ranks pass the same shapes and dtypes, in the same order.
    reduceOp : str or ReduceOp
        How values are combined, such as "sum" or "max". `ReduceOp` lists the choices.
    scatter_dim : list of int
        For each array, the axis along which its result is cut into equal pieces.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    out : list of arrays, optional
        An array to write each result into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    list of lazy arrays
        This rank's piece of each result. On N ranks, it has 1/N of its input's length along that
        input's `scatter_dim`.

    Raises
    ------
    ValueError, IndexError
        If `scatter_dim` does not give each array an axis that the ranks can share evenly.
    TypeError
        If the op cannot reduce one of the dtypes, or the list mixes array libraries.

    Examples
    --------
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
