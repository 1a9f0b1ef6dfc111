"""The limit of libfabric's `tcp` provider, on which MPICH runs where there is only Ethernet.

The provider stores 64 messages from a peer for which no receive has been posted. Then it stops
reading that peer's socket, so that no later message gets through, not even one of the program's
own barrier. It reads the limit from the environment once, as MPI starts. Importing mpicoll lifts
the limit if that is still to come. Otherwise the calls must keep below it, which `pacing` sees to.
"""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path

from mpicoll._mpi import MPI

_LIMIT = "FI_TCP_MAX_SAVED"
_NO_LIMIT = 2**31 - 1  # the provider allocates only for the messages that come
_AMPLE = 8192


def _has_loaded(library: str) -> bool:
    try:
        return f"/{library}".encode() in Path("/proc/self/maps").read_bytes()
    except OSError:
        return True


def _lift_limit() -> bool:
    """Returns whether the limit is sure to be ample. One that the user has set stays."""
    if chosen := os.environ.get(_LIMIT):
        return chosen.isdecimal() and int(chosen) >= _AMPLE
    os.putenv(_LIMIT, str(_NO_LIMIT))  # which leaves `os.environ` as the user made it
    # A library in another language may have started MPI, so mpi4py's absence proves nothing.
    return not _has_loaded("libmpi")


_is_lifted = _lift_limit()


@functools.cache
def limits_early_messages() -> bool:
    """MPI does not tell which provider it chose, so this is true wherever it may be `tcp`."""
    providers = os.environ.get("FI_PROVIDER", "").lower()
    may_be_tcp = not providers or providers.startswith("^") or re.search("tcp|net", providers)
    if _is_lifted or not may_be_tcp:
        return False
    return _has_loaded("libfabric") or bool(re.search(r"Device:.*ofi", MPI.Get_library_version()))
