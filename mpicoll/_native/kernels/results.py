"""Starting an operation, or putting it into a batch, and making its lazy results."""

from __future__ import annotations

from mpicoll._native import layout, records
from mpicoll._native.kernels import objects as py
from mpicoll._native.kernels.intrinsics import helper, indirect_call, record_at, stack_bytes, words
from mpicoll._native.layout import WORD
from mpicoll._tuning import BUCKET_BYTES, BUCKET_CALLS

_bucket_at, _needs_at = record_at(records.BucketRecord), record_at(layout.Needs)
_call_start, _call_copy = indirect_call(3), indirect_call(2)
_call_inspect = indirect_call(1)
_C_ORDER = 0


@helper
def start(operation: int) -> int:
    starter = py.plan_at(py.operation_at(operation).plan).starter
    if starter:
        return py.call_with(starter, 1, operation, 0)
    return _call_start(py.runtime().start, operation, 0, 0)


@helper
def found_results(address: int) -> int:
    """Run an operation whose last step makes its results, and give those."""
    operation, passed = py.operation_at(address), stack_bytes(WORD)
    if not _call_inspect(py.plan_at(operation.plan).inspect, address):
        return 0
    words(passed)[0] = started = start(address)
    outcome = py.call_method(py.runtime().wait_name, passed, 1, 0) if started else 0
    py.release(started)
    if not outcome:
        return 0
    py.release(outcome)
    found, operation.found = operation.found, 0
    if py.type_of(found) == py.tuple_type():
        return found
    py.set_error(found)
    py.release(found)
    return 0


@helper
def new_lazy(kind: int, array: int, pending: int) -> int:
    lazy = py.new_instance(kind, 0)
    if lazy:
        py.array_slot(lazy)[0], py.pending_slot(lazy)[0] = py.retained(array), py.retained(pending)
    return lazy


@helper
def _discard(results: int, is_list: bool) -> None:
    """Those of an operation that did not start must not wait for it as they are dropped."""
    for index in range((py.size_of(results) if is_list else 1) if results else 0):
        lazy = py.list_item(results, index) if is_list else results
        if lazy:
            pending, py.pending_slot(lazy)[0] = py.pending_slot(lazy)[0], py.retained(py.none())
            py.release(pending)
    py.release(results)


@helper
def _wrap(address: int, pending: int, is_list: bool) -> int:
    runtime, operation = py.runtime(), py.operation_at(address)
    kind = runtime.lazy_out_type if py.plan_at(operation.plan).has_outs else runtime.lazy_type
    outputs = operation.outputs
    if not is_list:
        return new_lazy(kind, py.items_of(outputs)[0], pending)
    results = py.new_list(py.size_of(outputs))
    for index in range(py.size_of(outputs) if results else 0):
        lazy = new_lazy(kind, py.items_of(outputs)[index], pending)
        if not lazy:
            _discard(results, is_list)
            return 0
        py.set_list_item(results, index, lazy)
    return results


@helper
def _join(address: int, bucket_address: int) -> int:
    """Capture the inputs, and leave the operation to the bucket. Gives a new reference, or 0."""
    operation, bucket = py.operation_at(address), _bucket_at(bucket_address)
    inputs = py.items_of(operation.inputs)
    for index in range(py.size_of(operation.inputs)):
        copy = _call_copy(py.runtime().copy_array, inputs[index], _C_ORDER)
        if not copy:
            return 0
        original, inputs[index] = inputs[index], copy
        py.release(original)
    if py.append(bucket.operations, address):
        return 0
    bucket.has_outs |= py.plan_at(operation.plan).has_outs
    bucket.nbytes += _needs_at(py.content_of(operation.table)).batch_bytes
    if bucket.nbytes >= BUCKET_BYTES or py.size_of(bucket.operations) >= BUCKET_CALLS:
        return py.call_with(py.runtime().tend_bucket, 1, address, 0)
    return py.retained(bucket_address)


@helper
def _open_buckets() -> int:
    """Those of this thread's batch, or 0."""
    thread = py.new_int(py.thread_id()) if py.dict_size(py.runtime().open_scopes) else 0
    buckets = py.dict_item(py.runtime().open_scopes, thread) if thread else 0
    py.release(thread)
    return buckets


@helper
def lazy_results(address: int, is_list: bool) -> int:
    """They are made first, so that nothing can fail once the operation has started."""
    runtime, operation, buckets = py.runtime(), py.operation_at(address), _open_buckets()
    plan, bucket = py.plan_at(operation.plan), 0
    if buckets and plan.bucket:
        bucket = py.retained(py.dict_item(buckets, plan.bucket))
        if not bucket or _bucket_at(bucket).config != plan.config:
            py.release(bucket)
            bucket = py.call_with(runtime.tend_bucket, 1, address, 0)
            if not bucket:
                return 0
    elif buckets or plan.is_split:
        return py.call_with(runtime.distribute, 2, address, py.true() if is_list else py.false())
    results, outcome = _wrap(address, bucket if bucket else address, is_list), 0
    if results:
        outcome = _join(address, bucket) if bucket else start(address)
    py.release(bucket)
    if not outcome:
        _discard(results, is_list)
        return 0
    py.release(outcome)
    return results
