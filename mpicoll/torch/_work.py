"""What the backend's calls return."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mpicoll._arrays.lazy import Waitable
from mpicoll._diagnosis import threads
from mpicoll._errors import CollectiveError
from mpicoll._groups.process_group import ProcessGroup
from mpicoll._tuning import REAP_BACKLOG

_NAP_SECONDS = 0.0002
#: After this long, a future's thread waits in earnest, which notices timeouts and lost peers.
_NAPPING_SECONDS = 1.0


#: Those of the backend's groups, which mpicoll's own functions may be given too.
backlogs: dict[ProcessGroup, Backlog] = {}


class Backlog:
    """A group's calls that nobody has waited for, and the thread that completes their futures."""

    def __init__(self) -> None:
        self.unfinished: dict[Work, None] = {}
        self._thread: threading.Thread | None = None

    def add(self, work: Work) -> None:
        if len(self.unfinished) > REAP_BACKLOG:  # frees those that the caller has dropped
            for older in list(self.unfinished):
                if not older.is_completed():
                    break
        self.unfinished[work] = None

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


def _is_over(work: Work) -> bool:
    try:
        return work.is_completed()
    except CollectiveError:  # the future's callback meets it again
        return True


class Work(dist.Work):
    """`copies` lists (target, source) pairs to copy once `pending` have finished."""

    def __init__(
        self,
        backlog: Backlog,
        outputs: list[torch.Tensor],
        pending: Sequence[Waitable],
        copies: Sequence[tuple[torch.Tensor, torch.Tensor]] = (),
    ) -> None:
        super().__init__()
        self._backlog, self._outputs = backlog, outputs
        self._pending, self._copies = pending, copies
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
            for operation in self._pending:
                operation.wait(seconds)
            for target, source in self._copies:
                with torch.inference_mode():  # the target may require grad, or be of that mode
                    target.data.copy_(source)
            self._pending = self._copies = ()
            for work in self._earlier:
                work.wait(timeout)
            self._earlier = ()
        return True

    def is_completed(self) -> bool:
        """Raises if the call has failed, since the caller may never wait."""
        if not self._lock.acquire(blocking=False):
            return False  # another thread is waiting for it
        try:
            if not all(operation.test() for operation in self._pending):
                return False
            return all(work.is_completed() for work in self._earlier) and self.wait()
        finally:
            self._lock.release()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        # An error reaches C++ waiters such as DDP only if a callback raised it.
        ready: torch.futures.Future[None] = torch.futures.Future()
        future = ready.then(lambda _: self.result())
        self._backlog.complete_later(self, ready)
        return future
