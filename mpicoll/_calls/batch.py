"""Sending the parts of calls in buckets: those of a `batch()`, and those of a list by dtype."""

from __future__ import annotations

import collections
import contextlib
import itertools
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from operator import attrgetter
from threading import get_ident
from typing import Any

import numpy as np

from mpicoll._arrays.lazy import Afterwards, AsyncCollectiveTensor, LazyOut, Waitable, lazy_result
from mpicoll._calls import entry
from mpicoll._calls.collective import Inputs, Part
from mpicoll._calls.crossing import Outs
from mpicoll._calls.planning import BATCH, PARTS, Piece
from mpicoll._diagnosis import reports
from mpicoll._engine.channel import Channel
from mpicoll._engine.operation import Operation
from mpicoll._errors import CollectiveError, CollectiveMismatch
from mpicoll._native.records import BucketRecord
from mpicoll._process import failure
from mpicoll._tuning import BUCKET_BYTES, BUCKET_CALLS

_flat = itertools.chain.from_iterable


class Buckets(dict[object, "Bucket"]):
    """Those of one scope that are still to be sent."""

    is_open = True
    #: What lies behind the results with `out` that were dropped within the scope.
    dropped: tuple[Waitable, ...] = ()

    def __init__(self) -> None:
        #: The channel of each operation that the scope has started.
        self.started: list[Channel] = []
        #: The channels on which it has sent a bucket.
        self.fused: set[Channel] = set()
        #: For each stream on which inputs are being captured, what blocks until they have been.
        self.captures: dict[Hashable, Callable[[], None]] = {}
        #: What an adapter keeps until the scope ends.
        self.notes: dict[Hashable, Any] = {}
        self._held: list[tuple[Bucket, Operation]] = []
        self._held_bytes = 0

    def hold(self, operation: Operation) -> Bucket:
        """Start it alone, after the captures, and before any later operation of its group."""
        operation.channel.hold(self.release)
        self._held.append((guard := Bucket(self), operation))
        self._held_bytes += operation.pattern.nbytes
        is_full = self._held_bytes >= BUCKET_BYTES or len(self._held) >= BUCKET_CALLS
        if is_full or not self.captures or operation.plan.config.check:
            self.release()
        return guard

    def release(self) -> None:
        held, self._held, self._held_bytes = self._held, [], 0
        try:
            for _, operation in held:
                operation.channel.resume()
            for finish in list(self.captures.values()):
                finish()
            self.captures.clear()
            for guard, operation in held:
                guard._sent = operation.launch()
                self.started.append(operation.channel)
        except BaseException as error:
            for _, operation in () if isinstance(error, CollectiveMismatch) else held:
                operation.channel.fall_out_of_step(error)
            raise

    def send_last(self, unsent: Sequence[Bucket]) -> None:
        """What it does on one group must not depend on another, whose ranks may be others."""
        mismatches: dict[Channel, CollectiveMismatch] = {}
        for bucket in unsent:
            if mismatches and bucket.operations and bucket.operations[0].channel in mismatches:
                continue
            try:
                bucket.send()
            except CollectiveMismatch as error:  # in check mode, where all its ranks stop here
                mismatches[bucket.operations[0].channel] = error
        if len(self.started) > 1:
            for channel, count in collections.Counter(self.started).items():
                if channel in self.fused and channel not in mismatches:
                    channel.count_extra(count - 1)
        for mismatch in mismatches.values():
            raise mismatch


#: By thread. Usually empty, which is all that a call needs to see.
open_scopes: dict[int, Buckets] = {}


