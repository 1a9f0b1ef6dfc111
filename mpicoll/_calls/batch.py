"""Fusing the collectives that are started inside a `with batch():` scope."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from types import FrameType

import numpy as np

from mpicoll._arrays.lazy import AsyncCollectiveTensor
from mpicoll._calls import planning
from mpicoll._calls.request import calling_frame
from mpicoll._engine.operation import Waitable
from mpicoll._engine.plan import Plan
from mpicoll._errors import CollectiveError, CollectiveMismatch
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._tuning import BUCKET_BYTES, BUCKET_CALLS

_new = object.__new__  # a third of the cost of calling the class

#: By thread. Usually empty, which is all that a call needs to see.
open_scopes: dict[int, Scope] = {}


class _Bucket:
    """Calls that travel together. It is the Waitable behind each of their results."""

    __slots__ = (
        "caller",
        "group",
        "inputs",
        "is_ready",
        "nbytes",
        "operation",
        "outputs",
        "plans",
        "scope",
        "tags",
    )

    def __init__(self, scope: Scope, group: ProcessGroup, caller: FrameType) -> None:
        self.scope, self.group = scope, group
        self.caller: FrameType | None = caller
        self.plans: list[Plan] = []
        self.inputs: list[np.ndarray] = []
        self.outputs: list[np.ndarray] = []
        self.tags: dict[str, None] = {}
        self.nbytes, self.is_ready = 0, False
        self.operation: Waitable | None = None

    def send(self) -> None:
        plan = planning.plan_fusion("batch", self.plans, self.group, copied=True)
        tag, caller = ", ".join(self.tags), self.caller
        assert caller is not None
        self.operation = plan.start(plan, tuple(self.inputs), tuple(self.outputs), tag, caller)
        self.caller, self.plans, self.inputs, self.outputs = None, [], [], []

    def wait(self, timeout: float | None = None) -> None:
        if self.is_ready:
            return
        self._check_scope_has_ended()
        if self.operation is None:
            raise CollectiveError("the batch() of this result failed before it could be sent")
        self.operation.wait(timeout)
        self.is_ready = True

    def test(self) -> bool:
        self._check_scope_has_ended()  # or a loop on is_completed() would never end
        return self.operation is None or self.operation.test()

    def _check_scope_has_ended(self) -> None:
        if self.scope.is_open:
            raise CollectiveError(
                "a result was used inside the batch() that started it, where it may not have "
                "been sent yet; use it after the `with` block"
            )


class Scope:
    def __init__(self) -> None:
        self.is_open = True
        self._buckets: dict[object, _Bucket] = {}

    def add(
        self, plan: Plan, inputs: tuple[np.ndarray, ...], group: ProcessGroup, tag: str
    ) -> AsyncCollectiveTensor:
        nbytes = plan.batch_bytes
        if nbytes is None:
            output, caller = plan.allocate(), calling_frame()
            operation = plan.start(plan, inputs, (output,), tag, caller)
            return AsyncCollectiveTensor(output, self.guard(operation, group, caller))
        try:
            bucket = self._buckets[plan.bucket]
        except KeyError:
            bucket = self._buckets[plan.bucket] = _Bucket(self, group, calling_frame())
        if plan.can_overwrite_input:
            output = inputs[0].copy()
            bucket.inputs.append(output)
        else:
            output = plan.allocate()
            bucket.inputs.extend([array.copy() for array in inputs])
        bucket.plans.append(plan)
        bucket.outputs.append(output)
        if tag:
            bucket.tags[tag] = None
        bucket.nbytes += nbytes
        if bucket.nbytes >= BUCKET_BYTES or len(bucket.plans) >= BUCKET_CALLS:
            with group._channel.keeping_step():
                self._buckets.pop(plan.bucket).send()
        result = _new(AsyncCollectiveTensor)
        result._array, result._pending = output, bucket
        return result

    def guard(self, operation: Waitable, group: ProcessGroup, caller: FrameType) -> Waitable:
        """Make an operation that started alone as unusable in the scope as the fused ones."""
        bucket = _Bucket(self, group, caller)
        bucket.caller, bucket.operation = None, operation
        return bucket

    def close(self) -> None:
        buckets, self._buckets = self._buckets, {}
        try:
            for bucket in buckets.values():
                bucket.send()
        except BaseException as error:
            for bucket in buckets.values():
                if bucket.operation is None and not isinstance(error, CollectiveMismatch):
                    bucket.group._channel.fall_out_of_step(error)
            raise
        finally:
            self.is_open = False


def current_scope() -> Scope | None:
    return open_scopes.get(threading.get_ident())


@contextlib.contextmanager
def outside_batch() -> Iterator[None]:
    scope = open_scopes.pop(threading.get_ident(), None)
    try:
        yield
    finally:
        if scope:
            open_scopes[threading.get_ident()] = scope


@contextlib.contextmanager
def batch() -> Iterator[None]:
    """Fuse the small collectives that this thread starts inside the scope.

    Calls of one kind, op, dtype and group travel as one operation, at the end of the scope or
    when their bucket is full. All ranks must put the same calls into the scope. Using a result
    inside it raises CollectiveError. A nested scope joins the outer one.

    >>> with batch():
    ...     mass = all_reduce(1.5, "sum", WORLD)
    ...     momentum = all_reduce([0.0, 2.0], "sum", WORLD)
    >>> momentum / mass
    array([0.        , 1.33333333])
    """
    if current_scope():
        yield
        return
    thread = threading.get_ident()
    scope = open_scopes[thread] = Scope()
    try:
        yield
    finally:
        # Also after an exception: the calls that returned have been promised to the peers.
        del open_scopes[thread]
        scope.close()
