"""The steps of an `exchange` that is one operation, within a node and between nodes.

Peers on this node read their rows from the payload. Each of the others gets a message with a
`RowHead`, which begins with an envelope or a label. The rows ride with that unless they are many.
"""

from __future__ import annotations

from mpicoll import _mpi, _tuning
from mpicoll._model.lengths import wrapped
from mpicoll._model.pattern import Migration, Spec, message_digest
from mpicoll._mpi import MPI
from mpicoll._native import layout, row_layout
from mpicoll._native.layout import WORD
from mpicoll._native.loader import load
from mpicoll._native.word_types import Address
from mpicoll._transports import meeting, mpi_ops, pairs, relay, tags
from mpicoll._transports.labels import MESSAGES_PER_PEER
from mpicoll._transports.mpi_calls import MpiCalls, isend_for
from mpicoll._transports.pacing import Turn
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps
from mpicoll._transports.topology import Link

_HEAD_BYTES = layout.size_of(row_layout.RowHead)
_LABELLED = range(tags.LABELLED, tags.LABELLED + 1)


def lower(steps: Steps, link: Link, pattern: Migration, transport: str) -> None:
    window, dest = link.topology.window, pattern.inputs[-1]
    assert window is not None
    # The kernels find the work space at the start of SCRATCH.
    steps.arrays.buffer(row_layout.work_words(dest.shape[0], len(pattern.peers)) * WORD)
    steps.inspect = load("migrating.inspect").address
    steps.is_blocking = steps.keeps_inputs = True
    if transport == "pairs":
        _among_pairs(steps, link, pattern)
    elif transport == "nodes":
        _among_neighbours(steps, link, pattern)
    else:
        _write_table(steps, link, pattern, {}, {})
        meeting.describe(steps)
        steps.run("migrating.pack")
        meeting.meet_peers(steps, pattern.signature, pattern.peers)
    steps.run("migrating.collect")


def _write_table(
    steps: Steps, link: Link, pattern: Migration, heads: dict[int, Place], inboxes: dict[int, Place]
) -> None:
    """It must be the plan's first constant. The peers on other nodes have a head and an inbox."""
    *columns, _ = pattern.inputs
    row_bytes = sum(Spec(shape[1:], dtype).nbytes for shape, dtype in columns)
    peers, local_rank_of = pattern.peers, link.topology.local_rank_of
    routes = [
        row_layout.RowRoute(row_layout.FAR, heads[peer].offset, inboxes[peer].offset)
        if peer in heads
        else row_layout.RowRoute(local_rank_of[peer], 0, 0)
        for peer in peers
    ]
    fields = row_layout.Migrate(pattern.rank, pattern.size, len(columns), row_bytes, len(peers))
    steps.constant([*fields, *peers, *(word for route in routes for word in route)])


def _among_pairs(steps: Steps, link: Link, pattern: Migration) -> None:
    envelopes = pairs.Envelopes(steps, link)
    heads = {peer: envelopes.new(_HEAD_BYTES) for peer in envelopes.peers}
    _write_table(steps, link, pattern, heads, envelopes.inboxes)
    envelopes.seal(list(heads.values()), is_loose=False)
    steps.run("migrating.pack")
    turn, capacity = Turn(steps, link.topology, MESSAGES_PER_PEER), envelopes.capacity
    turn.take()
    envelopes.receive()
    _post(steps, link, "send_heads", len(heads), capacity, tags.GREETINGS)
    turn.pass_on()
    steps.add(layout.PAUSE)
    envelopes.await_all()
    envelopes.verify()
    _finish_long_messages(steps, link, len(heads), capacity)


def _among_neighbours(steps: Steps, link: Link, pattern: Migration) -> None:
    topology, rank, capacity = link.topology, pattern.rank, _tuning.GREETING_BYTES
    far = steps.partners = [x for x in pattern.peers if topology.node_of[x] != topology.node]
    near = [topology.local_rank_of[x] for x in pattern.peers if x not in far]
    heads = {peer: steps.arrays.buffer(_HEAD_BYTES) for peer in far}
    inboxes = {peer: steps.arrays.buffer(capacity) for peer in far}
    _write_table(steps, link, pattern, heads, inboxes)
    signature, calls = relay.signature(steps, True), MpiCalls(steps, link.comm, Place(0), Place(0))

    def label(kernel: str, place: Place, source: int, target: int, peer: int) -> None:
        digest = wrapped(signature + message_digest(source, target, ()))
        steps.run(f"checking.{kernel}", *layout.Label(*place, digest, peer))

    meeting.describe(steps)
    for peer in far:
        label("stamp", heads[peer], rank, peer, peer)
    steps.run("migrating.pack")
    meeting.publish(steps, signature)
    turn = Turn(steps, topology, MESSAGES_PER_PEER)
    if far:
        turn.take()
        for peer in far:
            calls.post("Irecv", inboxes[peer], capacity, peer, tags.LABELLED)
        _post(steps, link, "send_heads", len(far), capacity, _LABELLED)
        turn.pass_on()
    meeting.await_peers(steps, signature, near)
    steps.prepare_to_read(near)
    if far:
        steps.test()
        for peer in far:
            label("expect", inboxes[peer], peer, rank, peer)
        _finish_long_messages(steps, link, len(far), capacity)


def _finish_long_messages(steps: Steps, link: Link, peers: int, capacity: int) -> None:
    """Both ends are inside the call, so these need not be posted before their lengths are known."""
    first = steps.requests
    _post(steps, link, "post_long_messages", 2 * peers, capacity, tags.DATA)
    steps.test(first)


def _post(
    steps: Steps, link: Link, kernel: str, requests: int, capacity: int, own_tags: range
) -> None:
    unit = mpi_ops.row_datatype(row_layout.ROW_UNIT_BYTES)
    fields = row_layout.PostRows(
        comm=wrapped(link.comm.handle),
        byte=wrapped(MPI.BYTE.handle),
        unit=wrapped(unit.handle),
        isend=isend_for(steps),
        irecv=Address(_mpi.function_address("MPI_Irecv")),
        nobody=MPI.PROC_NULL,
        first_tag=own_tags.start,
        tags=len(own_tags),
        capacity=capacity,
        requests=steps.new_requests(requests) * WORD,
    )
    steps.run(f"row_messages.{kernel}", *fields)
