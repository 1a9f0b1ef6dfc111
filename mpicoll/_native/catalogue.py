"""Which kernels there are, so that they can be compiled before a call asks for them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from mpicoll._model.arithmetic import LOCATED, Arithmetic, accumulation_dtype, simplify

#: A kernel's name and its parameters.
Entry = tuple[str, ...]

#: Every first call needs these. The slowest to compile come first.
ESSENTIAL = (
    *("launching.launch", "steps.advance", "keys.add_value", "operations.start"),
    *("operations.wait", "operations.retire", "operations.to_float", "operations.drop"),
    *("operations.wait_for_result", "operations.finalize"),
)
#: It joins buffers in which each rank has filled its own place, and left the others zero.
GATHERING = Arithmetic("bor", "uint8")
_OTHERS = {
    "background": "submit withdraw run",
    "bound": "use start call wait use_from_compiled reduce_number",
    "bundling": "bundle open_message",
    "checking": "chain look_at_arrived seal verify stamp expect",
    "counting": "unmark",
    "device": "capture copy launch record await_event download upload queue_rest",
    "exact_sum": "round_all",
    "exporting": "get_buffer",
    "folding": "combine share",
    "joining": "collect",
    "leading": "meet greet take_ticket await_turn pass_turn judge signal hear",
    "locating": "unpack",
    "mapping": "grow catch_up",
    "migrating": "inspect pack collect",
    "overflow": "fail check_products",
    "pacing": "admit pass_turn release",
    "padding": "isend",
    "pipelining": "advance",
    "ragged": "inspect pack collect",
    "row_messages": "send_heads post_long_messages",
    "rows": "sort_rows pack_rows keep_rows unpack_rows",
    "tree": "climb await_root",
    "walking": "move",
    "window": "has_been_read reach_checkpoint",
}


def likely_after(entry: Entry) -> list[Entry]:
    """Every program needs all the essential kernels, and most take both sums and maxima."""
    if entry[0] in ESSENTIAL:
        return [(name,) for name in ESSENTIAL]
    if entry[0] == "reduce.fold" and entry[2] in ("float32", "float64"):
        return [(entry[0], "max" if entry[1] == "sum" else "sum", *entry[2:])]
    return []


def for_any_call() -> Iterator[Entry]:
    yield from ((name,) for name in ESSENTIAL)
    for module, names in _OTHERS.items():
        yield from ((f"{module}.{name}",) for name in names.split())
    yield fold("bor", np.dtype(np.uint8), np.dtype(np.uint8))  # with which leaders gather
    yield "checking.mpi_op", *GATHERING


def for_reducing(op: str, dtype: np.dtype[Any]) -> Iterator[Entry]:
    """Those of every collective that takes an op, on any transport."""
    wide = accumulation_dtype(dtype)
    plain = simplify(op, wide)
    yield from (fold(op, *pair) for pair in ((dtype, dtype), (wide, wide), (wide, dtype)))
    yield fold(stand_in(op, wide), wide, dtype)
    yield from (("reduce.mpi_op", *plain), ("checking.mpi_op", *plain))
    if plain.element in ("float32", "float64") and plain.op in ("sum", "product"):
        yield "reduce.unify_nans", plain.element
    if wide != dtype or op == "premul_sum":
        yield convert(dtype)
    yield from combine(op, dtype)
    if plain.op == "sum" and dtype.kind not in "Mm":
        yield accumulate(dtype)
        yield fold("sum", np.dtype(np.int64), np.dtype(np.int64))
    if op in ("min", "max"):
        yield "locating.pack", op, simplify(op, dtype).element, "int64"
        yield from (fold("min", LOCATED, LOCATED), ("reduce.mpi_op", "min", "located"))
        yield "checking.mpi_op", "min", "located"
    if op == "product" and dtype == np.int64:  # which may be one of Python's integers
        yield from (fold("checked_product", dtype, dtype), *combine("checked_product", dtype))
        yield from ((f"{x}.mpi_op", "checked_product", "int64") for x in ("reduce", "checking"))


def fold(op: str, wire: np.dtype[Any], result: np.dtype[Any]) -> Entry:
    plain = simplify(op, wire)
    return "reduce.fold", *plain, plain.element if wire == result else result.name


def stand_in(op: str, wire: np.dtype[Any]) -> str:
    """With a single source the op is never applied, so all ops share the kernel of one."""
    return "lor" if simplify(op, wire).is_on_truths else "min" if wire.kind in "MmV" else "sum"


def convert(dtype: np.dtype[Any]) -> Entry:
    return "reduce.convert", "u" * (dtype.kind == "i") + dtype.name


def combine(op: str, dtype: np.dtype[Any]) -> list[Entry]:
    """The kernel that combines cells and, in half precision, those that widen and narrow them."""
    wide = accumulation_dtype(dtype)
    op, element = plain = simplify(op, wide)
    if plain.itemsize != wide.itemsize:  # it would take an element for several smaller ones
        element = wide.name
    if wide == dtype:
        return [("walking.combine", op, element, element)]
    kinds = (op, dtype.name, element), ("last", dtype.name, element), ("last", element, dtype.name)
    return [("walking.combine", *kind) for kind in kinds]


def accumulate(dtype: np.dtype[Any]) -> Entry:
    return "exact_sum.accumulate", f"float{4 * dtype.itemsize}" if dtype.kind == "c" else dtype.name
