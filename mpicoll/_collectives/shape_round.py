"""`shape="auto"`, where only the root knows the shape and dtype of its array. The call blocks.

On the window the data travels with that description. Elsewhere it follows in an ordinary call,
which is lazy.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpicoll._arrays.adapters import as_array, on_host
from mpicoll._arrays.lazy import lazy_result
from mpicoll._calls import ragged
from mpicoll._calls.batch import as_if_pending
from mpicoll._calls.outs import refuse_with
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.pattern import Shape
from mpicoll._model.quoting import shown

_BYTE = np.dtype(np.uint8)


def announced(
    routing: ragged.Routing,
    value: Any,
    src: Any,
    group: ProcessGroup,
    tag: str,
    shape: Any,
    out: Any,
    config: Config | None,
    pieces_of: Callable[[np.ndarray], Sequence[np.ndarray]],
    note: str = "shape='auto'",
    sizes: tuple[int, ...] = (),
) -> tuple[Any, Any, Any]:
    """Gives the lazy result if the data has come too, or else a host array that stands for the
    root's, and in either case the caller's own array. What is missing is None.

    `pieces_of` cuts the root's array into a piece for each message. If it gives none, only the
    description is sent. `note` and `sizes` are what else the ranks must agree on.
    """
    call = routing.call
    if not isinstance(shape, str) or shape.strip().lower() != "auto":
        raise ValueError(f"{call}: shape={shown(shape)} must be 'auto' or None")
    if out is not None:
        refuse_with(call, "shape='auto'", out)
    channel = group._channel
    root, size = routing.checked_root(src, channel.size), channel.size
    is_root = channel.rank == root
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
        if ragged.is_one_operation(routing, group, tag, config, root, note, sizes):
            messages = tuple([(_encoded(piece), _as_bytes(piece)) for piece in pieces_of(array)])
        messages = messages or (_encoded(array),) * (size if routing.is_personal else 1)
    (message,) = ragged.move(routing, messages, group, tag, config, root, note, sizes)
    if isinstance(message, bytes):
        return None, array if is_root else _stand_in(message), own
    model = _stand_in(message[0])
    result = np.ndarray(model.shape, model.dtype, message[1])
    return as_if_pending(lazy_result(result, None)), None, own


def _as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ndarray(array.nbytes, _BYTE, np.ascontiguousarray(array))


def _encoded(array: np.ndarray) -> bytes:
    dtype = array.dtype
    if dtype.kind != "V" and dtype.metadata is None:  # a name is much quicker to send
        return _known_text(array.shape, dtype)
    return pickle.dumps((array.shape, dtype))


@functools.lru_cache
def _known_text(shape: Shape, dtype: np.dtype[Any]) -> bytes:
    return pickle.dumps((shape, dtype.str))


def _stand_in(text: bytes) -> np.ndarray:
    """A record's dtype is made anew, since the caller may rename its fields."""
    array = _known_zeros(text)
    return array if array.dtype.names is None else _zeros(text)


def _zeros(text: bytes) -> np.ndarray:
    shape, dtype = pickle.loads(text)
    return np.broadcast_to(np.zeros((), dtype), shape)


_known_zeros = functools.lru_cache(_zeros)
