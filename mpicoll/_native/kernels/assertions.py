"""What the checked build asserts of operations and their steps. MPICOLL_ASSERTIONS=1 selects it.

Each use stands behind `if ASSERTS:`, so the ordinary build has none of this. The assertions about
references and indices are in `objects`.
"""

from __future__ import annotations

from mpicoll._native import layout
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import addresses, helper, record_at, require
from mpicoll._native.layout import (
    CLAIM,
    COLLECT,
    COPY,
    END,
    FIRST_ARRAY,
    FOLD,
    INLINE_BYTES,
    OPERATION_PLACES,
    PENDING,
    PINNED,
    RECEIVE,
    REQUESTS,
    SCRATCH,
    SEND,
    SLOT,
    TABLE,
    WORD,
)
from mpicoll._native.word_types import NULL, Address, Object

_needs_at, _fold_at = record_at(layout.Needs), record_at(layout.Fold)
_step_at, _STEP_BYTES = record_at(layout.Step), layout.size_of(layout.Step)
_copy_at, _COPY_BYTES = record_at(layout.Copy), layout.size_of(layout.Copy)
_loop_at, _LOOP_BYTES = record_at(layout.Loop), layout.size_of(layout.Loop)


@helper
def may_start(handle: Object) -> None:
    operation = py.operation_at(handle)
    require(
        operation.plan != NULL and operation.memory != NULL, "an operation starts without a plan"
    )
    require(operation.status == PENDING and not operation.is_over, "an operation starts twice")
    require(not operation.job, "an operation starts while the progress thread has it")
    channel = py.channel_at(py.plan_at(operation.plan).channel)
    earlier = py.list_item(channel.operations, channel.started % OPERATION_PLACES)
    is_free = earlier == py.none() or py.operation_at(earlier).is_over != 0
    require(is_free, "an operation takes the place of one that is pending")


@helper
def may_retire(handle: Object) -> None:
    operation = py.operation_at(handle)
    require(operation.status != PENDING, "an operation loses its buffers before its steps end")
    channel = py.channel_at(py.plan_at(operation.plan).channel)
    require(channel.unfinished > 0, "a channel retires more operations than it has started")


@helper
def _array_at(handle: Object, base: int) -> Object:
    operation = py.operation_at(handle)
    bases = (addresses(operation.bases)[REQUESTS] - operation.bases) // WORD
    first_output = bases - py.size_of(operation.outputs)
    require(FIRST_ARRAY <= base < bases, "a step names a base that its operation lacks")
    if base >= first_output:
        return py.items_of(operation.outputs)[base - first_output]
    require(operation.inputs != NULL, "a step uses an input that its plan does not keep")
    return py.items_of(operation.inputs)[base - FIRST_ARRAY]


@helper
def lies_in(handle: Object, base: int, low: int, high: int) -> None:
    """The bytes from offset `low` to `high` belong to the memory at that base."""
    operation, first = py.operation_at(handle), 0
    needs = _needs_at(py.content_of(operation.table))
    if low == high or base == RECEIVE:  # only a peer knows the size of its payload
        return
    if base == TABLE:
        end = py.size_of(operation.table)
    elif base == SEND:
        end = needs.payload_bytes
    elif base == SLOT:
        end = INLINE_BYTES
    elif base == SCRATCH:
        end = needs.scratch_bytes
    elif base == PINNED:
        end = py.plan_at(operation.plan).pinned_bytes
    else:
        array = _array_at(handle, base)
        start, stop = py.bounds_of(array)
        first, end = start - py.array_data(array), stop - py.array_data(array)
    require(first <= low <= high <= end, "a step reaches beyond its memory")


@helper
def _copy_lies_within(handle: Object, fields: Address) -> None:
    step = _copy_at(fields)
    for is_source in (True, False):
        low = step.source_offset if is_source else step.target_offset
        high = low + step.item_bytes
        for level in range(step.loop_count):
            loop = _loop_at(fields + _COPY_BYTES + level * _LOOP_BYTES)
            if not (loop.extent and step.item_bytes):
                return
            reach = (loop.extent - 1) * (loop.source_stride if is_source else loop.target_stride)
            low, high = low + min(reach, 0), high + max(reach, 0)
        lies_in(handle, step.source if is_source else step.target, low, high)


@helper
def may_take_step(handle: Object) -> None:
    operation = py.operation_at(handle)
    require(operation.lock == 1, "a step is taken without the operation's lock")
    require(not operation.is_over, "a step is taken after the operation was retired")
    table, step = py.content_of(operation.table), _step_at(operation.step)
    offset, fields = operation.step - table, operation.step + _STEP_BYTES
    is_within = _needs_at(table).steps <= offset <= py.size_of(operation.table) - step.nbytes
    require(is_within and step.nbytes >= _STEP_BYTES and step.kind >= END, "a step is malformed")
    if step.kind == COPY:
        _copy_lies_within(handle, fields)
    elif step.kind in (FOLD, CLAIM, COLLECT):
        fold = _fold_at(fields)
        end = fold.target_offset + fold.items * fold.target_item_bytes
        lies_in(handle, fold.target, fold.target_offset, end)
