"""torch.distributed.all_reduce on the mpicoll backend, against the same call on gloo."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from mpicoll._bench.case import SUBJECT, Case, Contender, Settings, Trial, equal_to
from mpicoll._bench.collectives import all_reduce_bus_bytes
from mpicoll._bench.gloo import gloo_world
from mpicoll._bench.ramp import Ramp

_groups: dict[str, Any] = {}


@contextlib.contextmanager
def _both_backends() -> Iterator[None]:
    with gloo_world():
        importlib.import_module("mpicoll.torch")
        distributed = importlib.import_module("torch.distributed")
        _groups[SUBJECT] = distributed.new_group(backend="mpicoll")
        _groups["gloo"] = distributed.group.WORLD
        yield
        _groups.clear()


def _build(settings: Settings, nbytes: int) -> Trial:
    torch = importlib.import_module("torch")
    ramp = Ramp.of_bytes(nbytes, settings.dtype)
    x, tensor, all_reduce = ramp.array, torch.from_numpy(ramp.array), torch.distributed.all_reduce
    _groups[SUBJECT].backend.config = settings.config

    def contender(name: str, group: Any) -> Contender:
        def call() -> Any:
            all_reduce(tensor, group=group)
            return x

        return Contender(name, call)

    contenders = [contender(name, group) for name, group in _groups.items()]
    return Trial(contenders, ramp.rewrite, equal_to(ramp.total), all_reduce_bus_bytes(x.nbytes))


CASE = Case(
    "torch_backend",
    "torch.distributed.all_reduce in place, on the mpicoll backend and on gloo",
    _build,
    setup=_both_backends,
)
