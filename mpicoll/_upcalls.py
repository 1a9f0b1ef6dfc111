"""All that the kernels know of the layers above them: the functions that they call, and classes.

This is the one place where the lowest layers are given a way up, which the import linter cannot
see. `_native.upcalls` says when each function is called.
"""

from __future__ import annotations

import sys

from mpicoll._arrays.lazy import AsyncCollectiveTensor, LazyOut
from mpicoll._calls import batch, bound, entry, keys, planning, reduce_op
from mpicoll._calls.collective import Inputs
from mpicoll._collectives.exchange import at_once
from mpicoll._engine.operation import Operation
from mpicoll._engine.runtime import escape_tag
from mpicoll._groups.mesh import DeviceMesh
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._native.memory import pool, residency
from mpicoll._native.records import runtime
from mpicoll._native.structs import slot_offset
from mpicoll._native.upcalls import Upcalls, upcalls
from mpicoll._transports import payloads


def install() -> None:
    _set_functions(upcalls)
    _set_classes()
    _set_objects()


def _set_functions(calls: Upcalls[Operation, bound.BoundCall]) -> None:
    calls.as_numpy = entry.as_numpy
    calls.with_factors = reduce_op.with_factors
    calls.make_plan = planning.make_plan
    calls.slow_path = entry.slow_path
    calls.get_frame = sys._getframe
    calls.take_result_block = pool.take_result_block

    calls.tend_bucket = batch.tend_bucket
    calls.distribute = batch.distribute
    calls.refuse_destination = at_once.refuse_destination
    calls.escape_tag = escape_tag
    calls.make_room = Operation.make_room
    calls.take_payload_block = payloads.take_block
    calls.fail_to_start = Operation.fail_to_start

    calls.wait_slowly = Operation.wait_slowly
    calls.watch_residency = residency.watch
    calls.wait_for_result_slowly = AsyncCollectiveTensor.wait
    calls.float_slowly = AsyncCollectiveTensor.__float__
    calls.wait_for_dropped = batch.wait_for_dropped

    calls.refuse_bound_call = bound.refuse_use
    calls.refuse_changed_arrays = bound.refuse_changed_arrays
    calls.end_job_for_thread = bound.end_job_for_thread


def _set_classes() -> None:
    runtime.group_type = ProcessGroup
    runtime.lazy_out_type = LazyOut
    runtime.lazy_type = AsyncCollectiveTensor
    runtime.list_of_inputs_type = Inputs
    runtime.mesh_type = DeviceMesh
    runtime.operation_type = Operation
    runtime.premultiplier_type = reduce_op.Premultiplier

    runtime.lazy_array_offset = slot_offset(AsyncCollectiveTensor, "_array")
    runtime.lazy_pending_offset = slot_offset(AsyncCollectiveTensor, "_pending")
    runtime.mesh_key_offset = slot_offset(DeviceMesh, "_key")


def _set_objects() -> None:
    runtime.key_functions = keys.key_functions
    runtime.payload_blocks = payloads.blocks
    runtime.open_scopes = batch.open_scopes
    runtime.parts_subject = planning.PARTS
