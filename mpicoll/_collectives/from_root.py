"""Sending from one rank: broadcast and scatter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mpicoll._arguments import axis_of, check_group_rank, integer, optional_integers, split_lengths
from mpicoll._calls.launch import launch
from mpicoll._calls.request import common_fields
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Flow, Movement, Spec, cut, whole


def broadcast(
    self: Any, src: int, group: GroupLike, tag: str = "", *, config: Config | None = None
) -> Any:
    """Give every rank the array of group rank `src`. The others' give only shape and dtype.

    >>> broadcast([rank, 7], 1, WORLD).tolist()
    [1, 7]
    """
    return launch(describe_broadcast, self, (integer("broadcast", "src", src),), group, tag, config)


def describe_broadcast(spec: Spec, group: ProcessGroup, src: int) -> Movement:
    check_group_rank("broadcast", "src", src, group.size())
    receivers = range(group.size() if group.rank() == src else 0)
    return Movement(
        **common_fields("broadcast", spec, group),
        agreed=f"src={src}, {spec}",
        outputs=(spec,),
        flow=Flow.BROADCAST,
        sends={rank: [whole(spec.shape)] for rank in receivers},
        receives={src: [whole(spec.shape)]},
    )


def scatter(
    self: Any,
    scatter_dim: int,
    src: int,
    group: GroupLike,
    tag: str = "",
    *,
    sizes: Sequence[int] | None = None,
    config: Config | None = None,
) -> Any:
    """Give rank r piece r, along `scatter_dim`, of the array of group rank `src`.

    The pieces are equal, unless `sizes` lists each rank's length. The other ranks pass an array
    of the same shape and dtype, which is not read: `np.broadcast_to` makes one for free.

    >>> scatter(np.arange(4) * rank, 0, 1, WORLD).tolist()  # on rank 0
    [0, 1]
    """
    dim, root = integer("scatter", "scatter_dim", scatter_dim), integer("scatter", "src", src)
    arguments = (dim, root, optional_integers("scatter", "sizes", sizes))
    return launch(describe_scatter, self, arguments, group, tag, config)


def describe_scatter(
    spec: Spec, group: ProcessGroup, dim: int, src: int, sizes: tuple[int, ...] | None
) -> Movement:
    check_group_rank("scatter", "src", src, group.size())
    axis = axis_of("scatter", "scatter_dim", dim, spec.shape)
    lengths = split_lengths("scatter", "sizes", sizes, spec.shape, axis, group.size())
    pieces = cut(spec.shape, axis, lengths)
    own = pieces[group.rank()].shape
    uneven = f"sizes={list(lengths)}, " if len(set(lengths)) > 1 else ""
    return Movement(
        **common_fields("scatter", spec, group),
        agreed=f"src={src}, scatter_dim={axis}, {uneven}{spec}",
        outputs=(Spec(own, spec.dtype),),
        flow=Flow.FEW_TO_FEW,
        sends={rank: [piece] for rank, piece in enumerate(pieces) if group.rank() == src},
        receives={src: [whole(own)]},
    )
