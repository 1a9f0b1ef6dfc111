"""The tables that Python writes and the kernels read. Every field is a 64-bit integer."""

from array import array
from collections.abc import Iterable
from typing import Any, NamedTuple

from mpicoll import _tuning
from mpicoll._native.word_types import Address, WritableStruct

WORD = 8
CACHE_LINE = 64

# The status of an operation. A negative value is a negated MPI error code.
PENDING = 0
DONE = 1
MISMATCH = 2
FORKED = 3  # this is a child's copy of it
UNMAPPED = 4  # a peer's payload, for want of virtual memory
CLEAN_MISMATCH = 5  # an Envelope showed it, and no rank has posted anything else
NO_ROOM = 6  # for the rows that another node has announced
CUDA_ERRORS = 1 << 16  # plus the driver's error code

# How long `advance` keeps trying.
ONCE = 0
BRIEFLY = 1  # for a punctual peer
PATIENTLY = 2  # and it offers its core to other processes
STARTING = 3  # once, by the call, which holds the operation's lock already

# The entry points of the kernel `launching.launch`, which `_calls.entry` describes.
LAUNCH = 0
START_INTO = 1
START_IF_PLANNED = 2
PREPARE = 3
PREPARE_PLAN = 4

# What is done with a bound call, as bits.
START = 1
WAIT = 2


class Words:
    """Integers at a fixed address, for as long as this object lives."""

    __slots__ = ("address", "values")

    def __init__(self, values: Iterable[int]) -> None:
        self.values = array("q", values)
        self.address = Address(self.values.buffer_info()[0])


def offset_of(record: Any, field: str) -> int:
    return WORD * int(record._fields.index(field))


def size_of(record: Any) -> int:
    return WORD * len(record._fields)


# The kinds of store.
CACHED = 0
STREAMED = 1  # past the cache; the writer must end with `stream_fence`
PREFETCHED = 2  # through the cache, with the lines fetched well ahead

# Steps

# A step finds memory as an offset from one of its operation's bases.
NOWHERE = 0  # so the offset is a plain number
TABLE = 1
SEND = 2  # this rank's payload on the window
RECEIVE = 3  # the message that was last opened
REQUESTS = 4
BASES = 5
SLOT = 6  # the room after the header of this rank's slot, where a small payload lies
SCRATCH = 7  # the operation's temporaries
# Of an operation on device arrays, in the order in which `device.capture` takes them
STREAM = 8  # on which its steps queue their work
EVENTS = 9
PINNED = 10
DEVICE = 11  # its temporaries there
FIRST_ARRAY = 12  # the inputs follow, and then the outputs
#: In a CALL this stands for the operation's sequence modulo TAGGED_CALLS, to make an MPI tag.
CALL_NUMBER = -1
#: Pending calls never share a tag. Earlier ones may, since MPI keeps their messages in order.
TAGGED_CALLS = 4 * _tuning.MAX_OUTSTANDING


class Needs(WritableStruct):
    """The start of a plan's table: what an operation must be given before its steps can run."""

    payload_bytes: int
    scratch_bytes: int
    requests: int
    batch_bytes: int  # what it adds to a bucket
    outputs: int  # offset of an Output for each
    steps: int  # offset of the first


class Output(NamedTuple):
    """It is followed by its shape."""

    like: int  # the input whose dtype it has, or -1
    nbytes: int
    ndim: int


class Step(NamedTuple):
    """The start of every step. The record of its kind follows."""

    kind: int
    nbytes: int


END = 0
COPY = 1
PAUSE = 2  # the call returns here: what follows needs the peers
PUBLISH = 3
AWAIT = 4
OPEN = 5
FOLD = 6
CLAIM = 7
COLLECT = 8
DESCRIBE = 9  # followed by the words of the call's description, for the peers' reports
CALL = 10
TEST_MPI = 11
RUN = 12
#: Like RUN, but it is taken even if an earlier step has failed.
FINALLY = 13


class Run(NamedTuple):
    """The kernel's own fields follow. It gets the operation and those, and gives a status."""

    kernel: Address


class Count(NamedTuple):
    """The fields of a kernel that takes a list, such as of ranks. The entries follow."""

    entries: int


class Copy(NamedTuple):
    """A strided copy. It is followed by its Loops, innermost first; there is at least one."""

    source: int
    source_offset: int
    target: int
    target_offset: int
    item_bytes: int
    stores: int
    convert: Address  # kernel that handles the innermost loop, or 0 to move bytes
    factor: int  # the base of a factor for `convert`, or NOWHERE
    paired: int  # whether the next step copies the same contiguous bytes
    loop_count: int