class Bucket(BucketRecord):
    """Calls that travel together. It is the Waitable behind each of their results."""

    __slots__ = ("_is_ready", "_scope", "_sent")

    def __init__(self, scope: Buckets, sent: Waitable | None = None) -> None:
        """Given an operation that started alone, it makes that as unusable in the scope."""
        self._scope, self._sent, self.operations = scope, sent, []
        self._is_ready = False

    def send(self) -> None:
        if not (operations := self.operations):  # its only call may have failed
            return
        if self._scope.captures:
            self._scope.release()
        group = operations[0].plan.notes.group
        parts = [
            _parts_of(call, notes.parts)[0]
            if (notes := call.plan.notes).has_operands
            else notes.parts[0]
            for call in operations
        ]
        inputs = Inputs(_flat(map(attrgetter("inputs"), operations)))
        outputs = tuple(_flat(map(attrgetter("outputs"), operations)))
        tag = _joined_tags([operation.tag for operation in operations])
        enter = entry.prepare if self.has_outs else entry.start_into
        sent = enter(PARTS, inputs, outputs, group, tag, self.config, BATCH, parts)
        if self.has_outs:
            sent.launch()
        sent.code, sent.instruction = operations[0].code, operations[0].instruction
        self._scope.started.append(group._channel)
        self._scope.fused.add(group._channel)
        self._sent, self.operations = sent, []

    def wait(self, timeout: float | None = None, /) -> None:
        if self._is_ready:
            return
        if self._scope.is_open:
            raise _used_too_early()
        if self._sent is None:
            error = CollectiveError("the batch() of this result failed before it could be sent")
            error._is_known = True
            raise error
        self._sent.wait(timeout)
        self._is_ready = True

    def test(self) -> bool:
        if self._scope.is_open:  # a loop on is_completed() would never end
            raise _used_too_early()
        return self._sent is None or self._sent.test()


def _joined_tags(tags: list[str]) -> str:
    """The tag of a bucket, which differs between ranks if that of any of its calls does."""
    if not any(tags):
        return ""
    if tags.count(tags[0]) == len(tags):
        del tags[1:]
    # Quotes keep the tags ("a, b", "c") apart from ("a", "b, c").
    quoted = [str.__repr__(x) if "," in x or x.startswith(("'", '"')) else x for x in tags]
    return reports.abridged(", ".join(quoted))


def _used_too_early() -> CollectiveError:
    return CollectiveError(
        "a result was used inside the batch() that started it, where it may not have "
        "been sent yet; use it after the `with` block"
    )


def _give_up(buckets: Sequence[Bucket], error: BaseException) -> None:
    """The calls have returned, so the peers count on every bucket."""
    channels = {bucket.operations[0].channel for bucket in buckets if bucket.operations}
    for channel in channels.union(*(bucket._scope.started for bucket in buckets)):
        if not isinstance(error, CollectiveMismatch):
            channel.fall_out_of_step(error)


def _parts_of(operation: Operation, parts: tuple[Part, ...]) -> tuple[Part, ...]:
    if not operation.plan.notes.has_operands:
        return parts
    arguments = operation.resolved(tuple([part.arguments for part in parts]))
    return tuple([Part(part[0], x, *part[2:]) for part, x in zip(parts, arguments, strict=True)])


def _is_shorter(timeout: float | None, other: float) -> bool:
    return timeout is not None and timeout <= other


def tend_bucket(operation: Operation) -> Bucket:
    """Make the call's bucket, give it the shorter timeout, or send it if it is full."""
    scope, kind, config = open_scopes[get_ident()], operation.plan.bucket, operation.plan.config
    if (bucket := scope.get(kind)) is None:
        bucket = scope[kind] = Bucket(scope)
        bucket.config = config
    elif bucket.nbytes >= BUCKET_BYTES or len(bucket.operations) >= BUCKET_CALLS:
        try:
            del scope[kind]
            bucket.send()
        except BaseException as error:
            _give_up([bucket], error)
            raise
    elif bucket.config.timeout is None or _is_shorter(config.timeout, bucket.config.timeout):
        bucket.config = config
    return bucket


def join_bucket(scope: Buckets, operation: Operation, nbytes: int) -> Bucket:
    """As `kernels.results` does, for an operation whose inputs and outputs are its own."""
    bucket = scope.get((plan := operation.plan).bucket)
    if bucket is None or bucket.config is not plan.config:
        bucket = tend_bucket(operation)
    bucket.operations.append(operation)
    bucket.nbytes += nbytes
    is_full = bucket.nbytes >= BUCKET_BYTES or len(bucket.operations) >= BUCKET_CALLS
    return tend_bucket(operation) if is_full else bucket


