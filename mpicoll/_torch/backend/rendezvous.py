"""Letting init_process_group take the rank and the world from MPI, with no address or store."""

from __future__ import annotations

import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from mpicoll._groups.process_group import WORLD
from mpicoll._torch.backend.store import shared_store
from mpicoll._torch.private import rendezvous_handlers
from mpicoll._torch.tensors.conversions import check_world

_TAG = "init_process_group"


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
            yield shared_store(_TAG, timeout), WORLD.rank(), WORLD.size()

    rendezvous_handlers["env"] = rendezvous
