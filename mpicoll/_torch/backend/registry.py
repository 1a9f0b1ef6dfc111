"""PyTorch's registry of calls in flight, in which `wait_tensor` finds them by their outputs.

It takes the backend's calls under `allow_inflight_collective_as_graph_input_ctx`.
"""

from __future__ import annotations

import collections
import functools
from typing import Any

import torch

from mpicoll._torch import private

_running: collections.Counter[int] = collections.Counter()  # by the address of a storage


def enter(work: Any) -> None:
    outputs = {x.untyped_storage().data_ptr(): x.detach() for x in work.outputs if x.numel()}
    for address, output in outputs.items():
        _running[address] += 1
        private.register_work(output, work)
    work.when_over = functools.partial(_leave, outputs)


def _leave(outputs: dict[int, torch.Tensor]) -> None:
    """Python can take calls out of the registry only by waiting for all those of a storage."""
    for address, output in outputs.items():
        _running[address] -= 1
        if not _running[address]:
            del _running[address]
            private.wait_operator(output)
