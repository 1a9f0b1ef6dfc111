"""The communicators of the backend's groups, which later groups take over from destroyed ones."""

from __future__ import annotations

from datetime import timedelta

import numpy as np

from mpicoll._calls.batch import outside_batch
from mpicoll._collectives.all_reduce import all_reduce
from mpicoll._groups.process_group import WORLD, ProcessGroup, Ranks, new_group, rank_text
from mpicoll._torch.backend.calls import Backend

#: Members with this many groups look for a destroyed one. Agreeing takes a group of its own.
_REUSE_FROM = 4


class Communicators:
    """Each group has its own, since threads may share the groups out.

    None is reused with a call or message left on it, which would meet a new one.
    """

    def __init__(self) -> None:
        self._generation = 0
        self._backends: dict[Ranks, list[Backend]] = {}

    def start_over(self) -> None:
        """For init_process_group."""
        ends = [each.loose_ends() for backends in self._backends.values() for each in backends]
        loose = _summed(np.sum([(0, 0), *ends], axis=0), WORLD, "init_process_group")
        self._generation += bool(loose.any())
        self._backends.clear()

    def backend(self, ranks: Ranks, timeout: timedelta) -> Backend:
        """All members call this."""
        backends = self._backends.setdefault(ranks, [])
        place = self._free_place(ranks, backends)
        backends[place : place + 1] = [Backend(self._group(ranks, place + 1), timeout)]
        return backends[place]

    def _free_place(self, ranks: Ranks, backends: list[Backend]) -> int:
        if len(backends) < _REUSE_FROM:
            return len(backends)
        uses = np.array([(not each.is_destroyed, *each.loose_ends()) for each in backends])
        totals = _summed(uses, self._group(ranks, 0), "new_group")
        return [*map(any, totals), False].index(False)

    def _group(self, ranks: Ranks, number: int) -> ProcessGroup:
        # PyTorch's name for a group can differ between the members, when they alone make it.
        return new_group(ranks, f"torch[{rank_text(ranks)}]#{number}" + "'" * self._generation)


def _summed(counts: np.ndarray, group: ProcessGroup, call: str) -> np.ndarray:
    with outside_batch():
        return np.asarray(all_reduce(counts, "sum", group, call))
