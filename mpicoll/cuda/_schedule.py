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
from typing import Any

from mpicoll._native.layout import DONE, PENDING
from mpicoll._transports.schedule import Buffers
from mpicoll.cuda import _device

# CuPy's pools know nothing of MPI or of our stream. This keeps the buffers out of them, even if
# Ctrl-C makes us lose the ticket.
_in_flight: set[Transfer] = set()


class Transfer:
    """The ticket of an operation."""

    communication: Any

    def __init__(self, send: Any, receive: Any, outputs: Buffers) -> None:
        self.send, self.receive, self.outputs = send, receive, outputs
        self.status = PENDING  # of the communication
        self.finished: Any = None  # the event that follows the last step
        self.lock = threading.RLock()


class DeviceSchedule(abc.ABC):
    #: False if the communication writes the outputs itself.
    _needs_finish = True

    def __init__(self, device: Any, transport: str) -> None:
        self._device, self.transport = device, transport

    @abc.abstractmethod
    def _capture(self, inputs: Buffers, outputs: Buffers) -> tuple[Any, Any]:
        """Queue all that reads the inputs. Returns what to send, and where to receive."""

    @abc.abstractmethod
    def _start(self, sequence: int, send: Any, receive: Any) -> Any:
        """Returns what `_test` takes."""

    @abc.abstractmethod
    def _test(self, communication: Any, patient: int) -> int:
        """Advance the communication, and return its status."""

    @abc.abstractmethod
    def _finish(self, receive: Any, outputs: Buffers) -> None:
        """Queue what turns the received data into the outputs. Ctrl-C may make it run twice."""

    def post(self, sequence: int, inputs: Buffers, outputs: Buffers) -> Transfer:
        with _device.drained(self._device):
            transfer = Transfer(*self._capture(inputs, outputs), outputs)
        _in_flight.add(transfer)
        with _device.selected(self._device):
            transfer.communication = self._start(sequence, transfer.send, transfer.receive)
        return transfer

    def poll(self, transfer: Transfer, patient: int) -> int:
        with transfer.lock, _device.selected(self._device):
            status = self._advance(transfer, patient)
        if status == DONE:  # after an error, other requests may still use the buffers
            _in_flight.discard(transfer)
        elif patient:
            os.sched_yield()
        return status

    def _advance(self, transfer: Transfer, patient: int) -> int:
        if transfer.status == PENDING:
            transfer.status = self._test(transfer.communication, patient)
        if transfer.status != DONE or not self._needs_finish:
            return transfer.status
        if transfer.finished is None:
            with _device.on_own_stream(self._device):
                self._finish(transfer.receive, transfer.outputs)
                transfer.finished = _device.record_event()
        return DONE if transfer.finished.done else PENDING

    def job(self, transfer: Transfer) -> tuple[int, int, int] | None:
        """Only communication in host memory has one."""
        return None
