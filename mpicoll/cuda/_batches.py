"""Device calls inside a `batch()`. Nothing waits for their captures before something is sent."""

from __future__ import annotations

from typing import Any

from mpicoll._calls.batch import Buckets, join_bucket
from mpicoll._engine.operation import Operation
from mpicoll._errors import CollectiveMismatch
from mpicoll._native.layout import DONE
from mpicoll.cuda._capture import Bases, Equipped, capture
from mpicoll.cuda._device import Gpu, check, runtime
from mpicoll.cuda._transfer import Transfer, Uploads


class _Captures(list[Any]):
    """The buffers that a stream is still filling. Calling it blocks until it has."""

    def __init__(self, gpu: Gpu, stream: Any) -> None:
        self._gpu, self._stream = gpu, stream

    def __call__(self) -> None:
        with self._gpu:
            runtime.streamSynchronize(self._stream.ptr)


def join_batch(gpu: Gpu, scope: Buckets, equipped: list[Equipped], stream: Any) -> list[Any]:
    """Give what stands behind the results of each operation. If a capture fails, none is sent."""
    for operation, bases in equipped:
        queue_capture(gpu, scope, operation, bases, stream)
    return [join(gpu, scope, operation) for operation, _ in equipped]


def queue_capture(
    gpu: Gpu, scope: Buckets, operation: Operation, bases: Bases, stream: Any
) -> None:
    operation.plan.channel.check_usable()
    captures: Any = scope.captures.get(key := (gpu, stream.ptr))
    if captures is None:
        captures = scope.captures[key] = _Captures(gpu, stream)
    captures.append(operation.inputs)
    if (status := capture(operation, gpu.driver, False, key[1], *bases)) != DONE:
        check(status)


def join(gpu: Gpu, scope: Buckets, operation: Operation) -> Transfer | Uploads:
    """To its bucket, a small call is a NumPy call on its pinned copies. Any other starts alone."""
    plan, buffers = operation.plan, operation.inputs
    try:
        if not plan.bucket:
            return Transfer(gpu, operation, scope.hold(operation))
        operation.inputs, operation.outputs = plan.pinned_arrays(buffers[0])
        bucket = join_bucket(scope, operation, plan.batch_bytes)
        uploads: Uploads | None = scope.notes.get((gpu, bucket))
        if uploads is None:
            uploads = scope.notes[gpu, bucket] = Uploads(gpu, bucket)
        uploads.members.append((operation, buffers))
    except BaseException as error:
        if not isinstance(error, CollectiveMismatch):
            plan.channel.fall_out_of_step(error)
        raise
    return uploads
