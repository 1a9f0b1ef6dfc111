"""The MPI transport: a schedule of non-blocking calls, and the buffers that they borrow."""

from __future__ import annotations

import collections
import functools
import operator
import struct
from collections.abc import Callable

import numpy as np

from mpicoll import _mpi
from mpicoll._model.pattern import Movement, Pattern, Reduction
from mpicoll._mpi import MPI
from mpicoll._native import layout
from mpicoll._native.loader import load
from mpicoll._native.memory import pool
from mpicoll._transports.copies import Strides
from mpicoll._transports.mpi_calls import Binder
from mpicoll._transports.mpi_lowering import lower_movement, lower_reduction
from mpicoll._transports.schedule import Buffers
from mpicoll._tuning import IDLE_WORKSPACES

_BYTE = np.dtype(np.uint8)
_RECORD_WORDS = len(layout.Transfer._fields)

# Requests do not keep their buffers alive. This does, even if Ctrl-C makes us lose the ticket.
_in_flight: set[Transfer] = set()


class _Workspace:
    """The buffers that MPI touches, the calls on them, and room for a `layout.Transfer`."""

    __slots__ = ("calls", "received", "record", "sent", "write_record")

    def __init__(
        self, bind: Binder, send: np.ndarray, receive: np.ndarray, head: tuple[int, ...]
    ) -> None:
        self.sent, self.received, self.calls = (send,), (receive,), bind(send, receive)
        count = len(self.calls)
        self.record = layout.Words(bytes((_RECORD_WORDS + count) * layout.WORD))
        #: Takes the outputs' id and the addresses of the requests, and resets all the rest.
        self.write_record = functools.partial(
            _packer(_RECORD_WORDS + count), self.record.values, 0, *head, id(self.received), count
        )


class Transfer:
    """The ticket of an operation."""

    __slots__ = ("outputs", "requests", "workspace")
    outputs: Buffers
    requests: list[MPI.Request]
    workspace: _Workspace


class _RecyclingTransfer(Transfer):
    """Its workspace is reused only once it has died, when no thread can still be polling it."""

    __slots__ = ("give_back",)
    give_back: Callable[[], object]
    # No Python code runs in this finaliser, since it would swallow a Ctrl-C that arrived then.
    __del__ = property(operator.attrgetter("give_back"))


class MpiSchedule:
    transport = "mpi"

    def __init__(
        self,
        comm: MPI.Intracomm,
        pattern: Pattern,
        strides: Strides,
        copy_input: bool,
        on_one_node: bool,
        announce: Callable[[int], object] | None,
    ) -> None:
        if isinstance(pattern, Reduction):
            lowered = lower_reduction(comm, pattern, strides, copy_input, on_one_node)
        else:
            assert isinstance(pattern, Movement)
            lowered = lower_movement(comm, pattern, strides, copy_input)
        self._lowered, self._pattern, self._announce = lowered, pattern, announce
        self._capture_table = lowered.capture.build()
        self._capture = functools.partial(load("copying.capture").call, self._capture_table.address)
        self._poll_address, self._poll = load("transfers.poll")
        self._new_send, self._new_receive = (
            None if nbytes is None else pool.allocator((nbytes,), _BYTE)
            for nbytes in (lowered.send_bytes, lowered.receive_bytes)
        )
        self._idle: collections.deque[_Workspace] | None = (
            collections.deque(maxlen=IDLE_WORKSPACES) if lowered.is_recyclable else None
        )
        finish = (table.address if table else 0 for table in (lowered.unpack, lowered.folding))
        self._record_head = (0, layout.PENDING, 0, _mpi.function_address("MPI_Test"), *finish)

    def post(self, sequence: int, inputs: Buffers, outputs: Buffers) -> Transfer:
        idle = self._idle
        # Only the thread that starts the group's operations takes from `idle`.
        workspace = idle.pop() if idle else self._new_workspace(inputs, outputs)
        if idle is None:
            transfer = Transfer()
        else:
            transfer = _RecyclingTransfer()
            transfer.give_back = functools.partial(idle.append, workspace)
        transfer.outputs, transfer.workspace = outputs, workspace
        self._capture(inputs, outputs, workspace.sent)
        _in_flight.add(transfer)
        requests = transfer.requests = [call() for call in workspace.calls]
        workspace.write_record(id(outputs), *map(MPI._addressof, requests))
        if self._announce:
            self._announce(sequence)
        return transfer

    def poll(self, transfer: Transfer, patient: int) -> int:
        status = self._poll(transfer.workspace.record.address, 0, patient)
        if status == layout.DONE:  # after an error, other requests may still use the buffers
            _in_flight.discard(transfer)
        return status

    def job(self, transfer: Transfer) -> tuple[int, int, int]:
        return self._poll_address, transfer.workspace.record.address, 0

    def _new_workspace(self, inputs: Buffers, outputs: Buffers) -> _Workspace:
        receive = self._new_receive() if self._new_receive else _bytes_of(outputs[0])
        if self._new_send:
            send = self._new_send()
        else:
            send = _bytes_of(inputs[0]) if self._lowered.reads_input else receive
        return _Workspace(self._lowered.bind, send, receive, self._record_head)


@functools.cache
def _packer(words: int) -> Callable[..., None]:
    return struct.Struct(f"{words}q").pack_into


def _bytes_of(contiguous: np.ndarray) -> np.ndarray:
    return np.ndarray(contiguous.nbytes, _BYTE, contiguous)
