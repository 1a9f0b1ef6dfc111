"""What MPI's thread level allows."""

from __future__ import annotations

import functools

from mpicoll._mpi import MPI


@functools.cache
def any_thread_may_call_mpi() -> bool:
    return MPI.Query_thread() == MPI.THREAD_MULTIPLE


def may_call_mpi() -> bool:
    """Whether this thread may make MPI calls that its caller did not ask for."""
    return any_thread_may_call_mpi() or MPI.Is_thread_main()
