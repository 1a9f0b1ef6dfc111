"""A few collectives, compared with NumPy."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import mpicoll
from mpicoll import _tuning

# The larger size takes the divided reduction, the buffer pool and the progress thread.
_ELEMENTS = (1, _tuning.BACKGROUND_BYTES // 4)


def wrong_results(group: mpicoll.ProcessGroup, config: mpicoll.Config) -> Iterator[str]:
    """The calls that gave this rank a wrong result. Collective over the group."""
    rank, size = group.rank(), group.size()
    ranks, total = np.arange(size), size * (size - 1) // 2
    for elements in _ELEMENTS:
        piece = -(-elements // size)
        base = np.arange(size * piece, dtype=np.float64).reshape(size, piece)
        own = base + rank  # whole numbers, so that every order of summing gives the same bits
        pending = {
            "all_reduce": mpicoll.all_reduce(own, "sum", group, config=config),
            "reduce_scatter_single": mpicoll.reduce_scatter_single(
                own, "max", 0, group, config=config
            ),
            "all_gather_single": mpicoll.all_gather_single(own[:1], 0, group, config=config),
            "all_to_all": mpicoll.all_to_all(own, 0, 0, group, config=config),
            "broadcast": mpicoll.broadcast(own, size - 1, group, config=config),
        }
        expected = {
            "all_reduce": size * base + total,
            "reduce_scatter_single": base[rank : rank + 1] + size - 1,
            "all_gather_single": base[0] + ranks[:, None],
            "all_to_all": base[rank] + ranks[:, None],
            "broadcast": base + size - 1,
        }
        for name, result in pending.items():
            if not np.array_equal(result.wait(), expected[name]):
                yield f"{name} of {own.nbytes} bytes over transport {config.transport!r}"
