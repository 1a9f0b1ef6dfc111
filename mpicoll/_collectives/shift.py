"""Each rank's array for the rank so many places further on."""

from __future__ import annotations

from typing import Any, overload

from mpicoll._arguments import integer
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Collective
from mpicoll._calls.describing import common_fields, same_shape
from mpicoll._calls.fill import Fill
from mpicoll._config import Config
from mpicoll._groups.mesh import neighbour
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike
from mpicoll._hints import Array, ArrayT, Input, LazyTensor, TorchTensor
from mpicoll._model.pattern import Flow, Movement, Spec, whole


@overload
def shift(
    self: TorchTensor,
    offset: int,
    group: GroupLike,
    tag: str = "",
    *,
    fill: Any = 0,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def shift(
    self: Input[ArrayT],
    offset: int,
    group: GroupLike,
    tag: str = "",
    *,
    fill: Any = 0,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def shift(
    self: Input[Any],
    offset: int,
    group: GroupLike,
    tag: str = "",
    *,
    fill: Any = 0,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Send each rank's array to the rank that is `offset` places further on.

    The shift wraps around if the group is a periodic mesh dimension, or a periodic Cartesian
    communicator with one dimension.

    Parameters
    ----------
    self : array
        This rank's values. All ranks pass the same shape and dtype.
    offset : int
        Rank r sends to rank `r + offset`. It may be negative.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    fill : number, optional
        The value for ranks that receive nothing because the group does not wrap around.
    out : array, optional
        An array to write the result into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        On rank r, the array of rank `r - offset`, with the input's shape and dtype.

    Raises
    ------
    TypeError
        If `offset` is not an integer, or the input's dtype cannot hold `fill`.

    Examples
    --------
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
