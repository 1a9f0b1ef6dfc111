"""Each rank's array for one other rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mpicoll._arguments import integers
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Collective
from mpicoll._calls.describing import common_fields, same_shape
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Flow, Movement, Shape, Spec, whole
from mpicoll._model.quoting import shown


def permute_tensor(
    self: Any,
    src_dst: Sequence[int],
    group: GroupLike,
    tag: str = "",
    *,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """Send the array of group rank m to group rank `src_dst[m]`. All have the same shape.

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
