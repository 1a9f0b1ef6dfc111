"""Starting an operation, or putting it into a batch, and making its lazy results."""

from __future__ import annotations

from collections.abc import Callable

from mpicoll._native import layout, records
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import (
    fields_of,
    helper,
    indirect_call,
    objects,
    record_at,
    stack_bytes,
)
from mpicoll._native.layout import WORD
from mpicoll._native.sharing import InKernel
from mpicoll._native.word_types import NO_ADDRESS, NULL, Address, Object
from mpicoll._tuning import BUCKET_BYTES, BUCKET_CALLS

_bucket_at: Callable[[Object], records.BucketRecord[InKernel]] = fields_of(records.BucketRecord)
_needs_at = record_at(layout.Needs)
_call_start: Callable[[Address, Object, Address, int], Object] = indirect_call(3)
_call_copy: Callable[[Address, Object, int], Object] = indirect_call(2)
_call_inspect: Callable[[Address, Object, Object], int] = indirect_call(2)
_C_ORDER = 0


@helper
def start(operation: Object) -> Object:
    starter = py.plan_at(py.operation_at(operation).plan).starter
    if starter:
        return py.call_with(starter, 1, operation, NULL)
    return _call_start(py.runtime().start, operation, NO_ADDRESS, 0)


@helper
def found_results(handle: Object, messages: Object) -> Object:
    """Run an operation whose last step makes its results, and give those."""
    operation, passed = py.operation_at(handle), stack_bytes(WORD)
    inspect = py.plan_at(operation.plan).inspect
    if inspect and not _call_inspect(inspect, handle, messages):
        return NULL
    objects(passed)[0] = started = start(handle)
    outcome = py.call_method(py.runtime().wait_name, passed, 1, NULL) if started else NULL
    py.release(started)
    if not outcome:
        return NULL
    py.release(outcome)
    found, operation.found = operation.found, NULL
    if py.type_of(found) == py.tuple_type():
        return found
    py.set_error(found)
    py.release(found)
    return NULL


@helper
def new_lazy(kind: Object, array: Object, pending: Object) -> Object:
    lazy = py.new_instance(kind, 0)
    if lazy:
        py.array_slot(lazy)[0], py.pending_slot(lazy)[0] = py.retained(array), py.retained(pending)
    return lazy


@helper
def _discard(results: Object, is_list: bool) -> None:
    """Those of an operation that did not start must not wait for it as they are dropped."""
    for index in range((py.size_of(results) if is_list else 1) if results else 0):
        lazy = py.list_item(results, index) if is_list else results
        if lazy:
            pending, py.pending_slot(lazy)[0] = py.pending_slot(lazy)[0], py.retained(py.none())
            py.release(pending)
    py.release(results)


@helper
def _wrap(handle: Object, pending: Object, is_list: bool) -> Object:
    runtime, operation = py.runtime(), py.operation_at(handle)
    kind = runtime.lazy_out_type if py.plan_at(operation.plan).has_outs else runtime.lazy_type
    outputs = operation.outputs
    if not is_list:
        return new_lazy(kind, py.items_of(outputs)[0], pending)
    results = py.new_list(py.size_of(outputs))
    for index in range(py.size_of(outputs) if results else 0):
        lazy = new_lazy(kind, py.items_of(outputs)[index], pending)
        if not lazy:
            _discard(results, is_list)
            return NULL
        py.set_list_item(results, index, lazy)
    return results


@helper
def _join(handle: Object, bucket_handle: Object) -> Object:
    """Capture the inputs, and leave the operation to the bucket. Gives a new reference, or NULL."""
    operation, bucket = py.operation_at(handle), _bucket_at(bucket_handle)
    inputs = py.items_of(operation.inputs)
    for index in range(py.size_of(operation.inputs)):
        copy = _call_copy(py.runtime().copy_array, inputs[index], _C_ORDER)
        if not copy:
            return NULL
        original, inputs[index] = inputs[index], copy
        py.release(original)
    if py.append(bucket.operations, handle):
        return NULL
    bucket.has_outs |= py.plan_at(operation.plan).has_outs
    bucket.nbytes += _needs_at(py.content_of(operation.table)).batch_bytes
    if bucket.nbytes >= BUCKET_BYTES or py.size_of(bucket.operations) >= BUCKET_CALLS:
        return py.call_with(py.upcalls().tend_bucket, 1, handle, NULL)
    return py.retained(bucket_handle)


@helper
def _open_buckets() -> Object:
    """Those of this thread's batch, or NULL."""
    thread = py.new_int(py.thread_id()) if py.dict_size(py.runtime().open_scopes) else NULL
    buckets = py.dict_item(py.runtime().open_scopes, thread) if thread else NULL
    py.release(thread)
    return buckets


@helper
def lazy_results(handle: Object, is_list: bool) -> Object:
    """They are made first, so that nothing can fail once the operation has started."""
    operation, buckets = py.operation_at(handle), _open_buckets()
    plan, bucket = py.plan_at(operation.plan), NULL
    if buckets and plan.bucket:
        bucket = py.retained(py.dict_item(buckets, plan.bucket))
        if not bucket or _bucket_at(bucket).config != plan.config:
            py.release(bucket)
            bucket = py.call_with(py.upcalls().tend_bucket, 1, handle, NULL)
            if not bucket:
                return NULL
    elif buckets or plan.is_split:
        return py.call_with(
            py.upcalls().distribute, 2, handle, py.true() if is_list else py.false()
        )
    results, outcome = _wrap(handle, bucket if bucket else handle, is_list), NULL
    if results:
        outcome = _join(handle, bucket) if bucket else start(handle)
    py.release(bucket)
    if not outcome:
        _discard(results, is_list)
        return NULL
    py.release(outcome)
    return results
