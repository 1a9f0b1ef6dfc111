"""The collectives on Python objects. They block, and their results are copies."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Set, Sized
from typing import Any

import numpy as np

from mpicoll._calls.ragged import Message, Routing, move
from mpicoll._collectives.pickling import pickled, unpickled
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._hints import ObjectT
from mpicoll._model.quoting import shown

_BROADCAST = Routing("broadcast_object", "src", is_personal=False)
_ALL_GATHER = Routing("all_gather_object", "", is_personal=False)
_GATHER = Routing("gather_object", "dst", is_personal=False)
_SCATTER = Routing("scatter_object", "src", is_personal=True)
_ALL_TO_ALL = Routing("all_to_all_object", "", is_personal=True)


def broadcast_object(
    obj: ObjectT | None, src: int, group: GroupLike, tag: str = "", *, config: Config | None = None
) -> ObjectT:
    """Give every rank a copy of one rank's Python object.

    Like all the collectives on objects, this call blocks and returns a plain object.

    Parameters
    ----------
    obj : object
        On `src`, anything that can be pickled. It is ignored on the other ranks, which usually pass
        None.
    src : int
        The rank within the group that sends.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    object
        A copy of the object, also on `src`.

    Raises
    ------
    TypeError
        If the object cannot be pickled. Nothing has been sent then.
    ValueError
        If `src` is not a rank of the group.
    CollectiveMismatch
        If the ranks made different calls.

    Notes
    -----
    Objects are pickled with protocol 5. Large contiguous NumPy arrays inside them travel apart from
    the pickle, at the speed of arrays, and may exceed 2 GiB. An error in unpickling is raised only
    on the rank that meets it, and the group stays usable. Unpickling can run any code, so the ranks
    must trust each other, as they do with mpi4py.

    Examples
    --------
    >>> broadcast_object({"dt": 0.5} if rank == 0 else None, 0, WORLD)
    {'dt': 0.5}
    """
    call = _BROADCAST.call
    own_group = resolve_group(call, group)
    channel = own_group._channel
    root = _BROADCAST.checked_root(src, channel.size)
    messages = (pickled(call, obj),) if channel.rank == root else ()
    return unpickled(call, move(_BROADCAST, messages, own_group, tag, config, root), root)[0]


def all_gather_object(
    obj: ObjectT, group: GroupLike, tag: str = "", *, config: Config | None = None
) -> list[ObjectT]:
    """Give every rank a list of all the ranks' Python objects.

    The call blocks. Objects travel as `broadcast_object` describes.

    Parameters
    ----------
    obj : object
        Anything that can be pickled.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    list
        A copy of each rank's object, in rank order.

    Raises
    ------
    TypeError
        If the object cannot be pickled. Nothing has been sent then.
    CollectiveMismatch
        If the ranks made different calls.

    Examples
    --------
    >>> all_gather_object("ab" * rank, WORLD)
    ['', 'ab']
    """
    call = _ALL_GATHER.call
    own_group = resolve_group(call, group)
    return unpickled(call, move(_ALL_GATHER, (pickled(call, obj),), own_group, tag, config))


def gather_object(
    obj: ObjectT, dst: int, group: GroupLike, tag: str = "", *, config: Config | None = None
) -> list[ObjectT] | None:
    """Give one rank a list of all the ranks' Python objects.

    The call blocks. Objects travel as `broadcast_object` describes.

    Parameters
    ----------
    obj : object
        Anything that can be pickled.
    dst : int
        The rank within the group that receives.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    list or None
        On `dst`, a copy of each rank's object, in rank order. The other ranks get None.

    Raises
    ------
    TypeError
        If the object cannot be pickled. Nothing has been sent then.
    ValueError
        If `dst` is not a rank of the group.
    CollectiveMismatch
        If the ranks made different calls.

    Examples
    --------
    >>> print(gather_object({rank}, 0, WORLD))  # on rank 0
    [{0}, {1}]
    """
    call = _GATHER.call
    own_group = resolve_group(call, group)
    root = _GATHER.checked_root(dst, own_group._channel.size)
    arrived = move(_GATHER, (pickled(call, obj),), own_group, tag, config, root)
    return unpickled(call, arrived) if arrived else None


def scatter_object(
    objs: Iterable[ObjectT] | None,
    src: int,
    group: GroupLike,
    tag: str = "",
    *,
    config: Config | None = None,
) -> ObjectT:
    """Give each rank one Python object from one rank's list.

    The call blocks. Objects travel as `broadcast_object` describes.

    Parameters
    ----------
    objs : list or None
        On `src`, a list whose entry r is for rank r. It is ignored on the other ranks, which
        usually pass None.
    src : int
        The rank within the group that sends.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    object
        A copy of the object for this rank.

    Raises
    ------
    TypeError
        If an object cannot be pickled. Nothing has been sent then.
    ValueError
        If `src` is not a rank of the group, or `objs` does not have one entry for each rank.
    CollectiveMismatch
        If the ranks made different calls.

    Examples
    --------
    >>> scatter_object(["left", "right"] if rank == 1 else None, 1, WORLD)  # on rank 0
    'left'
    """
    call = _SCATTER.call
    own_group = resolve_group(call, group)
    channel = own_group._channel
    root = _SCATTER.checked_root(src, channel.size)
    messages = _for_each_rank(call, objs, own_group) if channel.rank == root else ()
    return unpickled(call, move(_SCATTER, messages, own_group, tag, config, root), root)[0]


def all_to_all_object(
    objs: Iterable[ObjectT], group: GroupLike, tag: str = "", *, config: Config | None = None
) -> list[ObjectT]:
    """Send a Python object to each rank, and receive one from each.

    The call blocks. Objects travel as `broadcast_object` describes.

    Parameters
    ----------
    objs : list
        Entry r is for rank r, and may be anything that can be pickled.
    group : group
        The ranks that make the call, in any form that `ProcessGroup` lists.
    tag : str, optional
        A name for the call, which errors and traces show. All ranks pass the same.
    config : Config, optional
        The timeout, transport and other settings for this call.

    Returns
    -------
    list
        Entry r is a copy of what rank r sent to this rank.

    Raises
    ------
    TypeError
        If an object cannot be pickled. Nothing has been sent then.
    ValueError
        If `objs` does not have one entry for each rank.
    CollectiveMismatch
        If the ranks made different calls.

    Examples
    --------
    >>> all_to_all_object([f"{rank} to 0", f"{rank} to 1"], WORLD)  # on rank 0
    ['0 to 0', '1 to 0']
    """
    call = _ALL_TO_ALL.call
    own_group = resolve_group(call, group)
    messages = _for_each_rank(call, objs, own_group)
    return unpickled(call, move(_ALL_TO_ALL, messages, own_group, tag, config))


def _for_each_rank(call: str, objs: Any, group: ProcessGroup) -> tuple[Message, ...]:
    size = group._channel.size
    listed = objs if type(objs) in (list, tuple) else _listed(call, objs, size + 1)
    if len(listed) != size:
        is_endless = len(listed) > size and not isinstance(objs, Sized)
        count = f"more than {size}" if is_endless else len(objs if len(listed) > size else listed)
        raise ValueError(
            f"{call}: objs has {count} entries, but must have one for each of the group's "
            f"{size} ranks; use None for a rank that gets nothing"
        )
    return tuple([pickled(call, obj, index) for index, obj in enumerate(listed)])


def _listed(call: str, objs: Any, most: int) -> list[Any]:
    # Iterating over these would send characters, keys, or entries in no particular order.
    is_misleading = isinstance(objs, str | bytes | bytearray | Mapping | Set)
    if is_misleading or not np.iterable(objs):
        raise TypeError(f"{call}: objs={shown(objs)} must be a list with an object for each rank")
    return list(itertools.islice(objs, most))
