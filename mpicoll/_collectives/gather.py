"""Joining the ranks' arrays on one rank."""

from __future__ import annotations

import dataclasses
from typing import Any, overload

from mpicoll._arguments import check_group_rank, integer, optional_integers
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Arguments, Collective
from mpicoll._calls.describing import Lengths, joined_shape
from mpicoll._collectives import all_gather
from mpicoll._collectives.size_round import with_found_sizes
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._hints import Array, ArrayT, Input, LazyTensor, TorchTensor
from mpicoll._model.pattern import Box, Flow, Movement, Shape, Spec


@overload
def gather(
    self: TorchTensor,
    gather_dim: int,
    dst: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: all_gather.Sizes = None,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def gather(
    self: Input[ArrayT],
    gather_dim: int,
    dst: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: all_gather.Sizes = None,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def gather(
    self: Input[Any],
    gather_dim: int,
    dst: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: all_gather.Sizes = None,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Join the ranks' arrays in rank order, and give one rank the result.

    Parameters
    ----------
    self : array
        This rank's piece. A number or a 0-d array counts as having the shape (1,).
    gather_dim : int
        The axis along which the pieces are joined. Along all other axes they are equally long.
    dst : int
        The rank within the group that receives.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    sizes : list of int or "auto", optional
        Every rank's length along `gather_dim`, which may be zero. By default all are equal. With
        "auto" the call waits for the other ranks to learn their lengths, and takes no `out`.
    out : array, optional
        On `dst`, an array to write the result into. The other ranks pass None.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        On `dst`, the joined array, whose length along `gather_dim` is the sum of all the ranks'
        lengths. The other ranks get an empty array of shape (0,).

    Raises
    ------
    IndexError
        If the input has no axis `gather_dim`.
    ValueError
        If `dst` is not a rank of the group, or `sizes` does not fit the group and the input.

    Examples
    --------
    >>> gather([[rank]], 1, 0, WORLD).tolist()  # on rank 0
    [[0, 1]]
    """
    if sizes is not None and isinstance(sizes, str):
        root = integer("gather", "dst", dst)
        check_group_rank("gather", "dst", root, resolve_group("gather", group)._channel.size)
        options = group, tag, config
        return with_found_sizes(GATHER, self, out, *options, sizes, gather_dim, root)
    return entry.launch(GATHER, self, out, group, tag, config, gather_dim, dst, sizes)


def _check(given_dim: Any, dst: Any, sizes: Any) -> Arguments:
    dim, root = integer("gather", "gather_dim", given_dim), integer("gather", "dst", dst)
    return dim, root, optional_integers("gather", "sizes", sizes)


def _describe(spec: Spec, group: ProcessGroup, dim: int, dst: int, sizes: Lengths) -> Movement:
    check_group_rank("gather", "dst", dst, group.size())
    to_all, is_root = all_gather.describe(spec, group, dim, sizes, "gather"), group.rank() == dst
    nothing: dict[int, list[Box]] = {}
    return dataclasses.replace(
        to_all,
        agreed=f"dst={dst}, {to_all.agreed}",
        outputs=to_all.outputs if is_root else (Spec((0,), spec.dtype),),
        flow=Flow.FEW_TO_FEW,
        sends={dst: to_all.sends[dst]},
        receives=to_all.receives if is_root else nothing,
    )


def _result_shape(shape: Shape, rank: int, size: int, dim: int, dst: int, sizes: Lengths) -> Shape:
    return joined_shape(shape, rank, size, dim, sizes) if rank == dst else (0,)


def _adjoint(shape: Shape, rank: int, size: int, dim: int, dst: int, sizes: Lengths) -> Adjoint:
    return Adjoint("scatter", (dim, dst, sizes), joined_shape(shape, rank, size, dim, sizes))


GATHER = Collective("gather", _check, _describe, _result_shape, _adjoint)
