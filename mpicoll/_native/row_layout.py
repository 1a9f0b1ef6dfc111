"""The records of an `exchange`, as `layout` has those of other calls."""

from typing import NamedTuple

from mpicoll._native.word_types import Address, WritableStruct


class Migrate(NamedTuple):
    """For the kernels of `migrating`, as a table's first constant.

    It is followed by the peers' ranks, and then by a RowRoute for each.
    """

    rank: int
    size: int
    columns: int
    row_bytes: int  # of all columns together
    peers: int  # this rank among them


class RowRoute(NamedTuple):
    local_rank: int  # or FAR, and then it has the next two
    head: int  # offset in SCRATCH of the RowHead for it
    inbox: int  # offset in SCRATCH of its message, which begins with its RowHead


FAR = -1


class RowHead(WritableStruct):
    """The start of a message of rows. Its first words are an Envelope, or a label."""

    digest: int
    is_loose: int
    rows: int
    data: Address  # where the rows lie, which each end sets for itself


class PostRows(NamedTuple):
    """For the kernels of `row_messages`."""

    comm: int
    byte: int
    unit: int  # a datatype of ROW_UNIT_BYTES
    isend: Address
    irecv: Address
    nobody: int  # MPI_PROC_NULL
    first_tag: int
    tags: int  # a call takes the one at its sequence number, modulo this
    capacity: int  # of an inbox
    requests: int  # offset of theirs


#: A long message of rows is counted in these, so that a C int can count 2 TiB.
ROW_UNIT_BYTES = 1024


class SortedRows(WritableStruct):
    """The start of an exchange's work space, which `kernels.rows` describes."""

    rows: int
    peers: int
    leaving: int


def work_words(rows: int, peers: int) -> int:
    return len(SortedRows._fields) + peers + 1 + 2 * rows
