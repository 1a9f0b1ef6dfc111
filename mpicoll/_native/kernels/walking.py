"""Kernels that visit strided or indexed elements, for what a COPY step cannot do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mpicoll._native import layout
from mpicoll._native.kernels.elements import combiner, element
from mpicoll._native.kernels.intrinsics import (
    copy_bytes,
    inlined,
    pointer_to,
    record_at,
    words,
)
from mpicoll._native.word_types import Address

_walk_at, _WALK_BYTES = record_at(layout.Walk), layout.size_of(layout.Walk)
_loop_at, _LOOP_BYTES = record_at(layout.Loop), layout.size_of(layout.Loop)


def _walker(visit: Any) -> Any:
    """A function that calls `visit(target, source, item_bytes)` for each item of a Walk."""

    @inlined
    def walk(target: Address, source: Address, address: Address, item: int) -> None:
        plan, loops = _walk_at(address), address + _WALK_BYTES
        inner, outer = _loop_at(loops), _loop_at(loops + (plan.loop_count - 1) * _LOOP_BYTES)
        source_rows, target_rows, levels = plan.source_rows, plan.target_rows, plan.loop_count
        outer_in, outer_out = outer.source_stride, outer.target_stride
        extent, step_in, step_out = inner.extent, inner.source_stride, inner.target_stride
        if levels == 1:
            for row in range(extent):
                to = target + (words(target_rows)[row] if target_rows else row) * step_out
                visit(
                    to, source + (words(source_rows)[row] if source_rows else row) * step_in, item
                )
            return
        lines = 1
        for level in range(1, levels - 1):
            lines *= _loop_at(loops + level * _LOOP_BYTES).extent
        for row in range(outer.extent):
            for line in range(lines):
                to = target + (words(target_rows)[row] if target_rows else row) * outer_out
                start = source + (words(source_rows)[row] if source_rows else row) * outer_in
                rest = line
                for level in range(1, levels - 1):
                    loop = _loop_at(loops + level * _LOOP_BYTES)
                    rest, index = divmod(rest, loop.extent)
                    to, start = to + index * loop.target_stride, start + index * loop.source_stride
                for index in range(extent):
                    visit(to + index * step_out, start + index * step_in, item)

    return walk


@inlined
def _move_item(target: Address, source: Address, item: int) -> None:
    copy_bytes(target, source, item)


_move = _walker(_move_item)


def move(target: Address, source: Address, walk: Address) -> int:
    item = _walk_at(walk).item_bytes
    # A copy of a constant size needs no call.
    if item == 4:
        _move(target, source, walk, 4)
    elif item == 8:
        _move(target, source, walk, 8)
    elif item == 16:
        _move(target, source, walk, 16)
    elif item == 24:
        _move(target, source, walk, 24)
    else:
        _move(target, source, walk, item)
    return 0


def combine(op: str, source_type: str, target_type: str) -> Callable[..., int]:
    """Combine each element of the target with that of the source. The op "last" converts."""
    source, target = element(source_type), element(target_type)
    function = combiner(op, source)
    read, write = pointer_to(source.stored), pointer_to(target.stored)
    widen, widen_target, narrow = source.widen, target.widen, target.narrow

    @inlined
    def visit(to: Address, start: Address, item: int) -> None:
        write(to)[0] = narrow(function(widen_target(write(to)[0]), widen(read(start)[0])))

    walk = _walker(visit)

    def kernel(to: Address, start: Address, address: Address) -> int:
        walk(to, start, address, 0)
        return 0

    return kernel
