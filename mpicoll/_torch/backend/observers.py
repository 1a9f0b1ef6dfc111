"""Showing the backend's calls to torch.profiler, and to dispatch modes such as CommDebugMode."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from mpicoll._torch import private
from mpicoll._torch.tensors import profiling


def tensors_in(values: Sequence[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def show(
    title: str, arguments: Sequence[Any], start: Callable[[], Any], dispatch: Callable[[], Any]
) -> Any:
    """`start` makes the call. `dispatch` passes it to PyTorch's operator, which modes see."""
    if private.is_profiling():
        lists = [tensors for x in arguments if (tensors := list(tensors_in([x])))]
        start = profiling.event(title, lists[-1] if lists else ())(start)  # the inputs come last
    if not private.count_modes():
        return start()
    with private.below_all_modes(kernel := _Kernel(start)):
        theirs = dispatch()
    return theirs if kernel.work is None else kernel.work  # a mode may have answered it


class _Kernel(private.DispatchMode):
    """It runs in the place of the operator's own, which knows no backend written in Python."""

    def __init__(self, start: Callable[[], Any]) -> None:
        super().__init__()
        self._start, self.work = start, None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "c10d":
            return func(*args, **kwargs or {})
        self.work = work = self._start()
        return work.boxed() if private.count_returns(func) == 1 else (args[0], work.boxed())