class Loop(NamedTuple):
    extent: int
    source_stride: int
    target_stride: int


class Walk(NamedTuple):
    """What the kernels of `walking` do. It is followed by its Loops, as a Copy is."""

    item_bytes: int
    source_rows: Address  # the indices that the outermost loop takes, or 0
    target_rows: Address
    loop_count: int


class Publish(NamedTuple):
    """Show the payload to the peers."""

    signature: int
    balance: int


class Await(NamedTuple):
    """Go on once these ranks, which follow, have published calls that match."""

    signature: int
    peers: int


class Open(NamedTuple):
    """Make RECEIVE the message that a peer's payload holds for this rank."""

    peer: int
    entry: int  # which DirectoryEntry of its directory, or SEARCHED
    in_slot: int  # whether that lies in its slot, wherever the payload does
    label: int  # the DirectoryEntry must have it
    peer_in_group: int


#: Among neighbours a directory lists only the messages that there are. The slot has their number,
#: and then their DirectoryEntries if those fit.
SEARCHED = -1
#: The payload itself, whatever it holds.
WHOLE_PAYLOAD = -2


class Fold(NamedTuple):
    """Reduce a range of several buffers. CLAIM and COLLECT divide it among the ranks."""

    kernel: Address
    peers: int  # the sources are the payloads of so many ranks
    in_place: int  # the source whose data already lies in the target, or -1
    offset: int
    items: int
    item_bytes: int
    target: int
    target_offset: int
    target_item_bytes: int
    divisor: int
    stores: int
    chunk_items: int = 0
    claims: int = 0  # offset in rank 0's payload of a cache line for each chunk


class Combine(NamedTuple):
    """Reduce the Sources that follow, for `folding.combine`."""

    kernel: Address
    target: int
    target_offset: int
    nbytes: int  # of each source
    divisor: int
    source_count: int


class Source(NamedTuple):
    peer: int  # whose payload it lies in, or OWN
    base: int  # if OWN
    offset: int


OWN = -1


class Share(NamedTuple):
    """For `folding.share`. A Combine follows."""

    claims: int  # offset in the leader's payload of a cache line for each chunk
    chunk_bytes: int


class Call(NamedTuple):
    """Call a function of MPI or a kernel. Its Arguments follow."""

    function: Address


class Argument(NamedTuple):
    base: int
    offset: int


class TestMpi(NamedTuple):
    """Go on once a range of the operation's requests is complete."""

    mpi_test: Address
    first: int
    requests: int


MOST_ARGUMENTS = 10
STATUS_BYTES = 128  # more than any library's MPI_Status


class Line(NamedTuple):
    """One of a plan's formulas, whose fields after the first are indices of values."""

    operator: int
    result: int
    left: int
    right: int


class Patch(NamedTuple):
    """A word of a plan's table that each call fills in."""

    word: int  # its index
    value: int  # the index of the value that it gets


#: Formulas are not trusted with a length beyond this, whose products might overflow.
LONGEST_OPERAND = 1 << 40

# The shared window

#: A rank at checkpoint s has finished everything up to s - MAX_OUTSTANDING, and goes on only
#: when its peers have reached that point too. So no slot is reused while it may be read.
RING_SLOTS = 2 * _tuning.MAX_OUTSTANDING + _tuning.CHECKPOINT_INTERVAL
#: A group has room for all its pending operations. A power of two, for a quick remainder.
OPERATION_PLACES = 2 * _tuning.MAX_OUTSTANDING
SLOT_BYTES = 576
#: The slots are followed by an annex for each, the warm annexes, and the owner's last checkpoint.
ANNEXES_OFFSET = RING_SLOTS * SLOT_BYTES
CHECKPOINT_OFFSET = ANNEXES_OFFSET + (RING_SLOTS + _tuning.WARM_ANNEXES) * _tuning.ANNEX_BYTES


class Header(WritableStruct):
    """The start of a slot. A tiny payload shares its cache line."""

    published: int  # sequence + 1, stored last
    signature: int
    balance: int
    payload: int  # offset into the owner's arena
    settled: int  # the owner has finished the calls before this one


class DirectoryEntry(WritableStruct):
    """An entry of the directory with which the payload of a Movement begins."""

    offset: int
    label: int  # its size, or among neighbours a digest of its route and shapes


