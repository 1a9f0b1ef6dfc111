"""An elementwise reduction that every rank gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

from mpicoll._arrays.adapters import array_list
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Coalesced, Collective, Inputs
from mpicoll._calls.describing import reduction, same_shape
from mpicoll._calls.reduce_op import ReduceOpLike, op_argument
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._hints import Array, ArrayT, Input, InputOfAnyDtype, LazyTensor, TorchTensor
from mpicoll._model.pattern import Reduction, Shape, Spec, Spread, whole


@overload
def all_reduce(
    self: TorchTensor,
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def all_reduce(
    self: Input[ArrayT],
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def all_reduce(
    self: Input[Any],
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Combine the ranks' arrays element by element, and give every rank the result.

    Parameters
    ----------
    self : array
        This rank's values. All ranks pass the same shape and dtype.
    reduceOp : str or ReduceOp
        How values are combined, such as "sum" or "max". `ReduceOp` lists the choices.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    out : array, optional
        An array to write the result into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        The reduction, with the input's shape and dtype. A number gives a 0-d array. All ranks get
        exactly the same bits.

    Raises
    ------
    ValueError
        If the op is unknown.
    TypeError
        If the op cannot reduce the input's dtype.

    Notes
    -----
    Inside `numba.njit` you can call `all_reduce(number, "sum", group)`. The op and the tag must be
    literal strings there, the group must be a `ProcessGroup` or a mesh, and there is no `config`.
    That call blocks, and returns a number. To reduce arrays in compiled code, use `bind`.

    Examples
    --------
    >>> all_reduce(np.array([1, 2]) * (rank + 1), "sum", WORLD).tolist()
    [3, 6]
    """
    return entry.launch(ALL_REDUCE, self, out, group, tag, config, reduceOp)


@overload
def all_reduce_coalesced(
    self: Sequence[TorchTensor],
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> list[LazyTensor]: ...
@overload
def all_reduce_coalesced(
    self: Sequence[InputOfAnyDtype[ArrayT]],
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> list[AsyncCollectiveTensor[ArrayT]]: ...
def all_reduce_coalesced(
    self: Sequence[Input[Any]],
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> Sequence[AsyncCollectiveTensor]:
    """Do an `all_reduce` of each array in a list, with one operation for each dtype.

    For small arrays this is faster than a call for each, because the latency is paid only once.

    Parameters
    ----------
    self : list of arrays
        The arrays, which may differ from each other in shape and dtype. All ranks pass the same
        shapes and dtypes, in the same order.
    reduceOp : str or ReduceOp
        How values are combined, such as "sum" or "max". `ReduceOp` lists the choices.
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
        The reduction of each array, with that array's shape and dtype.

    Raises
    ------
    ValueError
        If the op is unknown.
    TypeError
        If the op cannot reduce one of the dtypes, or the list mixes array libraries.

    Examples
    --------
    >>> [x.tolist() for x in all_reduce_coalesced([[rank], [0.5, rank]], "max", WORLD)]
    [[1], [0.5, 1.0]]
    """
    arrays = Inputs(array_list(_COALESCED.name, "self", self))
    results: list[Any] = entry.launch(_COALESCED, arrays, out, group, tag, config, reduceOp)
    return results


def _describe(spec: Spec, group: ProcessGroup, op: str) -> Reduction:
    parts = ([whole(spec.shape)],)
    return reduction("all_reduce", spec, group, op, outputs=(spec,), spread=Spread.ALL, parts=parts)


def _adjoint(shape: Shape, rank: int, size: int, op: str) -> Adjoint:
    return Adjoint("all_reduce", ("avg" if op == "avg" else "sum",), shape)


ALL_REDUCE = Collective(
    "all_reduce",
    lambda op: (op_argument("all_reduce", op),),
    _describe,
    same_shape,
    _adjoint,
    reduces=True,
)
_COALESCED = Coalesced(
    "all_reduce_coalesced",
    ALL_REDUCE,
    lambda count, op: [(op_argument("all_reduce_coalesced", op),)] * count,
)
