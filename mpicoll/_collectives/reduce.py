"""An elementwise reduction that one rank gets."""

from __future__ import annotations

from typing import Any, overload

from mpicoll._arguments import check_group_rank, integer
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Collective
from mpicoll._calls.describing import reduction
from mpicoll._calls.reduce_op import ReduceOpLike, op_argument
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._hints import Array, ArrayT, Input, LazyTensor, TorchTensor
from mpicoll._model.pattern import Reduction, Spec, Spread, whole


@overload
def reduce(
    self: TorchTensor,
    reduceOp: ReduceOpLike,
    dst: int,
    group: GroupLike,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def reduce(
    self: Input[ArrayT],
    reduceOp: ReduceOpLike,
    dst: int,
    group: GroupLike,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def reduce(
    self: Input[Any],
    reduceOp: ReduceOpLike,
    dst: int,
    group: GroupLike,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Combine the ranks' arrays element by element, and give one rank the result.

    Parameters
    ----------
    self : array
        This rank's values. All ranks pass the same shape and dtype.
    reduceOp : str or ReduceOp
        How values are combined, such as "sum" or "max". `ReduceOp` lists the choices.
    dst : int
        The rank within the group that receives.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    out : array, optional
        On `dst`, an array to write the result into. The other ranks pass None.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        On `dst`, the reduction, with the input's shape and dtype. The other ranks get an empty
        array of shape (0,).

    Raises
    ------
    ValueError
        If the op is unknown, or `dst` is not a rank of the group.
    TypeError
        If the op cannot reduce the input's dtype.

    Examples
    --------
    >>> reduce([1, 2], "sum", 0, WORLD).tolist()  # on rank 0
    [2, 4]
    """
    return entry.launch(REDUCE, self, out, group, tag, config, reduceOp, dst)


def _describe(spec: Spec, group: ProcessGroup, op: str, dst: int) -> Reduction:
    check_group_rank("reduce", "dst", dst, group.size())
    return reduction(
        "reduce",
        spec,
        group,
        op,
        f"dst={dst}",
        outputs=(spec if group.rank() == dst else Spec((0,), spec.dtype),),
        spread=Spread.SCATTER,
        parts=tuple([whole(spec.shape)] if rank == dst else [] for rank in range(group.size())),
    )


REDUCE = Collective(
    "reduce",
    lambda op, dst: (op_argument("reduce", op), integer("reduce", "dst", dst)),
    _describe,
    lambda shape, rank, size, op, dst: shape if rank == dst else (0,),
    lambda shape, rank, size, op, dst: Adjoint("broadcast", (dst,), shape),
    reduces=True,
)