class Tail(WritableStruct):
    """The last cache line of a slot. What it holds counts only if it has the call's sequence."""

    finished: int  # sequence + 1 once the owner no longer reads its peers' payloads
    signal: int  # of a leader: STAGES times its sequence, plus the stage that it has reached
    clean: int  # of a leader: sequence + 1 if it found a mismatch that left nothing in flight
    arrivals: int  # of a tree: STAGES times the sequence, plus how many children have arrived


STAGES = 1 << 10
PUBLISHED_OFFSET = offset_of(Header, "published")
INLINE_OFFSET = size_of(Header)
DESCRIPTION_OFFSET = 256
TAIL_OFFSET = SLOT_BYTES - CACHE_LINE
FINISHED_OFFSET = TAIL_OFFSET + offset_of(Tail, "finished")
INLINE_BYTES = DESCRIPTION_OFFSET - INLINE_OFFSET
SEARCHED_IN_SLOT = (INLINE_BYTES - WORD) // size_of(DirectoryEntry)
DESCRIPTION_WORDS = (TAIL_OFFSET - DESCRIPTION_OFFSET) // WORD


class DifferingCall(WritableStruct):
    """One of the two calls by which leaders show a mismatch. Its description follows."""

    signature: int
    node: int
    local_rank: int


DIFFERING_CALL_BYTES = size_of(DifferingCall) + DESCRIPTION_WORDS * WORD
#: A ring ends with the sequence + 1 of the latest mismatch between nodes, and its two calls.
DIFFERING_CALLS_OFFSET = CHECKPOINT_OFFSET + CACHE_LINE
RING_BYTES = DIFFERING_CALLS_OFFSET + WORD + 2 * DIFFERING_CALL_BYTES


class Climb(NamedTuple):
    """For `tree.climb`. The branches above this rank follow, the lowest first.

    Each is the number of its children, and then the last rank of each, which holds its total.
    """

    kernel: Address
    nbytes: int
    is_scan: int
    branches: int


class AwaitRoot(NamedTuple):
    """For `tree.await_root`."""

    counting_rank: int  # whose slot counts the arrivals at the root
    holding_rank: int  # whose payload holds the root's total


class PipelineStage(NamedTuple):
    """For `pipelining.advance`."""

    stage: int
    pipeline: int  # offset in TABLE
    peers: int  # offset in TABLE of an Await, or 0 if a CAPTURE must not receive


BEGIN, CAPTURE, COMPLETE = range(3)


class Pipeline(NamedTuple):
    """The messages of a call that go in pieces. The Span of its own source follows."""

    least_bytes: int  # a shorter message is written whole, before it is published
    least_piece_bytes: int
    most_piece_bytes: int
    least_places: int  # a message takes so many before it reuses one
    cached_bytes: int  # places beyond so much are written with non-temporal stores
    stores: int  # for the outputs
    keeps_inputs: int
    progress: int  # offset in SCRATCH of a PipelineProgress for each message, and one more
    outgoing: int  # offset in TABLE of an Outgoing and a Span for each
    outgoing_count: int
    incoming: int  # offset in TABLE of an Incoming, a Span and an Open for each
    incoming_count: int
    kernel: Address  # which folds the incoming messages into the target, or 0 to copy each
    own_source: int  # its position among the sources of that, or -1
    target: int
    target_offset: int
    divisor: int


class Span(NamedTuple):
    """A range of the bytes of a strided box, which count in C order."""

    base: int
    offset: int
    first: int
    nbytes: int
    item_bytes: int  # so many are consecutive
    loops: int  # offset in TABLE of the Loops over the items. There is one even if it counts none.
    loop_count: int


class Outgoing(NamedTuple):
    data: int  # offset in the payload
    room: int  # in bytes
    first_reader: int
    readers: int
    skipped: int  # a rank among them that does not read it, or -1


class Incoming(NamedTuple):
    sender: int
    reader: int  # this rank's number among its readers
    readers: int


class PipelineProgress(WritableStruct):
    piece_bytes: int  # which both ends work out from the size of the message
    pieces: int  # that have been sent, received or folded
    bytes_left: int
    oldest: int  # of an outgoing message: the first piece whose place has not been reused
    data: Address  # of an incoming one, once it has been opened


class Piece(NamedTuple):
    """The start of a payload that `joining.collect` reads."""

    length: int
    is_withheld: int  # or else the array follows


class Join(NamedTuple):
    """For `joining.collect`. The result's shape follows, with any length along the axis."""

    size: int
    is_receiver: int
    axis: int
    outer: int  # the product of the lengths before the axis
    inner_bytes: int  # of one position along it
    ndim: int


class CollectMessages(NamedTuple):
    """For `ragged.collect`."""

    first_sender: int
    senders: int
    message: int  # which of each sender's is for this rank


