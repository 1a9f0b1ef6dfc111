"""One rank's array for all."""

from __future__ import annotations

from typing import Any, Literal

from mpicoll._arguments import flag, integer
from mpicoll._arrays.adapters import like_input
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Collective
from mpicoll._calls.describing import from_root, same_shape
from mpicoll._calls.outs import refuse_with
from mpicoll._calls.ragged import Routing
from mpicoll._collectives.shape_round import announced
from mpicoll._collectives.shared_table import check_sharable, shared_table
from mpicoll._config import Config
from mpicoll._groups.resolve import GroupLike, resolve_group

_CALL = "broadcast"
_ROUTING = Routing(_CALL, "src", is_personal=False)


def broadcast(
    self: Any,
    src: int,
    group: GroupLike,
    tag: str = "",
    *,
    shape: Literal["auto"] | None = None,
    shared: bool = False,
    out: Any = None,
    config: Config | None = None,
) -> Any:
    """Give every rank the array of group rank `src`. The others' give only shape and dtype.

    With `shape="auto"` the others may pass None, and the call waits until it knows the shape.
    With `shared=True` the result is read-only and exists once on each node, and the call blocks.

    >>> broadcast([rank, 7], 1, WORLD).tolist()
    [1, 7]
    >>> broadcast([2.5] if rank == 0 else None, 0, WORLD, shape="auto").tolist()
    [2.5]
    """
    if shape is None and shared is False:
        return entry.launch(BROADCAST, self, out, group, tag, config, src)
    if is_shared := shared is not False and flag(_CALL, "shared", shared):
        refuse_with(_CALL, "shared=True", out)
        check_sharable(self)
    own, own_group = None, resolve_group(_CALL, group)
    since = own_group._channel.started
    try:  # `keeping_step` would add a tenth to a small call
        if shape is not None:
            options = src, own_group, tag, shape, out, config
            result, self, own = announced(
                _ROUTING, self, *options, lambda x: [] if is_shared else [x]
            )
            if result is not None:
                return like_input(result, own)
        if is_shared:
            return shared_table(BROADCAST, self, src, group, tag, config)
        return like_input(entry.launch(BROADCAST, self, out, group, tag, config, src), own)
    except BaseException as error:
        own_group._channel.note_failure(since, error)
        raise


BROADCAST = Collective(
    _CALL,
    lambda src: (integer(_CALL, "src", src),),
    lambda spec, group, src: from_root(_CALL, spec, group, src, str(spec)),
    same_shape,
    lambda shape, rank, size, src: Adjoint("reduce", ("sum", src), shape),
)
