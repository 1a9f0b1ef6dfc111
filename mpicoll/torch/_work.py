"""What the backend's calls return."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from mpicoll._runtime import threads
from mpicoll._runtime.operation import Waitable

_NAP_SECONDS = 0.0002
#: After this long, a future's thread waits in earnest, which notices timeouts and lost peers.
_NAPPING_SECONDS = 1.0


class Futures:
    """Completes a group's futures, whose callbacks may start further collectives.

    The group's next call waits until they have. Otherwise those collectives would come before
    it on some ranks and after it on others.
    """

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None

    def settle(self) -> None:
        if (thread := self._thread) is not None and thread is not threading.current_thread():
            thread.join()
            self._thread = None

    def complete_later(self, work: Work, future: torch.futures.Future[None]) -> None:
        self.settle()
        if self._thread or work.is_completed() or not threads.any_thread_may_call_mpi():
            future.set_result(None)
            return

        def nap_then_complete() -> None:
            deadline = time.monotonic() + _NAPPING_SECONDS
            while not work.is_completed() and time.monotonic() < deadline:
                time.sleep(_NAP_SECONDS)  # spinning would take the core from the backward pass
            future.set_result(None)

        self._thread = threading.Thread(
            target=nap_then_complete, name="mpicoll-future", daemon=True
        )
        self._thread.start()


class Work(dist.Work):
    """`copies` lists (target, source) pairs to copy once `pending` have finished."""

    def __init__(
        self,
        futures: Futures,
        outputs: list[torch.Tensor],
        pending: Sequence[Waitable],
        copies: Sequence[tuple[torch.Tensor, torch.Tensor]] = (),
    ) -> None:
        super().__init__()
        self._futures, self._outputs = futures, outputs
        self._pending, self._copies = pending, copies
        self._lock = threading.Lock()

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else None
        with self._lock:
            for operation in self._pending:
                operation.wait(seconds)
            for target, source in self._copies:
                with torch.inference_mode():  # the target may require grad, or be of that mode
                    target.data.copy_(source)
            self._pending = self._copies = ()
        return True

    def is_completed(self) -> bool:
        if not all(operation.test() for operation in self._pending):
            return False
        return self.wait() if self._copies else True

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._outputs

    def get_future(self) -> torch.futures.Future[Any]:
        # An error reaches C++ waiters such as DDP only if a callback raised it.
        ready: torch.futures.Future[None] = torch.futures.Future()
        future = ready.then(lambda _: self.result())
        self._futures.complete_later(self, ready)
        return future
