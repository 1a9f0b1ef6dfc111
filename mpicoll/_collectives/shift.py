"""Each rank's array for the rank so many places further on."""

from __future__ import annotations

from typing import Any

from mpicoll._arguments import integer
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Collective
from mpicoll._calls.describing import common_fields, same_shape
from mpicoll._calls.fill import Fill
from mpicoll._config import Config
from mpicoll._groups.mesh import neighbour
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._model.pattern import Flow, Movement, Spec, whole


def shift(
    self: Any,
    offset: int,
    group: GroupLike,
    tag: str = "",
    *,
    fill: Any = 0,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """The array of the rank `offset` places before this one. All have the same shape.

    It wraps around on a periodic mesh dimension. Elsewhere, ranks at the edge get `fill`.

    >>> all_gather_single(shift([rank + 1], 1, WORLD, fill=-1), 0, WORLD).tolist()
    [-1, 1]
    """
    return entry.launch(SHIFT, self, out, group, tag, config, offset, fill)


def _describe(spec: Spec, group: ProcessGroup, offset: int, fill: Fill) -> Movement:
    box, value = whole(spec.shape), fill.as_array("shift", spec.dtype)
    source, target = (
        neighbour((group.rank(),), (step,), (group.size(),), (group._periodic,))
        for step in (-offset, offset)
    )
    return Movement(
        **common_fields("shift", spec, group),
        agreed=f"offset={offset}, periodic={group._periodic}, {spec}",
        outputs=(spec,),
        fills=((value, box),) if source is None else (),
        flow=Flow.NEIGHBOURS,
        sends={} if target is None else {target: [box]},
        receives={} if source is None else {source: [box]},
    )


SHIFT = Collective(
    "shift",
    lambda offset, fill: (integer("shift", "offset", offset), Fill.of("shift", fill)),
    _describe,
    same_shape,
    lambda shape, rank, size, offset, fill: Adjoint("shift", (-offset, Fill.of("shift", 0)), shape),
)
