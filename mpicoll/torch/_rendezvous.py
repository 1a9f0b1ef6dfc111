"""Letting init_process_group take the rank and the world from MPI, with no address or store."""

from __future__ import annotations

import functools
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import numpy as np
import torch.distributed as dist

from mpicoll._calls.batch import outside_batch
from mpicoll._collectives.all_reduce import all_reduce
from mpicoll._collectives.broadcast import broadcast
from mpicoll._groups.process_group import WORLD
from mpicoll._tensors.conversions import check_world
from mpicoll._torch_private import rendezvous_handlers

_TAG = "init_process_group"
_LOOPBACK = "127.0.0.1"
_HOST_NAME = "S256"

# PyTorch holds only the C++ half of a store, and a peer may need rank 0's until the very end.
_stores: list[dist.Store] = []


class _StoreOnDemand(dist.Store):
    """Connects at its first use. Only groups of other backends, such as gloo, use a store."""

    def __init__(self, host: str, port: int, timeout: timedelta) -> None:
        super().__init__()
        self._address, self._timeout = (host, port), timeout

    @functools.cached_property
    def _connected(self) -> dist.Store:
        return dist.TCPStore(*self._address, timeout=self._timeout)

    def clone(self) -> dist.Store:
        return dist.TCPStore(*self._address, timeout=self._timeout)


def _forward(name: str) -> None:
    def method(self: _StoreOnDemand, *arguments: Any) -> Any:
        return getattr(self._connected, name)(*arguments)

    setattr(_StoreOnDemand, name, method)


for _name in (
    *("set", "get", "add", "compare_set", "check", "wait", "delete_key", "num_keys"),
    *("append", "multi_get", "multi_set", "has_extended_api"),
):
    _forward(_name)


def _shared_store(timeout: timedelta) -> dist.Store:
    own_host = np.array(socket.gethostname(), _HOST_NAME)
    with outside_batch():
        host = broadcast(own_host, 0, WORLD, _TAG).item()
        on_one_host = bool(all_reduce(own_host == host, "min", WORLD, _TAG))
        port = _serve(on_one_host, timeout) if WORLD.rank() == 0 else 0
        port = int(broadcast(port, 0, WORLD, _TAG))
    _stores.append(_StoreOnDemand(_LOOPBACK if on_one_host else host.decode(), port, timeout))
    return _stores[-1]


def _serve(on_one_host: bool, timeout: timedelta) -> int:
    """Left to itself, TCPStore would listen on every interface."""
    listener = socket.create_server((_LOOPBACK if on_one_host else "", 0), backlog=socket.SOMAXCONN)
    port: int = listener.getsockname()[1]
    _stores.append(
        dist.TCPStore(
            _LOOPBACK,
            port,
            is_master=True,
            timeout=timeout,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    )
    return port


def register() -> None:
    """`env://`, the default method, goes on as before wherever it has all that it needs."""
    from_environment = rendezvous_handlers["env"]

    def rendezvous(
        url: str, timeout: timedelta = dist.default_pg_timeout, **options: Any
    ) -> Iterator[tuple[dist.Store, int, int]]:
        given = dict(parse_qsl(urlparse(url).query))
        rank = given.get("rank") or os.environ.get("RANK")
        size = given.get("world_size") or os.environ.get("WORLD_SIZE")
        if rank and size and os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"):
            yield from from_environment(url, timeout=timeout, **options)
        else:
            check_world(_TAG, int(rank or WORLD.rank()), int(size or WORLD.size()))
            yield _shared_store(timeout), WORLD.rank(), WORLD.size()

    rendezvous_handlers["env"] = rendezvous
