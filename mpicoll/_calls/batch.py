"""Sending the parts of calls in buckets: those of a `batch()`, and those of a list by dtype."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from threading import get_ident
from typing import Any

import numpy as np

from mpicoll._arrays.lazy import AsyncCollectiveTensor, Waitable
from mpicoll._calls import entry
from mpicoll._calls.collective import Inputs, Part
from mpicoll._calls.planning import BATCH, PARTS, Member
from mpicoll._config import Config
from mpicoll._engine.operation import Operation
from mpicoll._errors import CollectiveError, CollectiveMismatch
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._native.records import runtime
from mpicoll._tuning import BUCKET_BYTES, BUCKET_CALLS, FUSED_INPUT_BYTES

_new = object.__new__  # a third of the cost of calling the class

#: By thread. Usually empty, which is all that a call needs to see.
open_scopes: dict[int, Scope] = {}


class Bucket:
    """Parts that travel together. It is the Waitable behind each of their results."""

    __slots__ = (
        "config",
        "group",
        "inputs",
        "nbytes",
        "operation",
        "outputs",
        "parts",
        "scope",
        "tags",
    )

    def __init__(self, scope: Scope | None, group: ProcessGroup, config: Config) -> None:
        self.scope, self.group, self.config, self.nbytes = scope, group, config, 0
        self.parts: list[Part] = []
        self.inputs: list[np.ndarray] = []
        self.outputs: list[np.ndarray] = []
        self.tags: dict[str, None] = {}
        self.operation: Waitable | None = None

    def add(
        self, part: Part, inputs: Iterable[np.ndarray], outputs: Iterable[np.ndarray], tag: str
    ) -> list[AsyncCollectiveTensor]:
        self.parts.append(part)
        self.inputs += inputs
        self.outputs += outputs
        if tag:
            self.tags[tag] = None
        results = []
        for output in outputs:
            results.append(result := _new(AsyncCollectiveTensor))
            result._array, result._pending = output, self
        return results

    def send(self, name: str) -> None:
        arrays, tag = (Inputs(self.inputs), tuple(self.outputs)), ", ".join(self.tags)
        self.operation = entry.launch(
            PARTS, *arrays, self.group, tag, self.config, name, self.parts
        )
        del self.parts, self.inputs, self.outputs

    def wait(self, timeout: float | None = None, /) -> None:
        if self.scope and self.scope.is_open:
            raise _used_too_early()
        if self.operation is None:
            raise CollectiveError("the batch() of this result failed before it could be sent")
        self.operation.wait(timeout)

    def test(self) -> bool:
        if self.scope and self.scope.is_open:  # a loop on is_completed() would never end
            raise _used_too_early()
        return self.operation is None or self.operation.test()


def _used_too_early() -> CollectiveError:
    return CollectiveError(
        "a result was used inside the batch() that started it, where it may not have "
        "been sent yet; use it after the `with` block"
    )


def _send_all(name: str, buckets: Sequence[Bucket], is_promised: bool) -> None:
    """`is_promised` says that the calls have returned, so that peers count on every bucket."""
    try:
        for bucket in buckets:
            bucket.send(name)
            is_promised = True
    except BaseException as error:
        for bucket in buckets if is_promised and not isinstance(error, CollectiveMismatch) else ():
            if bucket.operation is None:
                bucket.group._channel.fall_out_of_step(error)
        raise


def _strictest(first: Config, second: Config) -> Config:
    timeouts = [config.timeout for config in (first, second) if config.timeout is not None]
    return dataclasses.replace(first, timeout=min(timeouts, default=None))


def _distribute(operation: Operation) -> list[AsyncCollectiveTensor] | None:
    """Put the parts of an operation that has not started into buckets. None lets it start."""
    plan, scope = operation.plan, open_scopes.get(get_ident())
    if not (scope or plan.is_split):
        return None
    name, group, members, has_operands = plan.notes
    if has_operands:
        members = _with_lengths_of(operation, members)
    inputs, tag, config = operation.inputs, operation.tag, plan.config
    results: list[AsyncCollectiveTensor] = []
    buckets: dict[object, Bucket] = scope.buckets if scope else {}
    for part, sources, targets, kind, is_uniform in members:
        own, outputs = inputs[sources], operation.outputs[targets]
        if scope:
            nbytes = own[0].size * outputs[0].itemsize
            if not is_uniform or nbytes >= FUSED_INPUT_BYTES:
                alone = Bucket(scope, group, config)
                results += alone.add(part, own, outputs, tag)
                alone.send(name)
                continue
            own = tuple(map(np.ndarray.copy, own))
        if (bucket := buckets.get(kind)) is None:
            bucket = buckets[kind] = Bucket(scope, group, config)
        elif config.timeout != bucket.config.timeout:
            bucket.config = _strictest(bucket.config, config)
        results += bucket.add(part, own, outputs, tag)
        if scope:
            bucket.nbytes += nbytes
            if bucket.nbytes >= BUCKET_BYTES or len(bucket.parts) >= BUCKET_CALLS:
                _send_all(BATCH, [buckets.pop(kind)], is_promised=True)
    if not scope:
        _send_all(name, list(buckets.values()), is_promised=False)
    return results


def _with_lengths_of(operation: Operation, members: list[Member]) -> list[Member]:
    arguments = operation.resolved(tuple([member.part.arguments for member in members]))
    return [
        member._replace(part=member.part._replace(arguments=own))
        for member, own in zip(members, arguments, strict=True)
    ]


runtime.open_scopes, runtime.distribute = open_scopes, _distribute


class Scope(contextlib.ContextDecorator):
    is_open = False
    buckets: dict[object, Bucket]

    def _recreate_cm(self) -> Scope:
        return Scope()

    def __enter__(self) -> None:
        self.buckets = {}
        self.is_open = open_scopes.setdefault(get_ident(), self) is self

    def __exit__(self, *_: Any) -> None:
        # Also after an exception: the calls that returned have been promised to the peers.
        if self.is_open:
            del open_scopes[get_ident()]
            self.is_open = False
            _send_all(BATCH, list(vars(self).pop("buckets").values()), is_promised=True)


def current_scope() -> Scope | None:
    return open_scopes.get(get_ident())


@contextlib.contextmanager
def outside_batch() -> Iterator[None]:
    scope = open_scopes.pop(get_ident(), None)
    try:
        yield
    finally:
        if scope:
            open_scopes[get_ident()] = scope


def batch() -> Scope:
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
    return Scope()
