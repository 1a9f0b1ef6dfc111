"""`shape="auto"`, where only the root knows the shape and dtype of its array. The call blocks.

On the window the data travels with that description. Elsewhere it follows in an ordinary call,
which is lazy.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mpicoll._arguments import check_group_rank, integer
from mpicoll._arrays.adapters import as_array, on_host
from mpicoll._arrays.lazy import lazy_result
from mpicoll._calls import planning, ragged
from mpicoll._calls.batch import as_if_pending
from mpicoll._calls.outs import refuse_with
from mpicoll._config import Config
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._model.pattern import Spec
from mpicoll._model.quoting import shown

_BYTE = np.dtype(np.uint8)


class Announced(NamedTuple):
    #: The lazy result, if the data has come too.
    result: Any
    #: If not, a host array that stands for the root's.
    stand_in: Any
    #: The caller's own array, if it has one.
    own: Any


def announced(
    routing: ragged.Routing,
    value: Any,
    src: Any,
    group: GroupLike,
    tag: str,
    shape: Any,
    out: Any,
    config: Config | None,
    pieces_of: Callable[[np.ndarray], Sequence[np.ndarray]],
    note: str = "shape='auto'",
    sizes: tuple[int, ...] = (),
) -> Announced:
    """`pieces_of` cuts the root's array into a piece for each message.

    If it gives none, only the description is sent.
    `note` and `sizes` are what else the ranks must agree on.
    """
    call = routing.call
    if not isinstance(shape, str) or shape.strip().lower() != "auto":
        raise ValueError(f"{call}: shape={shown(shape)} must be 'auto' or None")
    refuse_with(call, "shape='auto'", out)
    root, own_group = integer(call, "src", src), resolve_group(call, group)
    check_group_rank(call, "src", root, size := own_group._channel.size)
    is_root = own_group._channel.rank == root
    if is_root and value is None:
        raise TypeError(
            f"{call}: the input is None on src={root}, the rank that must pass the array"
        )
    own, library = (None, None) if value is None else as_array(call, value)
    if library:
        library.check_startable(call, own)
    messages: tuple[ragged.Message, ...] = ()
    if is_root:
        array = on_host(call, own)
        if planning.may_block_on_window(call, routing.agreed(root, note), own_group, tag, config):
            messages = tuple([(_encoded(piece), _as_bytes(piece)) for piece in pieces_of(array)])
        messages = messages or (_encoded(array),) * (size if routing.is_personal else 1)
    (message,) = ragged.move(routing, messages, own_group, tag, config, root, note, sizes)
    if isinstance(message, bytes):
        return Announced(None, array if is_root else _stand_in(message), own)
    result = np.ndarray(*_decoded(message[0]), message[1])
    return Announced(as_if_pending(lazy_result(result, None)), None, own)


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ndarray(array.nbytes, _BYTE, np.ascontiguousarray(array))


def _encoded(array: np.ndarray) -> bytes:
    dtype = array.dtype
    is_named = dtype.kind != "V" and dtype.metadata is None  # a name is much quicker to send
    return pickle.dumps((array.shape, dtype.str if is_named else dtype))


def _decoded(text: bytes) -> Spec:
    """A record's dtype is made anew, since the caller may rename its fields."""
    spec = _known_spec(text)
    return spec if spec.dtype.names is None else _spec(text)


def _spec(text: bytes) -> Spec:
    shape, dtype = pickle.loads(text)
    return Spec(shape, np.dtype(dtype))


_known_spec = functools.lru_cache(_spec)


def _stand_in(text: bytes) -> np.ndarray:
    shape, dtype = _decoded(text)
    return np.ndarray(shape, dtype, np.zeros(1, dtype), 0, (0,) * len(shape))
