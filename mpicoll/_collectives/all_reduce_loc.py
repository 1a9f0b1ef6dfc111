"""An elementwise minimum or maximum, with the index at which it was found."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, overload

import numpy as np

from mpicoll import _mpi
from mpicoll._arguments import broadcasts_to
from mpicoll._arrays.adapters import on_host
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Arguments, Inputs, OnHost
from mpicoll._calls.describing import same_shape
from mpicoll._calls.reduce_op import ReduceOp, check_reducible, resolve_op
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._hints import Array, ArrayT, Input, InputOfAnyDtype, LazyTensor, TorchOp, TorchTensor
from mpicoll._model.arithmetic import LOCATED, simplify
from mpicoll._model.pattern import Epilogue, Prologue, Reduction, Spec, Spread, whole
from mpicoll._model.quoting import shown
from mpicoll._mpi import MPI

MinOrMax: TypeAlias = "Literal['min', 'max'] | ReduceOp | MPI.Op | TorchOp"

_CALL = "all_reduce_loc"
_HIGHEST = 2**63 - 1


@overload
def all_reduce_loc(
    self: TorchTensor,
    index: Input[Any],
    reduceOp: MinOrMax,
    group: GroupLike,
    tag: str = "",
    *,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> tuple[LazyTensor, LazyTensor]: ...
@overload
def all_reduce_loc(
    self: InputOfAnyDtype[ArrayT],
    index: Input[Any],
    reduceOp: MinOrMax,
    group: GroupLike,
    tag: str = "",
    *,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> tuple[AsyncCollectiveTensor[ArrayT], AsyncCollectiveTensor[ArrayT]]: ...
def all_reduce_loc(
    self: Input[Any],
    index: Input[Any],
    reduceOp: MinOrMax,
    group: GroupLike,
    tag: str = "",
    *,
    out: Sequence[Array] | None = None,
    config: Config | None = None,
) -> tuple[AsyncCollectiveTensor, AsyncCollectiveTensor]:
    """Find the minimum or maximum of each element over the ranks, and the index that came with it.

    If several ranks have the same value, the lowest index wins. As in `np.argmax`, NaN wins over
    any number.

    Parameters
    ----------
    self : array
        This rank's values. All ranks pass the same shape and dtype.
    index : int or array of int
        A label for each value, such as the rank or a global cell number. It must broadcast to the
        input's shape.
    reduceOp : str or ReduceOp
        "min" or "max". `MPI.MINLOC` and `MPI.MAXLOC` mean the same.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    out : pair of arrays, optional
        The arrays to write the two results into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    value : lazy array
        The minima or maxima, with the input's shape and dtype.
    index : lazy array
        The index of each, as int64 and with the input's shape.

    Raises
    ------
    ValueError
        If the op is neither "min" nor "max", or `index` does not broadcast to the input's shape.
    TypeError
        If the values are complex, or `index` does not hold integers that fit into int64.

    Examples
    --------
    >>> value, owner = all_reduce_loc([rank, 5], rank, "max", WORLD)
    >>> value.tolist(), owner.tolist()
    ([1, 5], [1, 0])
    """
    if type(index) is not int or not 0 <= index <= _HIGHEST:
        _check_index(on_host(_CALL, index, "index"))
    value, place = entry.launch(_LOC, Inputs((self, index)), out, group, tag, config, reduceOp)
    return value, place


def _check_index(indices: np.ndarray) -> None:
    kind = indices.dtype.kind
    if indices.size and kind != "i" and (kind != "u" or indices.max() > _HIGHEST):
        raise TypeError(f"{_CALL}: index has dtype {indices.dtype}, but must hold int64 values")


def _check(given: Any) -> Arguments:
    if _mpi.is_imported() and isinstance(given, MPI.Op) and given in (MPI.MINLOC, MPI.MAXLOC):
        return ("min" if given == MPI.MINLOC else "max",)
    op = resolve_op(_CALL, given)._name
    if op not in ("min", "max"):
        raise ValueError(f"{_CALL}: reduceOp={shown(given)} has no location; use 'min' or 'max'")
    return (op,)


def _describe(specs: tuple[Spec, Spec], group: ProcessGroup, op: str) -> Reduction:
    values, indices = specs
    check_reducible(_CALL, op, values.dtype)
    if not broadcasts_to(indices.shape, values.shape):
        raise ValueError(
            f"{_CALL}: index has shape {indices.shape}, but must broadcast to the input's "
            f"{values.shape}"
        )
    entries, box = Spec(values.shape, LOCATED), whole(values.shape, 2)
    index_type = indices.dtype.name if indices.dtype.kind in "iu" else "int64"  # or it is empty
    packing = "locating.pack", op, simplify(op, values.dtype).element, index_type
    return Reduction(
        name=_CALL,
        agreed=f"{op}, {values}",
        rank=group.rank(),
        size=group.size(),
        inputs=(values, indices, entries),
        outputs=(entries, values, Spec(values.shape, np.dtype(np.int64))),
        prologues=(Prologue(packing, (0, 1), 2),),
        epilogues=(Epilogue("locating.unpack", (0, 1, 2), (box.size, values.dtype.itemsize)),),
        op="min",
        dtype=LOCATED,
        spread=Spread.ALL,
        parts=([box],),
    )


_LOC = OnHost(_CALL, _check, _describe, same_shape, adjoint=None, arity=2)
