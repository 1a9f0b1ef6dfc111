"""Open MPI writes past the end of a receive buffer when a longer message comes, unless it is small.

Ranks that disagree on a length would corrupt their heaps before they could report the mismatch.
So on that library such messages are kept from meeting:

- The tag of a point-to-point message depends on its length, and all-to-alls consist of those.
- On one node, a rank posts a collective only if the peers that came before it made the same call.
- Elsewhere a large collective is posted once the calls have matched, if there is a thread for that.
"""

from __future__ import annotations

import functools

from mpicoll._mpi import MPI
from mpicoll._transports import tags


@functools.cache
def are_possible() -> bool:
    return MPI.get_vendor()[0] == "Open MPI"


def first_data_tag(nbytes: int) -> int:
    """That of the range in which a message of this length has its tag."""
    if not _has_tags_by_length():
        return tags.DATA.start
    return tags.DATA_BY_LENGTH.start + nbytes % tags.LENGTH_CLASSES * len(tags.DATA)


@functools.cache
def _has_tags_by_length() -> bool:
    highest = MPI.COMM_WORLD.Get_attr(MPI.TAG_UB)
    return are_possible() and isinstance(highest, int) and highest >= tags.DATA_BY_LENGTH[-1]
