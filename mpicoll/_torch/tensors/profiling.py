"""Events for torch.profiler."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from mpicoll._torch import private


@contextlib.contextmanager
def event(call: str, tensors: Sequence[torch.Tensor] = ()) -> Iterator[None]:
    """Named as gloo and NCCL name theirs, and with the shapes of `tensors`."""
    handle = private.begin_event(f"mpicoll:{call}", *tensors)
    try:
        yield
    finally:
        private.end_event(handle)
