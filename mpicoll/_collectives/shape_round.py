"""The blocking round of `shape="auto"`, in which a root tells the shape and dtype of its array."""

from __future__ import annotations

import functools
import pickle
from typing import Any

import numpy as np

from mpicoll._arguments import check_group_rank, integer
from mpicoll._arrays.adapters import as_array, on_host
from mpicoll._calls import entry
from mpicoll._calls.collective import Collective
from mpicoll._calls.describing import as_written, from_root, same_shape
from mpicoll._calls.outs import refuse_with
from mpicoll._config import Config
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._groups.resolve import GroupLike, resolve_group
from mpicoll._model.pattern import Movement, Shape, Spec
from mpicoll._model.quoting import shown

_HEAD_BYTES = 8  # the length of what follows
_FIRST_BYTES = 192  # this fits into a slot. Only a record's description needs a second message.


def announced(
    call: str,
    value: Any,
    src: Any,
    group: GroupLike,
    tag: str,
    shape: Any,
    out: Any,
    config: Config | None,
) -> tuple[np.ndarray, Any]:
    """A host array that stands for the root's, and the caller's own array, if it has one."""
    if not isinstance(shape, str) or shape.strip().lower() != "auto":
        raise ValueError(f"{call}: shape={shown(shape)} must be 'auto' or None")
    refuse_with(call, "shape='auto'", out)
    root, own_group = integer(call, "src", src), resolve_group(call, group)
    check_group_rank(call, "src", root, own_group._channel.size)
    is_root, text = own_group._channel.rank == root, b""
    if is_root and value is None:
        raise TypeError(
            f"{call}: the input is None on src={root}, the rank that must pass the array"
        )
    own, library = (None, None) if value is None else as_array(call, value)
    if library:
        library.check_startable(call, own)
    if is_root:
        array = on_host(call, own)
        text = _encoded(array.shape, array.dtype)

    def spread(part: bytes, nbytes: int) -> bytes:
        sent, received = np.frombuffer(part.ljust(nbytes), np.uint8), np.empty(nbytes, np.uint8)
        entry.start_into(_ROUND, sent, (received,), own_group, tag, config, call, root).wait()
        return received.tobytes()

    first = spread(text[:_FIRST_BYTES], _FIRST_BYTES)
    length = int.from_bytes(first[:_HEAD_BYTES], "little") + _HEAD_BYTES
    rest = spread(text[_FIRST_BYTES:], length - _FIRST_BYTES) if length > _FIRST_BYTES else b""
    return array if is_root else _stand_in((first + rest)[_HEAD_BYTES:length]), own


def _encoded(shape: Shape, dtype: np.dtype[Any]) -> bytes:
    is_named = dtype.kind != "V" and dtype.metadata is None  # a name is much quicker to send
    text = pickle.dumps((shape, dtype.str if is_named else dtype))
    return len(text).to_bytes(_HEAD_BYTES, "little") + text


def _stand_in(text: bytes) -> np.ndarray:
    """A record's dtype is made anew, since the caller may rename its fields."""
    array = _known_zeros(text)
    return array if array.dtype.names is None else _zeros(text)


def _zeros(text: bytes) -> np.ndarray:
    shape, dtype = pickle.loads(text)
    return np.broadcast_to(np.zeros((), dtype), shape)


_known_zeros = functools.lru_cache(_zeros)


def _describe(spec: Spec, group: ProcessGroup, call: str, src: int) -> Movement:
    return from_root(call, spec, group, src, "shape='auto'")


_ROUND = Collective("shape='auto'", as_written, _describe, same_shape, adjoint=None)
