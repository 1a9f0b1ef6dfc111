"""The Runtime's own constants and caches, and the kernels that every call needs."""

from __future__ import annotations

import functools
import sys
from typing import Any

import numpy as np

from mpicoll._engine.operation import Operation
from mpicoll._errors import CollectiveError
from mpicoll._native import capi, layout
from mpicoll._native.loader import load
from mpicoll._native.memory import free_list
from mpicoll._native.records import runtime
from mpicoll._tuning import KEPT_RESULT_BLOCK_BYTES, KEPT_RESULT_BLOCKS, PLAN_BUCKETS

#: `_calls.entry` describes them.
ENTRY_POINTS = {
    layout.LAUNCH: "launch",
    layout.START_INTO: "start_into",
    layout.START_IF_PLANNED: "start_if_planned",
    layout.PREPARE: "prepare",
    layout.PREPARE_PLAN: "prepare_plan",
}


class _IsLibrary(dict[Any, bool]):
    """By a module's name: whether a call site in it would tell the user nothing."""

    def __missing__(self, name: Any) -> bool:
        is_program = str(name).startswith(("mpicoll._bench.", "mpicoll._cli."))
        return self.setdefault(
            name, str(name).startswith(("mpicoll.", "torch.")) and not is_program
        )


def escape_tag(tag: str) -> str:
    return tag.encode(errors="backslashreplace").decode()


def _require_gil() -> None:
    """The GIL is the lock of every record that the kernels share, such as the recycled ones."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise CollectiveError(
            "mpicoll needs the GIL, which this free-threaded Python has turned off; "
            "set PYTHON_GIL=1 on all ranks, or start them with `python -X gil=1`"
        )


runtime.array_type, runtime.scalar_type, runtime.float64_type = np.ndarray, np.generic, np.float64
runtime.int64_dtype, runtime.uint8_dtype = np.dtype(np.int64), np.dtype(np.uint8)
runtime.number, runtime.spare_tuples = np.zeros(()), None
runtime.dtypes, runtime.plans, runtime.is_library = {}, [()] * PLAN_BUCKETS, _IsLibrary()
runtime.type_error = TypeError
runtime.module_name, runtime.wait_name, runtime.one = "__name__", "wait", 1


@functools.cache
def entry_point(number: int) -> Any:
    """One of those in ENTRY_POINTS. The first loads the kernels that every collective needs."""
    return capi.builtin(
        ENTRY_POINTS[number], _load_kernels(), None if number == layout.LAUNCH else number
    )


@functools.cache
def _load_kernels() -> int:
    _require_gil()
    runtime.result_blocks = [None] * min(
        KEPT_RESULT_BLOCKS, free_list.cap_bytes() // (4 * KEPT_RESULT_BLOCK_BYTES)
    )
    runtime.array_from_any, runtime.copy_array, runtime.new_array, runtime.set_base = map(
        capi.numpy_function,
        (69, 85, 94, 282),  # PyArray_FromAny, _NewCopy, _NewFromDescr and _SetBaseObject
    )
    runtime.call_finalizer = capi.slot_of(type("Any", (), {"__del__": id}), capi.TP_FINALIZE)
    launch = load("launching.launch")  # the slowest to compile, while other ranks do the rest
    runtime.add_to_key, runtime.advance, runtime.start = (
        load(name).address for name in ("keys.add_value", "steps.advance", "operations.start")
    )
    runtime.wait = load("operations.wait").address
    for name in ("start", "wait", "retire"):
        capi.add_method(Operation, name, load(f"operations.{name}").address)
    return launch.address
