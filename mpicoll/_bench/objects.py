"""A large Python object. Small ones are among the small calls."""

from __future__ import annotations

from typing import Any

from mpicoll import WORLD, broadcast_object
from mpicoll._bench.case import MIB, SUBJECT, Case, Contender, Settings, Trial, equal_to
from mpicoll._bench.ramp import Ramp
from mpicoll._mpi import MPI


def _broadcast(settings: Settings, nbytes: int) -> Trial:
    from mpi4py.util import pkl5  # which starts MPI

    comm, config, ramp = MPI.COMM_WORLD, settings.config, Ramp.of_bytes(nbytes, settings.dtype)
    out_of_band = pkl5.Intracomm(comm)
    state: Any = None if comm.rank else {"step": 7, "field": ramp.array}
    contenders = [
        Contender(SUBJECT, lambda: broadcast_object(state, 0, WORLD, config=config)["field"]),
        Contender("comm.bcast", lambda: comm.bcast(state)["field"]),
        Contender("pkl5", lambda: out_of_band.bcast(state)["field"]),
    ]
    is_right = equal_to(lambda version: ramp.on_rank(0, version))
    return Trial(contenders, ramp.rewrite, is_right, ramp.array.nbytes)


BROADCAST = Case("broadcast_object", "a dictionary with an array inside", _broadcast, (8 * MIB,))
