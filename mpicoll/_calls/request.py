"""One array's share of a call, before it is planned."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Any, NamedTuple

from mpicoll._calls.reduce_op import ReduceOp
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._model.pattern import Pattern, Spec

#: `describe(spec, group, *arguments)`, named "describe_" and then its public function's name.
Describe = Callable[..., Pattern]


def call_name(describe: Describe) -> str:
    return describe.__name__.removeprefix("describe_")


class Request(NamedTuple):
    describe: Describe
    array: Any
    arguments: tuple[Hashable, ...]
    premultiplier: ReduceOp | None = None


def common_fields(name: str, spec: Spec, group: ProcessGroup) -> dict[str, Any]:
    """What every describe function passes on to its Pattern."""
    return {"name": name, "rank": group.rank(), "size": group.size(), "inputs": (spec,)}


def shape_text(spec: Spec, *free_axes: int) -> str:
    """The input as all ranks must have it, with "*" for lengths that may differ."""
    lengths = ["*" if axis in free_axes else str(n) for axis, n in enumerate(spec.shape)]
    return f"shape=({', '.join(lengths)}{',' * (len(lengths) == 1)}), dtype={spec.dtype}"


_LIBRARIES = ("mpicoll.", "torch.")


def calling_frame() -> FrameType:
    """The innermost frame of the user's own code."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_LIBRARIES):
        frame = frame.f_back
    return frame
