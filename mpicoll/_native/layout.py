"""The records that Python and the kernels share. Every field is a 64-bit integer."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from typing import NamedTuple, NewType

from mpicoll import _tuning

WORD = 8
CACHE_LINE = 64

#: A kernel parameter that Python passes as a tuple of ndarrays.
Arrays = NewType("Arrays", int)

# What polling an operation returns. A negative value is a negated MPI error code.
PENDING = 0
DONE = 1
MISMATCH = 2


class Words:
    """Integers at a fixed address, for as long as this object lives."""

    __slots__ = ("address", "values")

    def __init__(self, values: Iterable[int]) -> None:
        self.values = array("q", values)
        self.address = self.values.buffer_info()[0]


def offset_of(record: type, field: str) -> int:
    return WORD * int(record._fields.index(field))  # type: ignore[attr-defined]


def size_of(record: type) -> int:
    return WORD * len(record._fields)  # type: ignore[attr-defined]


# The kinds of store.
CACHED = 0
STREAMED = 1  # past the cache; the writer must end with `stream_fence`
PREFETCHED = 2  # through the cache, with the lines fetched well ahead

# A table is a count followed by that many records.

# Where a Copy reads or writes, when not in one of the call's arrays.
BUFFER = -1
ABSOLUTE = -2


class Loop(NamedTuple):
    extent: int
    source_stride: int
    target_stride: int


class Copy(NamedTuple):
    """A strided copy. It is followed by its Loops, innermost first; there is at least one."""

    source: int  # index into the inputs, BUFFER or ABSOLUTE
    source_offset: int
    target: int  # index into the outputs, or BUFFER
    target_offset: int
    item_bytes: int
    stores: int
    convert: int  # kernel that handles the innermost loop, or 0 to move bytes
    scaled: int  # whether the next input is a factor for `convert`
    paired: int  # whether the next Copy reads the same contiguous bytes
    loop_count: int


class Fold(NamedTuple):
    """A range that is reduced across several buffers into an output."""

    offset: int
    nbytes: int
    output: int
    output_offset: int
    output_bytes: int


class Folding(NamedTuple):
    """How to reduce. It is followed by a table of Folds."""

    kernel: int  # 0 if the only source is the output itself
    divisor: int
    stores: int
    in_place: int  # the source whose data already lies in the output, or -1
    prepare: int = 0  # a kernel that first rewrites source 0, or 0


# The shared window

#: A rank at checkpoint s has finished everything up to s - MAX_OUTSTANDING, and goes on only
#: when its peers have reached that point too. So no slot is reused while it may be read.
RING_SLOTS = 2 * _tuning.MAX_OUTSTANDING + _tuning.CHECKPOINT_INTERVAL
SLOT_BYTES = 512
#: The slots are followed by an annex for each, and by the last checkpoint that the owner reached.
ANNEXES_OFFSET = RING_SLOTS * SLOT_BYTES
CHECKPOINT_OFFSET = ANNEXES_OFFSET + RING_SLOTS * _tuning.ANNEX_BYTES
RING_BYTES = CHECKPOINT_OFFSET + CACHE_LINE


class Header(NamedTuple):
    """The start of a slot. A tiny payload shares its cache line."""

    published: int  # sequence + 1, stored last
    signature: int
    balance: int
    payload: int  # offset into the owner's arena


class Ledger(NamedTuple):
    """The last cache line of a slot: how far its owner has got with the operation."""

    finished: int  # sequence + 1 once the owner no longer reads its peers' payloads
    lock: int
    status: int
    outputs: int
    next_chunk: int  # -1 until this rank has claimed all the chunks that it can


INLINE_OFFSET = size_of(Header)
DESCRIPTION_OFFSET = 256
LEDGER_OFFSET = SLOT_BYTES - CACHE_LINE
INLINE_BYTES = DESCRIPTION_OFFSET - INLINE_OFFSET
DESCRIPTION_BYTES = LEDGER_OFFSET - DESCRIPTION_OFFSET

# Where a payload goes, when not to a borrowed block.
IN_SLOT = 0
IN_ANNEX = 1

# How a window operation finishes.
MOVE = 0
REDUCE = 1
REDUCE_SHARED = 2


class Parcel(NamedTuple):
    """An entry of the directory with which the payload of a MOVE begins."""

    offset: int
    nbytes: int


class Receive(NamedTuple):
    source: int
    entry: int  # which Parcel of the source's directory is ours
    nbytes: int
    copies: int  # address of a table of Copies


class WindowProgram(NamedTuple):
    """One rank's part in a collective on the window."""

    rank: int
    size: int
    rings: int  # address of each rank's ring
    arenas: int  # address of each rank's arena
    signature: int
    balance: int
    description: int
    peers: int  # table of the ranks that must arrive
    prologue: int  # bytes with which the payload begins
    prologue_bytes: int
    capture: int  # table of Copies, run by the call
    method: int
    finish: int  # table of Receives, or a Folding
    source_count: int  # a reduction reads ranks 0 to source_count - 1


# The MPI transport


class Transfer(NamedTuple):
    """An operation in flight. It is followed by the addresses of its MPI_Request handles."""

    lock: int
    status: int
    completed: int
    mpi_test: int
    copies: int  # a table that unpacks what arrived, or 0
    folding: int  # a Folding that finishes it, or 0
    received: int  # a tuple that holds the receive buffer
    request_count: int
    outputs: int


# Background progress

JOB_CAPACITY = 4096


class JobBoard(NamedTuple):
    """It is followed by JOB_CAPACITY Jobs."""

    stop: int
    asleep: int
    used: int  # no job lies at or beyond this index
    serial: int
    read_fd: int
    write_fd: int


class Job(NamedTuple):
    state: int  # 0 when free, else 4 * its ticket + its phase
    poll: int
    first: int
    second: int
    submitted_at: int
    finished_at: int


# Exact sums: base-2**32 digits in units of 2**-1074, then counts of the non-finite values.
DIGIT_BITS = 32
DIGITS = 69
POSITIVE_INFINITIES = DIGITS
NEGATIVE_INFINITIES = DIGITS + 1
NANS = DIGITS + 2
ACCUMULATOR_WORDS = DIGITS + 3
