"""Each rank's array for one other rank."""

from __future__ import annotations

from typing import Any, overload

from mpicoll._arguments import integers
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Collective
from mpicoll._calls.describing import common_fields, same_shape
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._hints import Array, ArrayT, Input, Integers, LazyTensor, TorchTensor
from mpicoll._model.pattern import Flow, Movement, Shape, Spec, whole
from mpicoll._model.quoting import shown


@overload
def permute_tensor(
    self: TorchTensor,
    src_dst: Integers,
    group: GroupLike,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def permute_tensor(
    self: Input[ArrayT],
    src_dst: Integers,
    group: GroupLike,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def permute_tensor(
    self: Input[Any],
    src_dst: Integers,
    group: GroupLike,
    tag: str = "",
    *,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Send each rank's array to one rank, so that every rank receives exactly one.

    Parameters
    ----------
    self : array
        This rank's values. All ranks pass the same shape and dtype.
    src_dst : list of int
        The array of rank m goes to rank `src_dst[m]`. All ranks pass the same list.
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
        The array that was sent to this rank, with the input's shape and dtype.

    Raises
    ------
    ValueError
        If `src_dst` does not list each rank of the group exactly once.

    Examples
    --------
    >>> permute_tensor([rank], [1, 0], WORLD).tolist()  # on rank 0
    [1]
    """
    return entry.launch(PERMUTE, self, out, group, tag, config, src_dst)


def _describe(spec: Spec, group: ProcessGroup, src_dst: tuple[int, ...]) -> Movement:
    if sorted(src_dst) != list(range(group.size())):
        raise ValueError(
            f"permute_tensor: src_dst={shown(list(src_dst))} must list each group rank "
            f"from 0 to {group.size() - 1} once"
        )
    return Movement(
        **common_fields("permute_tensor", spec, group),
        agreed=f"src_dst={list(src_dst)}, {spec}",
        outputs=(spec,),
        flow=Flow.NEIGHBOURS,
        sends={src_dst[group.rank()]: [whole(spec.shape)]},
        receives={src_dst.index(group.rank()): [whole(spec.shape)]},
    )


def _adjoint(shape: Shape, rank: int, size: int, src_dst: tuple[int, ...]) -> Adjoint:
    return Adjoint("permute_tensor", (tuple(map(src_dst.index, range(size))),), shape)


PERMUTE = Collective(
    "permute_tensor",
    lambda src_dst: (integers("permute_tensor", "src_dst", src_dst),),
    _describe,
    same_shape,
    _adjoint,
)
