"""An elementwise reduction that every rank gets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mpicoll._arrays.adapters import array_list
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Coalesced, Collective, Inputs
from mpicoll._calls.describing import reduction, same_shape
from mpicoll._calls.reduce_op import ReduceOpLike, op_argument
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Reduction, Shape, Spec, Spread, whole


def all_reduce(
    self: Any,
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """Reduce elementwise over the group. Every rank gets the result, in the input's shape.

    >>> all_reduce(np.array([1, 2]) * (rank + 1), "sum", WORLD).tolist()
    [3, 6]
    """
    return entry.launch(ALL_REDUCE, self, out, group, tag, config, reduceOp)


def all_reduce_coalesced(
    self: Sequence[Any],
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    out: Any = None,
    config: Config | None = None,
) -> list[Any]:
    """`all_reduce` of each array in a list, as one operation for each dtype.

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
