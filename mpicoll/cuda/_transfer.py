"""What stands behind a lazy device result: its communication, and then its last copies."""

from __future__ import annotations

import collections
import itertools
import operator
import os
from collections.abc import Iterator, Sequence
from threading import RLock
from typing import Any

from mpicoll._config import default_config
from mpicoll._engine import waiting
from mpicoll._errors import CollectiveError
from mpicoll._process import failure
from mpicoll.cuda._device import Gpu, cupy, driver, has_fired, runtime
from mpicoll.cuda._work import Call, Work

#: The work that finishes an operation, its bases, and its Schedule and Workspace if it has any.
Job = tuple[Sequence[Work], list[int], Any, Any]

_BRIEF_POLLS = 64  # a small copy is done by then
_exhaust = collections.deque[Any](maxlen=0).extend


class Transfer:
    """It keeps `arrays` and its workspaces out of CuPy's pools until our stream has finished."""

    #: Set if CUDA refused one of the last copies, which then cannot be repeated.
    error: Exception | None = None

    def __init__(self, gpu: Gpu, jobs: list[Job], arrays: Any) -> None:
        self._gpu, self.jobs, self.arrays = gpu, jobs, arrays
        #: The Waitables that bring the data.
        self.sources: list[Any] = []
        self._calls: Iterator[Call] | None = None
        self._event: Any = None
        self._is_done, self._lock = False, RLock()

    def wait(self, timeout: float | None = None, /) -> None:
        if self._is_done:
            return
        if failure.is_forked_from_rank or driver.ctxGetCurrent() != self._gpu.context:
            with self._current():
                return self.wait(timeout)
        for source in self.sources:
            source.wait(timeout)
        try:
            if not self._advance(_BRIEF_POLLS):
                limit = default_config().timeout if timeout is None else timeout
                waiting.block(self._advance, _LastCopy(), limit)
        except BaseException:
            self._gpu.unwatched.append(self)
            raise

    def test(self) -> bool:
        if self._is_done:
            return True
        with self._current():
            if not all([source.test() for source in self.sources]):  # noqa: C419
                return False
            try:
                for source in self.sources:
                    source.wait(None)
            except CollectiveError as error:
                error._is_known = False  # the caller has not heard of it
                return True
            return self._advance_unwatched()

    def order(self, stream: Any, timeout: float | None) -> None:
        """Wait for the communication, and let `stream` wait for the rest."""
        pointer = pointer_of(stream)
        if self._is_done:
            return
        with self._current():
            if runtime.streamIsCapturing(pointer):
                raise ValueError("wait: stream is capturing a CUDA graph; wait before the capture")
            for source in self.sources:
                source.wait(timeout)
            with self._lock:
                if not self._advance_unwatched() and (event := self._event):
                    runtime.streamWaitEvent(pointer, event.ptr, 0)

    def _advance_unwatched(self) -> bool:
        """The caller may then drop it with its copies under way."""
        if self._calls is None:
            self._gpu.unwatched.append(self)
        return self._advance()

    def _current(self) -> Gpu:
        if failure.is_forked_from_rank:
            raise CollectiveError(
                "this result was pending when this process was forked from its rank; "
                "wait for results before forking"
            )
        return self._gpu

    def _advance(self, polls: int = 1) -> bool:
        """Queue the last copies if that is still to do, and tell whether they are done."""
        gpu = self._gpu
        with self._lock:
            if self._calls is None:
                self._prepare()
            if self.error:
                raise self.error
            try:  # no signal handler runs within this line, so each call is made exactly once
                _exhaust(itertools.starmap(operator.call, self._calls))  # type: ignore[arg-type]
            except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
                self.error = error
                raise
            if (event := self._event) is not None and not has_fired(event.ptr, polls):
                return False
            jobs, self.jobs, self._event, self._is_done = self.jobs, [], None, True
            if jobs and event is not None:
                gpu.idle_events.append(event)
            for _, _, schedule, workspace in jobs:
                if schedule and len(schedule.idle) < schedule.most_idle:
                    schedule.idle.append(workspace)
            self.arrays = None
            return True

    def _prepare(self) -> None:
        gpu, event = self._gpu, None
        calls = [work(bases, gpu.stream) for works, bases, _, _ in self.jobs for work in works]
        if calls:
            idle = gpu.idle_events
            event = idle.pop() if idle else cupy.cuda.Event(disable_timing=True)
            calls.append((runtime.eventRecord, event.ptr, gpu.stream))
        made = iter(calls)
        if self._calls is None:  # or a signal handler has waited meanwhile
            self._calls, self._event = made, event


def reap(gpu: Gpu) -> None:
    """Let go of the unwatched transfers that are done."""
    while gpu.unwatched:
        oldest = gpu.unwatched[0]
        if not (oldest.error or oldest._advance()):
            return
        if gpu.unwatched and gpu.unwatched[0] is oldest:  # another thread may have been quicker
            gpu.unwatched.popleft()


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
        return "the last copy of a collective into device memory"

    def details(self) -> list[str]:
        return ["its data has arrived; a kernel that occupies the whole GPU may hold it up"]

    def not_arrived(self) -> list[int]:
        return []

    def keep_mpi_moving(self) -> None:
        os.sched_yield()

    def check_peers(self) -> None:
        """It needs none."""
