"""The store through which other backends, such as gloo, find their peers.

A TCPStore lets anybody in, and the mpicoll backend needs none. So rank 0 opens one only when some
rank first uses it. That rank asks through MPI, since rank 0 may be no member of its group.
"""

from __future__ import annotations

import functools
import socket
import threading
import time
from datetime import timedelta
from typing import Any

import numpy as np
import torch.distributed as dist

from mpicoll._calls.batch import outside_batch
from mpicoll._collectives.all_reduce import all_reduce
from mpicoll._collectives.broadcast import broadcast
from mpicoll._diagnosis import reports, threads
from mpicoll._engine import waiting
from mpicoll._groups.process_group import WORLD
from mpicoll._mpi import MPI
from mpicoll._process import state

_LOOPBACK = "127.0.0.1"
_HOST_NAME = "S256"
_POLL_SECONDS, _NAP_SECONDS = 0.2, 0.002

# PyTorch holds only the C++ half of a store, and a peer may need rank 0's until the very end.
_stores: list[_StoreOnDemand] = []


def shared_store(call: str, timeout: timedelta) -> dist.Store:
    """All ranks call this."""
    own_host = np.array(socket.gethostname(), _HOST_NAME)
    with outside_batch():
        host = broadcast(own_host, 0, WORLD, call).item()
        on_one_host = bool(all_reduce(own_host == host, "min", WORLD, call))
    with state.lock:
        _stores.append(_StoreOnDemand(_LOOPBACK if on_one_host else host.decode(), timeout))
    _comm_for_requests()
    return _stores[-1]


@functools.cache
def _comm_for_requests() -> MPI.Intracomm:
    comm = WORLD._channel.comm.Dup()
    if comm.rank == 0 < comm.size - 1:
        waiting.lookouts.append(functools.partial(_answer_requests, comm))
        if threads.any_thread_may_call_mpi():
            threading.Thread(target=_poll, args=(comm,), name="mpicoll-store", daemon=True).start()
    return comm


def _poll(comm: MPI.Intracomm) -> None:
    while True:
        time.sleep(_POLL_SECONDS)
        with state.lock:
            if state.has_shut_down:
                return
            _answer_requests(comm)


def _answer_requests(comm: MPI.Intracomm) -> None:
    """A request has the number of the store as its tag."""
    with state.lock:
        for number, store in enumerate(_stores if threads.may_call_mpi() else ()):
            while request := comm.improbe(MPI.ANY_SOURCE, number):
                comm.send(store.server.port, request.recv(), number)


class _StoreOnDemand(dist.Store):
    def __init__(self, host: str, timeout: timedelta) -> None:
        super().__init__()
        self._host, self._timeout = host, timeout

    @functools.cached_property
    def server(self) -> dist.TCPStore:
        """On rank 0. Left to itself, TCPStore would listen on every interface even on one host."""
        interface = _LOOPBACK if self._host == _LOOPBACK else ""
        listener = socket.create_server((interface, 0), backlog=socket.SOMAXCONN)
        return dist.TCPStore(
            _LOOPBACK,
            listener.getsockname()[1],
            is_master=True,
            timeout=self._timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    @functools.cached_property
    def _port(self) -> int:
        if WORLD.rank() == 0:
            with state.lock:
                return int(self.server.port)
        comm, number = _comm_for_requests(), _stores.index(self)
        comm.send(comm.rank, 0, number)
        waiting.block(lambda: comm.iprobe(0, number), _Opening(), self._timeout.total_seconds())
        return int(comm.recv(source=0, tag=number))

    @functools.cached_property
    def _connected(self) -> dist.Store:
        return self.clone()

    def clone(self) -> dist.Store:
        return dist.TCPStore(self._host, self._port, timeout=self._timeout)


class _Opening:
    """The wait for rank 0 to open the store."""

    def headline(self) -> str:
        return "the first use of torch.distributed's store"

    def details(self) -> list[str]:
        return ["rank 0 opens it; below MPI_THREAD_MULTIPLE, only while it waits in mpicoll"]

    def not_arrived(self) -> list[int]:
        return [0]

    def keep_mpi_moving(self) -> None:
        time.sleep(_NAP_SECONDS)

    def check_peers(self) -> None:
        if (failed := reports.failure_to_heed()) and failed.rank == 0:
            raise reports.hopeless(self.headline(), "rank 0 exited without opening it")


def _forward(name: str) -> None:
    def method(self: _StoreOnDemand, *arguments: Any) -> Any:
        return getattr(self._connected, name)(*arguments)

    setattr(_StoreOnDemand, name, method)


for _name in (
    *("set", "get", "add", "compare_set", "check", "wait", "delete_key", "num_keys"),
    *("append", "multi_get", "multi_set", "has_extended_api"),
):
    _forward(_name)
