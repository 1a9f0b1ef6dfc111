"""The sum of sparse tensors, such as the gradients of nn.Embedding(sparse=True)."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import torch

from mpicoll._arrays.lazy import wait_tensor
from mpicoll._calls.batch import outside_batch
from mpicoll._collectives.all_gather import all_gather_single
from mpicoll._config import Config
from mpicoll._errors import CollectiveMismatch
from mpicoll._groups.process_group import ProcessGroup

_TAG = "sparse all_reduce"


def start_sum(
    tensor: torch.Tensor, op: Any, group: ProcessGroup, config: Config | None
) -> tuple[list[Any], Callable[[], None]]:
    """What is pending, and the step that then writes the sum. It waits for the peers' counts."""
    if op not in ("sum", "avg"):
        raise ValueError(f"all_reduce: op={op} must be SUM or AVG for a sparse tensor")
    own = tensor.detach().coalesce()
    kind = f"shape={tuple(own.shape)}, sparse_dim={own.sparse_dim()}, dtype={own.dtype}"
    header = [[len(own.values()), zlib.crc32(kind.encode())]]
    with outside_batch():
        counts, kinds = all_gather_single(header, 0, group, _TAG, config=config).T.tolist()
        if len(set(kinds)) > 1:
            raise CollectiveMismatch(
                f"all_reduce: the ranks' sparse tensors differ; this rank's has {kind}"
            )
        pending = [
            all_gather_single(x, dim, group, _TAG, sizes=counts, config=config)
            for x, dim in ((own.indices(), 1), (own.values(), 0))
        ]

    def write() -> None:
        indices, values = map(wait_tensor, pending)
        total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=False)
        with torch.no_grad():
            tensor.copy_(total.coalesce() / group.size() if op == "avg" else total.coalesce())

    return pending, write
