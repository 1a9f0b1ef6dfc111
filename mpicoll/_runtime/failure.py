"""Ending the whole job when one rank cannot go on."""

from __future__ import annotations

import contextlib
import sys
import traceback

from mpicoll._mpi import MPI


def end_job(error: BaseException) -> None:
    """Print `error` with this rank's number and abort all ranks."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        text = "".join(traceback.format_exception_only(error))
        sys.stderr.write(f"mpicoll: rank {MPI.COMM_WORLD.rank} ends the job: {text}")
        sys.stderr.flush()
    MPI.COMM_WORLD.Abort(1)