def distribute(operation: Operation, is_list: bool) -> Any:
    """For a call that can neither start as it is nor join one bucket."""
    plan, scope = operation.plan, open_scopes.get(get_ident())
    name, group, parts, _, singles, buckets, is_crossed = plan.notes
    if scope is not None and len(parts) == 1:
        outputs, guard = operation.outputs, Bucket(scope, operation.launch())
        scope.started.append(plan.channel)
        kind = LazyOut if plan.has_outs else AsyncCollectiveTensor
        results = [lazy_result(output, guard, kind) for output in outputs]
        return results if is_list else results[0]
    by_index: dict[int, Any] = {}
    arrays = _apart_from_outs(operation, singles) if is_crossed else operation.inputs
    since = plan.channel.started
    try:
        for own, inputs, targets in buckets if scope is None else singles:
            call = group, operation.tag, plan.config, name, _parts_of(operation, own)
            outs = [operation.outputs[at] for at in targets] if plan.has_outs else None
            plan.channel.count_extra(bool(by_index) and scope is None)
            results = entry.launch(PARTS, Inputs([arrays[at] for at in inputs]), outs, *call)
            by_index.update(zip(targets, results, strict=True))
    except BaseException as error:
        is_begun = scope is not None or plan.channel.started > since
        if is_begun and not isinstance(error, CollectiveMismatch):
            plan.channel.fall_out_of_step(error)
        raise
    return [by_index[index] for index in range(len(by_index))]


def _apart_from_outs(operation: Operation, singles: Sequence[Piece]) -> list[np.ndarray]:
    """The inputs, with a copy of each that another part might overwrite before it is captured."""
    inputs, outs = list(operation.inputs), Outs(operation.outputs)
    for _, own, targets in singles:
        for at in own:
            if outs.may_overwrite(inputs[at], targets):
                inputs[at] = inputs[at].copy()
    return inputs


def wait_for_dropped(pending: Waitable) -> None:
    """For a finaliser, which cannot raise: an error that is news to the program ends the job."""
    if (scope := current_scope()) is not None and not isinstance(pending, Operation):
        scope.dropped += (pending,) * (pending not in scope.dropped[-1:])
    elif failure.is_rank():
        try:
            pending.wait()
        except BaseException as error:
            if not getattr(error, "_is_known", False):
                stack = "".join(traceback.format_stack()[:-1])
                cause = "".join(traceback.format_exception_only(error))
                failure.end_job(
                    error, f"waiting for a result with out= as it was dropped:\n{stack}{cause}"
                )


class Scope(contextlib.ContextDecorator):
    def _recreate_cm(self) -> Scope:
        return Scope()

    def __enter__(self) -> None:
        self._buckets = Buckets()
        open_scopes.setdefault(get_ident(), self._buckets)

    def __exit__(self, *_: Any) -> None:
        # Also after an exception: the calls that returned have been promised to the peers.
        if open_scopes.get(get_ident()) is (buckets := self._buckets):
            unsent = list(buckets.values())
            try:
                del open_scopes[get_ident()]
                buckets.is_open = False
                buckets.clear()  # they refer back to it
                buckets.notes.clear()
                if buckets.captures:
                    buckets.release()
                buckets.send_last(unsent)
            except BaseException as error:
                _give_up(unsent, error)
                raise
            dropped, buckets.dropped = buckets.dropped, ()
            for pending in dropped:
                pending.wait()


def current_scope() -> Buckets | None:
    return open_scopes.get(get_ident())


def as_if_pending(result: AsyncCollectiveTensor) -> AsyncCollectiveTensor:
    """A blocking call's result. Using it inside a batch must fail, as it would across nodes."""
    if (scope := current_scope()) is None:
        return result
    return lazy_result(result._array, Bucket(scope, Afterwards(result, lambda _: None)))


@contextlib.contextmanager
def outside_batch() -> Iterator[None]:
    scope = open_scopes.pop(get_ident(), None)
    try:
        yield
    finally:
        if scope is not None:
            open_scopes[get_ident()] = scope


def batch() -> Scope:
    """Open a `with` block whose small collectives travel together, and so share their latency.

    Calls with the same function, op, dtype and group are sent as one operation at the end of the
    block. All ranks of a group must make the same calls on it inside the block, with the same tags.

    Returns
    -------
    context manager
        It applies to the calling thread. A nested block joins the outer one.

    Raises
    ------
    CollectiveError
        If you use a result inside the block.

    Notes
    -----
    Each call still copies its input at once. An operation is sent before the end of the block once
    it holds 1 MiB or 1,024 calls. Inputs of 64 KiB or more are sent alone and at once. So are
    uneven gathers, all-to-alls, `exchange`, halos and ghost rows, whose sizes may differ by rank.

    Examples
    --------
    >>> with batch():
    ...     mass = all_reduce(1.5, "sum", WORLD)
    ...     momentum = all_reduce([0.0, 2.0], "sum", WORLD)
    >>> momentum / mass
    array([0.        , 1.33333333])
    """
    return Scope()
