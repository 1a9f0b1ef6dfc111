"""A communicator that lives for one call, as libraries make them."""

from __future__ import annotations

from typing import Any

import numpy as np

from mpicoll import all_reduce
from mpicoll._bench.case import BLOCKING, SUBJECT, Case, Contender, Settings, Trial, equal_to
from mpicoll._bench.ramp import Ramp
from mpicoll._mpi import MPI


def _split(settings: Settings, nbytes: int) -> Trial:
    world, ramp = MPI.COMM_WORLD, Ramp.of_bytes(nbytes, settings.dtype)
    total = np.empty_like(ramp.array)

    def ours() -> Any:
        comm: Any = world.Split(0)
        result = all_reduce(ramp.array, "sum", comm, config=settings.config).wait()
        comm.Free()
        return result

    def theirs() -> Any:
        comm = world.Split(0)
        comm.Allreduce(ramp.array, total)
        comm.Free()
        return total

    contenders = [Contender(SUBJECT, ours), Contender(BLOCKING, theirs)]
    return Trial(contenders, ramp.rewrite, equal_to(ramp.total))


SPLIT = Case("split_and_free", "Split, one sum and Free", _split, (8,))