# Through MPI


class Posting(WritableStruct):
    """What the steps that post to MPI remember of a group."""

    earlier_calls: int = 0  # a digest of those that posted collectives before they had matched
    tickets: int = 0  # how many calls have asked for a turn to post
    turn: int = 0  # how many have had theirs
    in_flight: int = 0  # the messages to one peer of those that have had it, and not yet ended


class Pace(NamedTuple):
    """For the kernels of `pacing`."""

    posting: Address
    in_flight: Address  # the sum of all groups' `in_flight`
    messages: int  # that the call sends to one peer


class Padding(NamedTuple):
    """What `padding.isend` needs of MPI."""

    isend: Address
    contiguous: Address  # MPI_Type_contiguous, and likewise the next three
    resized: Address
    commit: Address
    free: Address
    byte: int
    nobody: int  # MPI_PROC_NULL


class Chain(NamedTuple):
    """For `checking.chain`."""

    posting: Address
    signature: int


class Envelope(WritableStruct):
    """What ranks without a common window reduce in every collective. A little data may follow."""

    digest: int  # the XOR of the ranks' parts; see `checking.seal`
    is_loose: int  # whether the call posts more than this


class Seal(NamedTuple):
    """For `checking.seal`, which fills in an Envelope."""

    envelope: int  # offset in SCRATCH
    signature: int
    balance: int
    is_loose: int


class Label(NamedTuple):
    """For `checking.stamp` and `checking.expect`: the first word of a message among neighbours."""

    base: int
    offset: int
    digest: int
    peer: int  # for the report of a mismatch


# Between nodes


class Greeting(WritableStruct):
    """What leaders reduce among themselves in every collective. Its data follows a line later."""

    lowest: int  # of the ranks' signatures, whose last bit says if the call has posted to MPI
    highest: int
    bits: int  # their OR
    balance: int
    nbytes: int  # of the data


class Meet(NamedTuple):
    """For `leading.meet`."""

    message: int  # offset in the payload of the Greeting
    data_bytes: int


class Judge(NamedTuple):
    """For `leading.judge`."""

    message: int
    has_ticket: int


class Signal(NamedTuple):
    """For `leading.signal` and `leading.hear`."""

    stage: int


class MpiLink(NamedTuple):
    """How a leader's kernels reach the other leaders."""

    comm: int
    byte: int
    isend: Address
    irecv: Address
    test: Address
    node: int
    nodes: int
    first_tag: int
    requests: int  # offset of theirs
    padded: int = 0  # a datatype for a send of `padded_bytes`
    padded_bytes: int = -1


class Greet(NamedTuple):
    """For `leading.greet`. It is followed by an MpiLink, and then by its Rounds."""

    message: int  # offset in the payload of the Greeting
    inbox: int
    kernel: Address  # which folds the data, or 0 to leave the peer's in the inbox
    rounds: int


class Round(NamedTuple):
    peer: int
    role: int


# The roles, as bits. With neither of the last two, what arrives replaces what was there.
SENDS, RECEIVES, GOES_FIRST, GOES_SECOND = 1, 2, 4, 8


class Bundles(NamedTuple):
    """For `bundling.bundle`. An MpiLink follows.

    A payload has a DirectoryEntry for each node, which points to a segment: a stride, then a
    message for each of that node's ranks. A bundle has the offset of each local rank's segment,
    and then those.
    """

    message: int
    directory: int  # offset in each payload
    outboxes: int  # offset in the leader's, or 0 if the only bundle rides with the greeting
    inboxes: int
    capacity: int


class OpenBundled(NamedTuple):
    """For `bundling.open_message`, which makes RECEIVE a message from another node."""

    is_bundled: int
    inbox: int  # if so, the offset of the bundle in the leader's payload
    sender: int  # and the sender's local rank on its own node
    base: int  # if not, where the message has been received
    offset: int


#: The bits of a count in a count round, which leave room for a mark. Enough for 10**12 rows.
COUNT_BITS = 40

# Exact sums: base-2**32 digits in units of 2**-1074, then counts of the non-finite values.
DIGIT_BITS = 32
DIGITS = 69
POSITIVE_INFINITIES = DIGITS
NEGATIVE_INFINITIES = DIGITS + 1
NANS = DIGITS + 2
ACCUMULATOR_WORDS = DIGITS + 3


class Mapping(NamedTuple):
    """An arena's place in this process. Its own first word says how many bytes are in use."""

    address: Address
    mapped_bytes: int
    file_bytes: int
    page_bytes: int
    lock: int
