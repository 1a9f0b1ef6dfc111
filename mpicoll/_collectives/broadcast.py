"""One rank's array for all."""

from __future__ import annotations

from typing import Any

from mpicoll._arguments import check_group_rank, integer
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Collective
from mpicoll._calls.describing import common_fields, same_shape
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Flow, Movement, Spec, whole


def broadcast(
    self: Any, src: int, group: GroupLike, tag: str = "", *, config: Config | None = None
) -> Any:
    """Give every rank the array of group rank `src`. The others' give only shape and dtype.

    >>> broadcast([rank, 7], 1, WORLD).tolist()
    [1, 7]
    """
    return entry.launch(BROADCAST, self, None, group, tag, config, src)


def _describe(spec: Spec, group: ProcessGroup, src: int) -> Movement:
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


BROADCAST = Collective(
    "broadcast",
    lambda src: (integer("broadcast", "src", src),),
    _describe,
    same_shape,
    lambda shape, rank, size, src: Adjoint("reduce", ("sum", src), shape),
)
