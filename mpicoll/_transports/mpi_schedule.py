"""The MPI transport: a schedule of non-blocking calls, and the buffers that they borrow."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mpicoll import _mpi
from mpicoll._kernels import layout
from mpicoll._kernels.loader import load
from mpicoll._memory import pool
from mpicoll._mpi import MPI
from mpicoll._transports.copies import Strides
from mpicoll._transports.mpi_lowering import lower_movement, lower_reduction
from mpicoll._transports.pattern import Movement, Pattern, Reduction
from mpicoll._transports.schedule import Buffers

_BYTE = np.dtype(np.uint8)

# Requests do not keep their buffers alive. This does, even if Ctrl-C makes us lose the ticket.
_in_flight: set[Transfer] = set()


class Transfer:
    """The ticket of an operation."""

    __slots__ = ("buffers", "record", "requests")
    buffers: tuple[Any, ...]
    record: layout.Words
    requests: list[MPI.Request]


class MpiSchedule:
    transport = "mpi"

    def __init__(
        self,
        comm: MPI.Intracomm,
        pattern: Pattern,
        strides: Strides,
        copy_input: bool,
        announce: Callable[[int], object] | None,
    ) -> None:
        if isinstance(pattern, Reduction):
            lowered = lower_reduction(comm, pattern, strides, copy_input)
        else:
            assert isinstance(pattern, Movement)
            lowered = lower_movement(comm, pattern, strides, copy_input)
        self._lowered, self._pattern, self._announce = lowered, pattern, announce
        self._capture_table = lowered.capture.build()
        self._capture = load("copying.capture").call
        self._poll = load("transfers.poll")
        self._new_send, self._new_receive = (
            None if nbytes is None else pool.allocator((nbytes,), _BYTE)
            for nbytes in (lowered.send_bytes, lowered.receive_bytes)
        )
        finish = (table.address if table else 0 for table in (lowered.unpack, lowered.folding))
        self._record_head = (0, layout.PENDING, 0, _mpi.function_address("MPI_Test"), *finish)

    def post(self, sequence: int, inputs: Buffers, outputs: Buffers) -> Transfer:
        receive = self._new_receive() if self._new_receive else _bytes_of(outputs[0])
        if self._new_send:
            send = self._new_send()
        else:
            send = _bytes_of(inputs[0]) if self._lowered.reads_input else receive
        self._capture(self._capture_table.address, inputs, outputs, (send,))
        transfer, received = Transfer(), (receive,)
        transfer.buffers = (send, received, outputs)
        _in_flight.add(transfer)
        requests = transfer.requests = self._lowered.start(send, receive)
        handles = map(MPI._addressof, requests)
        transfer.record = layout.Words(
            [*self._record_head, id(outputs), id(received), len(requests), *handles]
        )
        if self._announce:
            self._announce(sequence)
        return transfer

    def poll(self, transfer: Transfer, patient: int) -> int:
        status = self._poll.call(transfer.record.address, 0, patient)
        if status == layout.DONE:  # after an error, other requests may still use the buffers
            _in_flight.discard(transfer)
        return status

    def job(self, transfer: Transfer) -> tuple[int, int, int]:
        return self._poll.address, transfer.record.address, 0


def _bytes_of(contiguous: np.ndarray) -> np.ndarray:
    return np.ndarray(contiguous.nbytes, _BYTE, contiguous)
