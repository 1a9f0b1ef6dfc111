"""The MPI calls that make a group's communicator, once its members agree on what it is.

They block, so they run under `opening.run_collectively`.
"""

from __future__ import annotations

import ctypes
import hashlib
import zlib
from array import array
from collections.abc import Sequence

from mpicoll import _mpi
from mpicoll._diagnosis.rank_lists import name_world_ranks
from mpicoll._errors import CollectiveMismatch
from mpicoll._model.quoting import clipped
from mpicoll._mpi import MPI
from mpicoll._transports import tags

_MOST_VARIANTS = 8  # in a message; each of thousands of ranks may have its own
_COMPONENT_BYTES = 128  # of the record of one of Open MPI's components, which include its name


def comm_within(parent: MPI.Intracomm, label: str, ranks: Sequence[int]) -> MPI.Intracomm:
    """Only `ranks` take part, and it need not keep its place among the parent's collectives.

    They must pass equal labels and equal lists, or MPI hangs or crashes.
    """
    everyone = parent.Get_group()
    members = everyone.Incl(ranks)
    try:
        if parent == MPI.COMM_WORLD and (made := _comm_apart_from_world(members, label, ranks)):
            return made
        digest = zlib.crc32(label.encode(errors="backslashreplace"))
        return parent.Create_group(members, tags.FIRST_CREATION + digest % tags.CREATIONS)
    finally:
        members.Free()
        everyone.Free()


def _comm_apart_from_world(
    members: MPI.Group, label: str, ranks: Sequence[int]
) -> MPI.Intracomm | None:
    """Open MPI's Create_group sends ordinary messages, which the program's receives might take.

    From version 5 the members can meet through the launcher instead.
    """
    vendor, version = MPI.get_vendor()
    if vendor != "Open MPI" or version < (5,) or _is_on_ucx():
        return None
    text = f"{label} {list(ranks)}".encode(errors="backslashreplace")
    name = f"mpicoll-{hashlib.blake2b(text, digest_size=16).hexdigest()}"
    try:
        return MPI.Intracomm.Create_from_group(members, name, errhandler=MPI.ERRORS_RETURN)
    except (MPI.Exception, NotImplementedError):
        return None


def _is_on_ucx() -> bool:
    """There Open MPI cannot, and would print an alarming message if it were asked to."""
    try:
        component = (ctypes.c_char * _COMPONENT_BYTES).in_dll(
            _mpi.library(), "mca_pml_base_selected_component"
        )
    except ValueError:
        return False
    return b"ucx\0" in component.raw


def in_listed_order(meeting: MPI.Intracomm, what: str, own: str, rank: int) -> MPI.Intracomm:
    """Take over a communicator of the members, and give one on which this one has `rank`."""
    try:
        agree(meeting, what, own)
    except CollectiveMismatch:
        meeting.Free()
        raise
    if meeting.allreduce(meeting.rank == rank, MPI.LAND):
        return meeting
    ordered = MPI.Intracomm(meeting.Split(0, rank))
    meeting.Free()
    return ordered


def agree(comm: MPI.Intracomm, what: str, own: str) -> None:
    """Raise on every rank unless all give the same description."""
    digest = hashlib.blake2b(own.encode(errors="backslashreplace"), digest_size=8).digest()
    bits = array("q", digest)
    bits.append(~bits[0])
    comm.Allreduce(MPI.IN_PLACE, bits, MPI.BAND)
    if bits[0] == ~bits[1]:  # no bit is set on one rank and clear on another
        return
    ranks_by_text: dict[str, list[int]] = {}
    for rank, text in sorted(comm.allgather((MPI.COMM_WORLD.rank, clipped(own)))):
        ranks_by_text.setdefault(text, []).append(rank)
    lines = [f"{clipped(name_world_ranks(ranks))}: {x}" for x, ranks in ranks_by_text.items()]
    if rest := len(lines[_MOST_VARIANTS:]):
        lines[_MOST_VARIANTS:] = [f"and {rest} more"]
    fix = "pass the same arguments on every member, with the ranks in the same order"
    raise CollectiveMismatch("\n  ".join((f"{what}: its members disagree", *lines, fix)))
