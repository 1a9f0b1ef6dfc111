"""One rank's array for all."""

from __future__ import annotations

from typing import Any, Literal, overload

from mpicoll._arguments import flag, integer
from mpicoll._arrays.adapters import like_input
from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import entry
from mpicoll._calls.collective import Adjoint, Collective
from mpicoll._calls.describing import from_root, same_shape
from mpicoll._calls.outs import refuse_with
from mpicoll._calls.ragged import Routing
from mpicoll._collectives.shape_round import announced
from mpicoll._collectives.shared_table import check_sharable, shared_table
from mpicoll._config import Config
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._hints import Array, ArrayT, Input, LazyTensor, TorchTensor

_CALL = "broadcast"
_ROUTING = Routing(_CALL, "src", is_personal=False)


@overload
def broadcast(
    self: TorchTensor,
    src: int,
    group: GroupLike,
    tag: str = "",
    *,
    shape: Literal["auto"] | None = None,
    shared: bool = False,
    out: Array | None = None,
    config: Config | None = None,
) -> LazyTensor: ...
@overload
def broadcast(
    self: Input[ArrayT] | None,
    src: int,
    group: GroupLike,
    tag: str = "",
    *,
    shape: Literal["auto"] | None = None,
    shared: bool = False,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor[ArrayT]: ...
def broadcast(
    self: Input[Any] | None,
    src: int,
    group: GroupLike,
    tag: str = "",
    *,
    shape: Literal["auto"] | None = None,
    shared: bool = False,
    out: Array | None = None,
    config: Config | None = None,
) -> AsyncCollectiveTensor:
    """Give every rank a copy of one rank's array.

    Parameters
    ----------
    self : array or None
        On `src`, the array to send. The other ranks pass an array of the same shape and dtype,
        whose values are ignored. With `shape="auto"` they may pass None.
    src : int
        The rank within the group that sends.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    shape : "auto", optional
        Pass "auto" on all ranks if only `src` knows the shape and dtype. The call then waits until
        it has learnt them, and takes no `out`.
    shared : bool, optional
        If True, the ranks of a node share one read-only copy, which saves memory for a large table.
        The call then blocks, and takes no `out`. The result holds a file descriptor for as long as
        it lives.
    out : array, optional
        An array to write the result into, which you must not use until the wait.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    lazy array
        The array of `src`, with its shape and dtype.

    Raises
    ------
    ValueError
        If `src` is not a rank of the group.

    Examples
    --------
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
