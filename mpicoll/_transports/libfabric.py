"""The quirks of libfabric's `tcp` provider, on which MPICH runs where there is only Ethernet.

The provider stores 64 messages from a peer for which no receive has been posted. Then it stops
reading that peer's socket, so that no later message gets through, not even one of the program's
own barrier. It reads the limit from the environment once, as MPI starts. Importing mpicoll lifts
the limit if that is still to come. Otherwise the calls must keep below it, which `pacing` sees to.

MPICH also has the provider acknowledge each contiguous send that is too long to inject, which costs
a round trip. It does not do so for a derived datatype that has a gap, even one behind the data.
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
#: Where Linux lists network adapters that have providers of their own.
_FAST_ADAPTERS = ("/sys/class/infiniband", "/sys/class/cxi")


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
    if _is_lifted or not (_is_tcp_chosen() or _is_choice_open()):
        return False
    return _has_loaded("libfabric") or _is_mpich_on_libfabric()


@functools.cache
def acknowledges_sends() -> bool:
    """This is true only where `tcp` is all but certain, since a gap would slow other providers."""
    has_fast_adapter = any(any(Path(folder).glob("*")) for folder in _FAST_ADAPTERS)
    is_tcp = _is_tcp_chosen() or (_is_choice_open() and not has_fast_adapter)
    return is_tcp and _is_mpich_on_libfabric()


def _is_choice_open() -> bool:
    return os.environ.get("FI_PROVIDER", "")[:1] in ("", "^")


def _is_tcp_chosen() -> bool:
    return not _is_choice_open() and bool(re.search("tcp|net", os.environ["FI_PROVIDER"].lower()))


def _is_mpich_on_libfabric() -> bool:
    return bool(re.search(r"Device:.*ofi", MPI.Get_library_version()))
