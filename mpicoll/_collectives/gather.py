"""Joining the ranks' arrays on one rank."""

from __future__ import annotations

import dataclasses
from typing import Any

from mpicoll._arguments import check_group_rank, integer, optional_integers
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Arguments, Collective
from mpicoll._calls.describing import Lengths, joined_shape
from mpicoll._collectives import all_gather
from mpicoll._collectives.size_round import with_found_sizes
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._model.pattern import Box, Flow, Movement, Shape, Spec


def gather(
    self: Any,
    gather_dim: int,
    dst: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: all_gather.Sizes = None,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """Like `all_gather_single`, for group rank `dst` alone. The others get shape (0,).

    >>> gather([[rank]], 1, 0, WORLD).tolist()  # on rank 0
    [[0, 1]]
    """
    if isinstance(sizes, str):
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
