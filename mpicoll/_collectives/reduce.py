"""An elementwise reduction that one rank gets."""

from __future__ import annotations

from typing import Any

from mpicoll._arguments import check_group_rank, integer
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Collective
from mpicoll._calls.describing import reduction
from mpicoll._calls.reduce_op import ReduceOpLike, op_argument
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Reduction, Spec, Spread, whole


def reduce(
    self: Any,
    reduceOp: ReduceOpLike,
    dst: int,
    group: GroupLike,
    tag: str = "",
    *,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """Reduce elementwise to group rank `dst`. The other ranks get an array of shape (0,).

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
