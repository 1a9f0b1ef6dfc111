"""Moving the ghost rows of an IndexMap, in both directions."""

from __future__ import annotations

from typing import Any, overload

import numpy as np

from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Inputs, OnHost
from mpicoll._calls.describing import as_written, same_shape
from mpicoll._calls.reduce_op import ReduceOpLike, check_reducible, combining_op
from mpicoll._collectives.index_map import IndexMap, Routes
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._hints import Array, ArrayT, Input, LazyTensor, TorchTensor
from mpicoll._model.pattern import Box, Flow, Messages, Movement, Shape, Spec, whole


@overload
def ghost_gather(
    self: TorchTensor,
    index_map: IndexMap,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def ghost_gather(
    self: Input[ArrayT],
    index_map: IndexMap,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def ghost_gather(
    self: Input[Any],
    index_map: IndexMap,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Fetch copies of the rows that this rank needs from the ranks that own them.

    All ranks of the map's group make the call, but only those that share rows wait for each other.

    Parameters
    ----------
    self : array
        The rows that this rank owns, along axis 0. Any further axes are carried along.
    index_map : IndexMap
        It says who owns each row, and which rows this rank needs.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    out : array, optional
        An array to write the result into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        One row for each entry of `index_map.ghosts`, in that order.

    Raises
    ------
    TypeError
        If `index_map` is not an `IndexMap`.
    ValueError
        If the input does not have `index_map.owned` rows.

    Examples
    --------
    >>> ghost_gather([10 * rank, 10 * rank + 1], IndexMap(2, [3, 0, 3], WORLD)).tolist()
    [11, 0, 11]
    """
    if not isinstance(index_map, IndexMap):
        raise _no_map("ghost_gather", index_map)
    return entry.launch(_GATHER, self, out, index_map._group, tag, config, index_map._routes)


@overload
def ghost_reduce(
    self: TorchTensor,
    ghost_rows: Input[Any],
    reduceOp: ReduceOpLike,
    index_map: IndexMap,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def ghost_reduce(
    self: Input[ArrayT],
    ghost_rows: Input[Any],
    reduceOp: ReduceOpLike,
    index_map: IndexMap,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def ghost_reduce(
    self: Input[Any],
    ghost_rows: Input[Any],
    reduceOp: ReduceOpLike,
    index_map: IndexMap,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Send ghost rows back to their owners, which combine them with their own rows.

    This is the reverse of `ghost_gather`, as needed to assemble a finite-element vector. The
    owner's value comes first, and the ghost rows follow by rank and then in the order of
    `index_map.ghosts`, so every run gives the same bits.

    Parameters
    ----------
    self : array
        The rows that this rank owns, along axis 0.
    ghost_rows : array
        This rank's contribution to each row in `index_map.ghosts`, in the dtype of `self`.
    reduceOp : str or ReduceOp
        How values are combined. It may be any `ReduceOp` except "avg" and `PREMUL_SUM`.
    index_map : IndexMap
        It says who owns each row, and which rows this rank contributes to.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    out : array, optional
        An array to write the result into. If it is `self`, only rows that have ghosts are touched.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        The owned rows with all contributions, in the shape and dtype of `self`.

    Raises
    ------
    TypeError
        If `index_map` is not an `IndexMap`, or the two arrays differ in dtype.
    ValueError
        If an array's shape does not fit the map, or the op is not offered here.

    Examples
    --------
    >>> ghost_reduce([0, 0], [1, 5], "sum", IndexMap(2, [0, 3], WORLD)).tolist()  # on rank 0
    [2, 0]
    """
    if not isinstance(index_map, IndexMap):
        raise _no_map("ghost_reduce", index_map)
    arrays, group = Inputs((self, ghost_rows)), index_map._group
    return entry.launch(_REDUCE, arrays, out, group, tag, config, reduceOp, index_map._routes)[0]


def _no_map(call: str, value: Any) -> TypeError:
    return TypeError(
        f"{call}: index_map is a {type(value).__name__}, but must be an IndexMap; "
        "make it once with IndexMap(owned, ghosts, group)"
    )


def _check_rows(call: str, name: str, spec: Spec, rows: int, kind: str) -> None:
    if not spec.shape or spec.shape[0] != rows:
        raise ValueError(
            f"{call}: {name} has shape {spec.shape}, but must have the {rows} {kind} rows "
            "of index_map along axis 0"
        )


def _messages(rows_by_rank: dict[int, np.ndarray], row: Shape, array: int = 0) -> Messages:
    messages = {}
    for rank, rows in rows_by_rank.items():
        is_run = bool((np.diff(rows) == 1).all())  # which needs no indices
        start = (int(rows[0]) if is_run else 0, *[0] * len(row))
        messages[rank] = [Box(array, start, (len(rows), *row), rows=None if is_run else rows)]
    return messages


def _fields(call: str, spec: Spec, group: ProcessGroup, routes: Routes, *op: str) -> dict[str, Any]:
    return {
        "name": call,
        "agreed": ", ".join((*op, f"IndexMap {routes.number} of the group", spec.text(0))),
        "rank": group.rank(),
        "size": group.size(),
        "uniform": False,
        "flow": Flow.NEIGHBOURS,
    }


def _describe_gather(spec: Spec, group: ProcessGroup, routes: Routes) -> Movement:
    _check_rows("ghost_gather", "the input", spec, routes.owned, "owned")
    return Movement(
        **_fields("ghost_gather", spec, group, routes),
        inputs=(spec,),
        outputs=(Spec((routes.ghosts, *spec.shape[1:]), spec.dtype),),
        sends=_messages(routes.owned_rows, spec.shape[1:]),
        receives=_messages(routes.ghost_rows, spec.shape[1:]),
    )


def _describe_reduce(
    specs: tuple[Spec, Spec], group: ProcessGroup, op: str, routes: Routes
) -> Movement:
    call, (owned, ghosts) = "ghost_reduce", specs
    check_reducible(call, op, owned.dtype)
    _check_rows(call, "the input", owned, routes.owned, "owned")
    _check_rows(call, "ghost_rows", ghosts, routes.ghosts, "ghost")
    if routes.ghosts and (ghosts.dtype != owned.dtype or ghosts.shape[1:] != owned.shape[1:]):
        raise (ValueError if ghosts.dtype == owned.dtype else TypeError)(
            f"{call}: ghost_rows has {ghosts}, "
            f"but its rows must be like the input's, {owned.text(0)}"
        )
    return Movement(
        **_fields(call, owned, group, routes, op),
        inputs=specs,
        outputs=(owned,),
        sends=_messages(routes.ghost_rows, owned.shape[1:], 1),
        receives=_messages(routes.owned_rows, owned.shape[1:]),
        op=op,
        initial=((whole(owned.shape), whole(owned.shape)),),
    )


def _ghosts_shape(shape: Shape, rank: int, size: int, routes: Routes) -> Shape:
    return (routes.ghosts, *shape[1:])


def _adjoint_of_gather(shape: Shape, rank: int, size: int, routes: Routes) -> Adjoint:
    return Adjoint("ghost_reduce", ("sum", routes), shape, _ghosts_shape(shape, rank, size, routes))


def _adjoint_of_reduce(
    shape: Shape, rank: int, size: int, op: str, routes: Routes
) -> Adjoint | None:
    return Adjoint("ghost_gather", (routes,), shape) if op == "sum" else None


_GATHER = OnHost("ghost_gather", as_written, _describe_gather, _ghosts_shape, _adjoint_of_gather)
_REDUCE = OnHost(
    "ghost_reduce",
    lambda op, routes: (combining_op("ghost_reduce", op), routes),
    _describe_reduce,
    same_shape,
    _adjoint_of_reduce,
    arity=2,
    reduces=True,
)
