"""Starting a call on device arrays. It finds its plan, and is planned, as a NumPy call is."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from itertools import starmap
from threading import get_ident
from typing import Any

from mpicoll._calls import entry
from mpicoll._calls.batch import Buckets, open_scopes
from mpicoll._calls.collective import Inputs
from mpicoll._calls.planning import PARTS, Notes
from mpicoll._engine.operation import Operation
from mpicoll._native.layout import DONE
from mpicoll.cuda import _pinned
from mpicoll.cuda._batches import join_batch
from mpicoll.cuda._capture import Bases, Equipped, capture
from mpicoll.cuda._device import DeviceArray, Gpu, callers_stream, check, cupy, outline, runtime
from mpicoll.cuda._host import copy_of
from mpicoll.cuda._lowering import lowering_for
from mpicoll.cuda._tensor import AsyncCudaTensor, CudaOut
from mpicoll.cuda._transfer import Transfer

Arrays = Sequence[DeviceArray]

_new = object.__new__


def find(gpu: Gpu, subject: Any, inputs: Any, outs: Arrays, call: Any, is_in_batch: bool) -> Any:
    """The operation for the arguments of `entry.launch`, or None if they must be made plain.

    `call` holds those from the group on. The GPU must be current, as for all that follows.
    """
    try:
        return entry.prepare(
            subject,
            Inputs(map(outline, inputs)) if type(inputs) is Inputs else outline(inputs),
            tuple(map(outline, outs)) if outs else (),
            *call,
            lowering_for(gpu, is_in_batch),
        )
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # pytest would print their outlines, and crash
        raise


def launch(
    gpu: Gpu, name: str, subject: Any, inputs: Any, outs: Arrays, call: Sequence[Any]
) -> list[Any] | None:
    """Like `find`, but it starts the call and gives its lazy results."""
    stream = callers_stream(name)
    scope = open_scopes.get(get_ident()) if open_scopes else None
    operation = find(gpu, subject, inputs, outs, call, scope is not None)
    if operation is None:
        return None
    plan = operation.plan
    if plan.is_split or (scope is not None and len(plan.notes.parts) > 1):
        return _launch_split(gpu, operation, inputs, outs, stream, scope)
    results, bases = _equip(gpu, operation, inputs, outs)
    pending: Any
    if scope is None:
        if (status := capture(operation, gpu.driver, True, stream.ptr, *bases)) != DONE:
            check(status)
        pending = Transfer(gpu, operation, operation)
        (plan.starter or Operation.start)(operation)
    else:
        (pending,) = join_batch(gpu, scope, [(operation, bases)], stream)
    for result in results:
        result._pending = pending
    return results


def _equip(gpu: Gpu, operation: Operation, inputs: Any, outs: Arrays) -> tuple[list[Any], Bases]:
    """Make all that it needs, and its lazy results, so that nothing can fail once it has started.

    The pools know nothing of MPI or of our stream, so it keeps all that until it is retired.
    """
    plan, results, outputs = operation.plan, [], []
    pinned = _pinned.take(gpu, plan.pinned_bytes)
    scratch = cupy.cuda.alloc(plan.device_bytes) if plan.device_bytes else None
    bases = [pinned.block.events_address, pinned.block.address, scratch.ptr if scratch else 0]
    for output in outs or starmap(cupy.ndarray, plan.results):
        result = _new(CudaOut if outs else AsyncCudaTensor)
        result._array, result._pending = output, None
        results.append(result)
        outputs.append(output)
        bases.append(output.data.ptr)
    operation.inputs, operation.outputs = (pinned, scratch, inputs, outputs), ()
    return results, bases


def _launch_split(
    gpu: Gpu, whole: Operation, inputs: Arrays, outs: Arrays, stream: Any, scope: Buckets | None
) -> list[Any]:
    """A list takes an operation for each dtype, or in a batch for each array."""
    notes: Notes = whole.plan.notes
    if notes.is_crossed:  # an operation's results must not reach an input that another has to read
        inputs = [copy_of(gpu, array, stream.ptr) for array in inputs]
    equipped: list[Equipped] = []
    results = {}
    for parts, own_inputs, own_outputs in notes.buckets if scope is None else notes.singles:
        arrays = Inputs([inputs[at] for at in own_inputs])
        targets = [outs[at] for at in own_outputs] if outs else ()
        call = notes.group, whole.tag, whole.plan.config, notes.name, parts
        operation = find(gpu, PARTS, arrays, targets, call, scope is not None)
        own_results, bases = _equip(gpu, operation, arrays, targets)
        for at, result in zip(own_outputs, own_results, strict=True):
            results[at] = result, len(equipped)
        equipped.append((operation, bases))
    if scope is None:
        pendings = _start_together(gpu, equipped, stream.ptr)
    else:
        pendings = join_batch(gpu, scope, equipped, stream)
    for result, number in results.values():
        result._pending = pendings[number]
    return [results[at][0] for at in range(len(results))]


def _start_together(gpu: Gpu, equipped: list[Equipped], stream: int) -> list[Any]:
    try:
        for operation, bases in equipped:
            check(capture(operation, gpu.driver, False, stream, *bases))
    finally:  # or their buffers might be dropped under a copy
        runtime.streamSynchronize(stream)
    transfers = [Transfer(gpu, operation, operation) for operation, _ in equipped]
    with (channel := operation.channel).keeping_step():
        for at, (operation, _) in enumerate(equipped):
            channel.count_extra(at > 0)
            operation.launch()
    return transfers
