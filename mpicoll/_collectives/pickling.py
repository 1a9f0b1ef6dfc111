"""Between Python objects and messages. Large arrays stay apart from the pickle, uncopied."""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from typing import Any

import numpy as np

from mpicoll._calls.ragged import Message
from mpicoll._errors import CollectiveError
from mpicoll._tuning import OUT_OF_BAND_BYTES

_PROTOCOL = 5


class _Buffers(list[np.ndarray]):
    """As pickle's callback, it takes the large buffers and leaves the others in the pickle."""

    __slots__ = ()

    def __call__(self, buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < OUT_OF_BAND_BYTES:
            return True
        self.append(np.frombuffer(raw, np.uint8))
        return False


def pickled(call: str, obj: Any, index: int | None = None) -> Message:
    """`index` is its place in `objs`, if the call takes such a list."""
    buffers = _Buffers()
    try:
        stream = pickle.dumps(obj, _PROTOCOL, buffer_callback=buffers)
    except (CollectiveError, MemoryError):  # a lazy result inside it is awaited
        raise
    except Exception as error:
        name = "obj" if index is None else f"objs[{index}]"
        raise TypeError(
            f"{call}: {name}, of type {type(obj).__name__}, cannot be pickled ({error}); "
            "send plain data, or classes and functions that a module defines at its top level"
        ) from error
    return (stream, *buffers) if buffers else stream


def unpickled(call: str, messages: Iterable[Message], first_sender: int = 0) -> list[Any]:
    objs: list[Any] = []
    try:
        for message in messages:
            if type(message) is bytes:
                objs.append(pickle.loads(message))
            else:
                objs.append(pickle.loads(message[0], buffers=message[1:]))  # type: ignore[arg-type]
    except Exception as error:
        sender = first_sender + len(objs)
        error.add_note(f"{call}: this came from unpickling the object of group rank {sender}")
        raise
    return objs
