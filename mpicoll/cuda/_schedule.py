"""The stream order of an operation on device arrays, which all routes share.

1. The call captures the inputs on the caller's stream, and blocks until that stream has.
2. It starts the communication. From here on the peers need nothing more from this rank.
3. The first poll that finds the communication complete queues the rest on a stream of ours.
4. The operation is done when that stream is, so that its outputs are safe on every stream.
"""

from __future__ import annotations

import abc
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mpicoll._engine.operation import Operation
from mpicoll._engine.plan import Plan
from mpicoll._native.layout import DONE, PENDING
from mpicoll.cuda import _device
from mpicoll.cuda._device import Buffers


class DeviceSchedule(abc.ABC):
    #: The steps that communicate.
    _plan: Plan
    #: False if they write the outputs themselves.
    _needs_finish = True

    def __init__(self, device: Any) -> None:
        self._device = device

    @abc.abstractmethod
    def _capture(self, inputs: Buffers, outputs: Buffers) -> tuple[Any, Any]:
        """Queue all that reads the inputs. Returns what to send, and where to receive."""

    @abc.abstractmethod
    def _for_steps(self, captured: Any) -> Sequence[np.ndarray]:
        """Either of those two, as the inputs or outputs of the plan."""

    @abc.abstractmethod
    def _finish(self, receive: Any, outputs: Buffers) -> None:
        """Queue what turns the received data into the outputs. Ctrl-C may make it run twice."""

    def start(self, inputs: Buffers, outputs: Buffers, tag: str) -> Operation:
        with _device.drained(self._device):
            send, receive = self._capture(inputs, outputs)
        operation = self._plan.bind(self._for_steps(send), self._for_steps(receive), tag)
        operation.watch.epilogue = _Epilogue(self, send, receive, outputs)
        with _device.selected(self._device):
            return operation.launch()


class _Epilogue:
    """CuPy's pools know nothing of MPI or of our stream. This keeps the buffers out of them."""

    def __init__(self, schedule: DeviceSchedule, send: Any, receive: Any, outputs: Buffers) -> None:
        self._schedule, self._send, self._receive, self._outputs = schedule, send, receive, outputs
        self._finished: Any = None  # the event that follows the last step
        self._lock = threading.RLock()

    def __call__(self, advance: Callable[[], int]) -> int:
        schedule = self._schedule
        with self._lock, _device.selected(schedule._device):
            if (status := advance()) != DONE or not schedule._needs_finish:
                return status
            if self._finished is None:
                with _device.on_own_stream(schedule._device):
                    schedule._finish(self._receive, self._outputs)
                    self._finished = _device.record_event()
            if self._finished.done:
                return DONE
        os.sched_yield()
        return PENDING
