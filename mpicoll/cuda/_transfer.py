"""What stands behind a lazy device result: an operation, or a share in the bucket of a batch."""

from __future__ import annotations

import collections
import contextlib
import os
from collections.abc import Sequence
from threading import RLock
from typing import Any

from mpicoll._arrays.lazy import Waitable
from mpicoll._config import default_config
from mpicoll._diagnosis import reports
from mpicoll._engine import waiting
from mpicoll._engine.operation import Operation
from mpicoll._errors import CollectiveError
from mpicoll._native.device_layout import AT_LAST_COPY
from mpicoll._native.layout import DONE
from mpicoll._native.loader import load
from mpicoll._process import failure
from mpicoll.cuda._device import Gpu, check, cupy, driver, runtime

_current_context = driver.ctxGetCurrent
_BRIEF_POLLS = 64  # a punctual peer has come by then, and a few small copies are done


def _event_of(buffers: Sequence[Any]) -> Any:
    """Those of an operation begin with its pinned memory, which brings the events."""
    return buffers[0].block.events[0]


class Transfer:
    """An operation. MPI may move device memory in any call, so the waiter borrows the context."""

    __slots__ = ("_gpu", "_operation", "_source")

    def __init__(self, gpu: Gpu, operation: Operation, source: Waitable) -> None:
        """`source` is the operation, or what guards it in a batch."""
        self._gpu, self._operation, self._source = gpu, operation, source

    def wait(self, timeout: float | None = None, /) -> None:
        if failure.is_forked_from_rank or _current_context() == self._gpu.context:
            return self._source.wait(timeout)
        with self._gpu:
            return self._source.wait(timeout)

    def test(self) -> bool:
        if failure.is_forked_from_rank:
            return self._source.test()
        with self._gpu:
            return self._source.test()

    def order(self, stream: Any, timeout: float | None) -> None:
        """Wait for the communication, and let `stream` wait for the rest."""
        pointer, operation = pointer_of(stream), self._operation
        buffers: Any = operation.inputs  # so that no other operation takes over the event
        # A guard raises inside its batch, and counts as ready if that has failed to start the call.
        is_over = buffers is None or (self._source is not operation and self.test())
        if is_over or failure.is_forked_from_rank:
            self.wait(timeout)
            return
        with self._gpu:
            _refuse_capture(pointer)
            if not any(self._is_queued() for _ in range(_BRIEF_POLLS)):
                limit = operation.plan.config.timeout if timeout is None else timeout
                waiting.block(self._is_queued_soon, reports.PendingOperation(operation), limit)
            if operation.is_over:
                operation.wait(timeout)
            else:
                runtime.streamWaitEvent(pointer, _event_of(buffers).ptr, 0)

    def _is_queued(self) -> bool:
        return self._operation.advance() or self._operation.progress == AT_LAST_COPY

    def _is_queued_soon(self) -> bool:
        os.sched_yield()
        return self._is_queued()


class Uploads:
    """The last copies of the device calls in one bucket. They share one event."""

    #: Those whose copies the host has not seen end, oldest first. Nothing else may keep them.
    _unwatched: collections.deque[Uploads] = collections.deque()  # noqa: RUF012

    def __init__(self, gpu: Gpu, bucket: Waitable) -> None:
        self._gpu, self._bucket, self._lock = gpu, bucket, RLock()
        self.members: list[tuple[Operation, Sequence[Any]]] = []
        self._event: Any = None

    def wait(self, timeout: float | None = None, /) -> None:
        if self.members:
            with self._current():
                self._bucket.wait(timeout)
                if not any(self._advance() for _ in range(_BRIEF_POLLS)):
                    limit = default_config().timeout if timeout is None else timeout
                    waiting.block(self._advance, _LastCopy(), limit)

    def test(self) -> bool:
        if not self.members:
            return True
        with self._current():
            if not self._bucket.test():
                return False
            try:
                self._bucket.wait(None)
            except CollectiveError as error:
                error._is_known = False  # the caller has not heard of it
                return True
            return self._advance()

    def order(self, stream: Any, timeout: float | None) -> None:
        pointer = pointer_of(stream)
        if self.members:
            with self._current(), self._lock:
                _refuse_capture(pointer)
                self._bucket.wait(timeout)
                if not self._advance():
                    runtime.streamWaitEvent(pointer, self._event.ptr, 0)

    def _current(self) -> Gpu:
        if failure.is_forked_from_rank:
            raise CollectiveError(
                "this result was pending when this process was forked from its rank; "
                "wait for results before forking"
            )
        return self._gpu

    def _advance(self) -> bool:
        """Queue the copies if that is still to do, and tell whether they are done."""
        with self._lock:
            if self._event is None and (members := self.members):
                self._watch()
                # Each operation remembers its step, so no copy is repeated after a Ctrl-C.
                queue_rest = load("device.queue_rest").call
                for operation, _ in members:
                    if (status := queue_rest(id(operation))) != DONE:
                        check(status)
                event = _event_of(members[0][1])
                runtime.eventRecord(event.ptr, self._gpu.stream)
                self._event = event
            return self._is_done()

    def _is_done(self) -> bool:
        if self.members and self._event is not None and self._event.done:
            self.members = []
        return not self.members

    def _watch(self) -> None:
        """The caller may drop the results under their copies."""
        for _ in range(len(self._unwatched)):
            with contextlib.suppress(IndexError):  # another thread may be doing the same
                if not (oldest := self._unwatched.popleft())._is_done():
                    self._unwatched.append(oldest)
        self._unwatched.append(self)


def _refuse_capture(stream: int) -> None:
    if runtime.streamIsCapturing(stream):
        raise ValueError("wait: stream is capturing a CUDA graph; wait before the capture")


def pointer_of(stream: Any) -> int:
    if isinstance(stream, cupy.cuda.Stream | cupy.cuda.ExternalStream):
        return int(stream.ptr)
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise TypeError(
        f"wait: stream is a {type(stream).__name__}, but must be a CuPy stream; "
        "wrap a bare pointer in cupy.cuda.ExternalStream"
    )


class _LastCopy:
    def headline(self) -> str:
        return "a batch() of device arrays"

    def details(self) -> list[str]:
        return [reports.LAST_COPY_IS_LATE]

    def not_arrived(self) -> list[int]:
        return []

    def keep_mpi_moving(self) -> None:
        os.sched_yield()

    def check_peers(self) -> None:
        """It needs none."""
