"""What the backend's calls return."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mpicoll._diagnosis import threads
from mpicoll._errors import CollectiveTimeout
from mpicoll._torch.private import is_profiling
from mpicoll._torch.tensors import profiling
from mpicoll._tuning import REAP_BACKLOG

_TIMEOUT_ADVICE = "if the peers are only slow, give init_process_group a longer timeout than this"
_NAP_SECONDS = 0.0002
#: After this long, a future's thread waits in earnest, which notices timeouts and lost peers.
_NAPPING_SECONDS = 1.0


class Backlog:
    """A group's calls that nobody has waited for, and the thread that completes their futures."""

    def __init__(self) -> None:
        self.unfinished: dict[Work, None] = {}
        self.started = 0
        self._thread: threading.Thread | None = None

    def add(self, work: Work) -> None:
        if len(self.unfinished) > REAP_BACKLOG:  # frees those that the caller has dropped
            for older in list(self.unfinished):
                if not older.is_completed():
                    break
        self.unfinished[work] = None
        self.started += 1

    def finish(self) -> None:
        for work in list(self.unfinished):
            work.wait()

    def settle(self) -> None:
        """Wait for the callbacks of a future, since they may start collectives.

        Those would otherwise come before the next call on some ranks, and after it on others.
        """
        if (thread := self._thread) is not None and thread is not threading.current_thread():
            thread.join()
            self._thread = None

    def complete_later(self, work: Work, future: torch.futures.Future[None]) -> None:
        self.settle()
        if self._thread or _is_over(work) or not threads.any_thread_may_call_mpi():
            future.set_result(None)
            return

        def nap_then_complete() -> None:
            deadline = time.monotonic() + _NAPPING_SECONDS
            while not _is_over(work) and time.monotonic() < deadline:
                time.sleep(_NAP_SECONDS)  # spinning would take the core from the backward pass
            future.set_result(None)

        self._thread = threading.Thread(
            target=nap_then_complete, name="mpicoll-future", daemon=True
        )
        self._thread.start()


def _has_ended(pending: Any) -> bool:
    return bool(pending.test() if hasattr(pending, "test") else pending.is_completed())


def _is_over(work: Work) -> bool:
    try:
        return work.is_completed()
    except Exception:  # the future's callback meets it again
        return True


class Work(dist.Work):
    """`pending` are operations or lazy results. `deliver` then writes them to the outputs."""

    when_over: Callable[[], None] | None = None

    def __init__(
        self,
        backlog: Backlog,
        outputs: list[torch.Tensor],
        pending: Sequence[Any],
        deliver: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self._backlog, self.outputs = backlog, outputs
        self._pending, self._deliver = pending, deliver
        self._earlier: Sequence[Work] = ()
        self._lock = threading.RLock()
        backlog.add(self)

    def include(self, earlier: Sequence[Work]) -> None:
        """This one is complete only once those are."""
        self._earlier = earlier

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        with self._lock:
            self._backlog.unfinished.pop(self, None)
            if self._pending and is_profiling():
                with profiling.event("wait"):
                    self._await_pending(seconds)
            else:
                self._await_pending(seconds)
            if self._deliver:
                self._deliver()
            self._pending, self._deliver = (), None
            for work in self._earlier:
                work.wait(timeout)
            self._earlier = ()
            if when_over := self.when_over:
                self.when_over = None
                when_over()
        return True

    def _await_pending(self, seconds: float | None) -> None:
        try:
            for operation in self._pending:
                operation.wait(seconds)
        except CollectiveTimeout as error:
            error.args = (f"{error}\n  {_TIMEOUT_ADVICE}",)
            raise

    def is_completed(self) -> bool:
        """Raises if the call has failed, since the caller may never wait."""
        if not self._lock.acquire(blocking=False):
            return False  # another thread is waiting for it
        try:
            if not all(map(_has_ended, self._pending)):
                return False
            return all(work.is_completed() for work in self._earlier) and self.wait()
        finally:
            self._lock.release()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def get_future(self) -> torch.futures.Future[Any]:
        # An error reaches C++ waiters such as DDP only if a callback raised it.
        ready: torch.futures.Future[None] = torch.futures.Future()
        future = ready.then(lambda _: self.result())
        self._backlog.complete_later(self, ready)
        return future


def copy_into(target: torch.Tensor, source: torch.Tensor) -> None:
    with torch.inference_mode():  # the target may require grad, or be of that mode
        target.data.copy_(source.view(target.shape))


def on_stream_of_call(tensor: torch.Tensor, deliver: Callable[[], None]) -> Callable[[], None]:
    """Any thread may deliver, after which any stream may use the outputs."""
    if not tensor.is_cuda:
        return deliver
    stream = torch.cuda.current_stream(tensor.device)

    def deliver_on_stream() -> None:
        with torch.cuda.stream(stream):
            deliver()
        stream.synchronize()

    return deliver_on_stream
