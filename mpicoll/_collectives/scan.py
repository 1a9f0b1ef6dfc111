"""An elementwise reduction over the ranks up to each one."""

from __future__ import annotations

from typing import Any, overload

import numpy as np

from mpicoll._arguments import flag
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Arguments, Collective
from mpicoll._calls.describing import reduction, same_shape
from mpicoll._calls.reduce_op import ReduceOpLike, check_reducible, number_kind, op_argument
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._hints import Array, ArrayT, Input, LazyTensor, TorchTensor
from mpicoll._model.arithmetic import Custom
from mpicoll._model.pattern import Box, Reduction, Shape, Spec, Spread, whole


@overload
def scan(
    self: TorchTensor,
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    exclusive: bool = False,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def scan(
    self: Input[ArrayT],
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    exclusive: bool = False,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def scan(
    self: Input[Any],
    reduceOp: ReduceOpLike,
    group: GroupLike,
    tag: str = "",
    *,
    exclusive: bool = False,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Give each rank the reduction over itself and the ranks before it, as in a running sum.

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
    exclusive : bool, optional
        If True, a rank's own values are left out. Rank 0 then gets the identity of the op, such as
        0 for a sum.
    out : array, optional
        An array to write the result into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        On rank r, the elementwise reduction over ranks 0 to r, or 0 to r - 1 if the scan is
        exclusive. It has the input's shape and dtype.

    Raises
    ------
    ValueError
        If the op is unknown, or an exclusive scan uses "avg" or a custom op, which have no known
        identity.
    TypeError
        If the op cannot reduce the input's dtype.

    Examples
    --------
    >>> first_row = scan(10 + rank, "sum", WORLD, exclusive=True)
    >>> all_gather_single(first_row, 0, WORLD).tolist()
    [0, 10]
    """
    return entry.launch(SCAN, self, out, group, tag, config, reduceOp, exclusive)


def _check(given_op: Any, exclusive: Any) -> Arguments:
    return op_argument("scan", given_op), flag("scan", "exclusive", exclusive)


def _describe(spec: Spec, group: ProcessGroup, op: str, exclusive: bool) -> Reduction:
    check_reducible("scan", op, spec.dtype)
    if exclusive and op == "avg":
        raise ValueError(
            "scan: reduceOp='avg' has no identity for rank 0 of an exclusive scan; "
            "scan the sum and divide"
        )
    if exclusive and isinstance(op, Custom):
        raise ValueError(
            f"scan: reduceOp={op} has no known identity for rank 0 of an exclusive scan; "
            "shift an inclusive scan by one rank, with the identity as its fill"
        )
    fills: tuple[tuple[np.ndarray, Box], ...] = ()
    if exclusive and group.rank() == 0:
        fills = ((_identity(op, spec.dtype), whole(spec.shape)),)
    return reduction(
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
        if dtype.kind in "Mm":  # the lowest integer is NaT
            return np.array(np.iinfo(np.int64).max * (1 if op == "min" else -1)).view(dtype)
        if kind in "iu":
            lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
            return np.array(highest if op == "min" else lowest, dtype)
        extreme = np.inf if op == "min" else -np.inf
        return np.array(op == "min" if kind == "b" else extreme, dtype)
    if op == "band":
        return np.array(~np.zeros((), dtype))
    return np.array(int(op in ("product", "land")), dtype)


def _adjoint(shape: Shape, rank: int, size: int, op: str, exclusive: bool) -> Adjoint | None:
    """A scan from the other end. Taking a scan from the total instead would cancel digits."""
    if op not in ("sum", "premul_sum"):
        return None
    mirror = "permute_tensor", (tuple(range(size - 1, -1, -1)),)
    return Adjoint(*mirror, shape, then=(("scan", ("sum", exclusive)), mirror))


SCAN = Collective("scan", _check, _describe, same_shape, _adjoint, reduces=True)
