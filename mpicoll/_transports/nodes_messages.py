"""Messages for single ranks on a group that spans nodes. Those within a node use the window."""

from __future__ import annotations

import functools
from typing import NamedTuple

from mpicoll import _tuning
from mpicoll._model.lengths import is_always, larger, round_up
from mpicoll._model.pattern import Flow, Messages, Movement
from mpicoll._mpi import MPI
from mpicoll._native import layout
from mpicoll._native.layout import CACHE_LINE, RECEIVE, SEND, WORD
from mpicoll._transports import meeting, tags
from mpicoll._transports.delivery import Delivery
from mpicoll._transports.labels import MESSAGES_PER_PEER, Labels
from mpicoll._transports.mailing import ENTRY_BYTES, Mailing
from mpicoll._transports.mpi_calls import MpiCalls
from mpicoll._transports.pacing import Turn
from mpicoll._transports.placement import Place
from mpicoll._transports.relay import Relay, signature
from mpicoll._transports.scattering import RECEIVES, SENDS, ThrottledCalls, staggered
from mpicoll._transports.steps import Steps, message_bytes
from mpicoll._transports.topology import Link, Topology


class _Message(NamedTuple):
    """To or from a neighbour on another node. Unless it is large, its data follows the label."""

    peer: int
    label: Place
    data: Place
    nbytes: int


def _is_apart(nbytes: int) -> bool:
    return bool(nbytes >= _tuning.UNLABELLED_BYTES)


def _far(messages: Messages, topology: Topology) -> Messages:
    return {
        int(peer): boxes
        for peer, boxes in messages.items()
        if topology.node_of[peer] != topology.node
    }


def among_neighbours(steps: Steps, link: Link, pattern: Movement, copy_input: bool) -> None:
    """Each message to another node begins with a label, by which its receiver knows a mismatch."""
    topology, window = link.topology, link.topology.window
    assert window is not None
    meeting.describe(steps)
    calls, delivery = MpiCalls(steps, link.comm, Place(0), Place(0)), Delivery(steps, pattern)
    sends, receives = _far(pattern.sends, topology), _far(pattern.receives, topology)
    steps.partners = sorted({*sends, *receives})

    labels = Labels(steps, link, pattern, signature(steps, True))

    def with_label(peer: int, nbytes: int, direct: Place | None) -> _Message:
        buffer = steps.arrays.buffer(WORD + (0 if direct else nbytes))
        return _Message(peer, buffer, direct or buffer.plus(WORD), nbytes)

    arriving, leaving, places = [], [], {}
    for peer, boxes in receives.items():
        nbytes = message_bytes(boxes, pattern.outputs)
        direct = steps.lying_in_output(boxes) if _is_apart(nbytes) and not pattern.op else None
        arriving.append(with_label(peer, nbytes, direct))
        places[peer] = None if direct else arriving[-1].data
    for peer, boxes in sends.items():
        nbytes = message_bytes(boxes, pattern.inputs)
        direct = steps.lying_in_input(boxes) if _is_apart(nbytes) and not copy_input else None
        steps.keeps_inputs |= bool(direct)
        leaving.append(with_label(peer, nbytes, direct))
        steps.pack(() if direct else boxes, leaving[-1].data)
    mailing = Mailing(steps, pattern, window)
    meeting.publish(steps, signature(steps, True))
    steps.settle()

    # All inputs have been read, so MPI may write to an output that overlaps them.
    turn = Turn(steps, topology, MESSAGES_PER_PEER)
    if steps.partners:
        turn.take()
    for peer, label, _, nbytes in arriving:
        labels.receive(peer, label, 0 if _is_apart(nbytes) else nbytes)
    labelled = steps.requests
    for peer, _, data, nbytes in arriving:
        if _is_apart(nbytes):
            calls.post("Irecv", data, nbytes, peer)
    for peer, label, data, nbytes in leaving:
        labels.send(peer, label, 0 if _is_apart(nbytes) else nbytes)
        if _is_apart(nbytes):
            calls.post("Isend", data, nbytes, peer)
    if steps.partners:
        turn.pass_on()

    near = [window.index[peer] for peer in pattern.peers if peer in window.index]
    meeting.await_peers(steps, signature(steps, True), near)
    steps.prepare_to_read(near)
    steps.test(0, labelled)
    for message in arriving:
        labels.check(message.peer, message.label)
    steps.test(labelled)
    delivery.finish(lambda source: places[source] if source in places else mailing.open(source))


def among_all(steps: Steps, link: Link, pattern: Movement, copy_input: bool) -> None:
    """Small messages cross in the leaders' bundles, and the others directly.

    Which way a message takes is arithmetic and no decision, so one plan serves changing counts.
    """
    topology, window = link.topology, link.topology.window
    assert window is not None
    nodes, (capacity, limit) = topology.nodes, _bundle_sizes(topology, pattern.flow)
    rides = limit >= 0 and len(nodes) == 2 and capacity == _tuning.GREETING_BYTES
    node_directory = window.size * ENTRY_BYTES  # after the directory
    relay = Relay(
        steps, topology, capacity * rides, node_directory + len(nodes) * ENTRY_BYTES * (limit >= 0)
    )
    outboxes, inboxes = (
        relay.reserve(len(nodes) * capacity) if limit >= 0 and not rides else 0 for _ in range(2)
    )
    calls, delivery = ThrottledCalls(steps, link.comm, Place(0), Place(0)), Delivery(steps, pattern)
    mailing = Mailing(steps, pattern, window, relay.own_start)
    sends = staggered(_far(pattern.sends, topology), topology, pattern.rank, SENDS)
    receives = staggered(_far(pattern.receives, topology), topology, pattern.rank, RECEIVES)

    sizes = {peer: message_bytes(boxes, pattern.inputs) for peer, boxes in sends.items()}
    offset = round_up(steps.payload_bytes, WORD)
    slots: dict[int, int] = {}
    segments: list[int] = []
    for node, ranks in enumerate(nodes if limit >= 0 else ()):
        own = [peer for peer in ranks if peer in sizes] if node != topology.node else []
        stride = functools.reduce(larger, (sizes[x] * (sizes[x] <= limit) for x in own), 0)
        slots |= {peer: offset + WORD + topology.local_rank_of[peer] * stride for peer in own}
        segments += offset, round_up(WORD + len(ranks) * stride, WORD)
        steps.write([stride], Place(SEND, offset))
        offset += segments[-1]
    steps.write(segments, Place(SEND, node_directory))
    posts: list[tuple[str, Place, int, int]] = []
    for peer, boxes in sends.items():
        is_direct, offset = sizes[peer] > limit, round_up(offset, CACHE_LINE)
        place = None if copy_input or not is_direct else steps.lying_in_input(boxes)
        steps.keeps_inputs |= bool(place)
        if place is None:
            place = Place(SEND, is_direct * offset + (1 - is_direct) * slots.get(peer, 0))
            steps.pack(boxes, place)
            offset += is_direct * sizes[peer]
        posts.append(("Isend", place, sizes[peer], peer))
    steps.payload_bytes = offset

    arrivals = {}
    for peer, boxes in receives.items():
        nbytes, output = message_bytes(boxes, pattern.outputs), steps.lying_in_output(boxes)
        arrivals[peer] = nbytes, output, output or steps.arrays.buffer(nbytes * (nbytes > limit))
        posts.insert(len(arrivals) - 1, ("Irecv", arrivals[peer][2], nbytes, peer))
    relay.show(
        is_loose=pattern.flow is not Flow.BARRIER and not (pattern.is_round and limit >= WORD)
    )
    turn = Turn(steps, topology, messages=2 + bool(outboxes))
    if may_post := bool(posts) or relay.is_leader:
        turn.take()
    for name, place, nbytes, peer in posts:
        travels = nbytes > larger(limit, 0)
        if not is_always(travels == 0):
            calls.post(name, place, nbytes, travels * peer + (1 - travels) * MPI.PROC_NULL)
    direct = steps.requests
    if may_post:
        turn.pass_on()

    relay.meet()
    bundles = layout.Bundles(relay.message, node_directory, outboxes, inboxes, capacity)
    if relay.is_leader and rides:
        steps.run("bundling.bundle", *bundles, *relay.link(0, tags.BUNDLES))
    relay.greet()
    if relay.is_leader and outboxes:
        steps.run("bundling.bundle", *bundles, *relay.link(2 * len(nodes), tags.BUNDLES))
    relay.catch_up()
    calls.finish()
    steps.test(0, direct)

    def open_message(source: int) -> Place | None:
        if source not in arrivals:
            return mailing.open(source)
        nbytes, output, place = arrivals[source]
        if is_always(nbytes > limit):
            return None if output else place
        bundle = (
            relay.inbox + CACHE_LINE if rides else inboxes + topology.node_of[source] * capacity
        )
        fields = layout.OpenBundled(nbytes <= limit, bundle, topology.local_rank_of[source], *place)
        steps.run("bundling.open_message", *fields)
        return Place(RECEIVE)  # a copy onto itself is skipped

    delivery.finish(open_message)


def _bundle_sizes(topology: Topology, flow: Flow) -> tuple[int, int]:
    """The capacity of a bundle, and the largest message in one, which is -1 if there are none."""
    ranks, nodes = topology.widest, len(topology.nodes)
    overhead = 3 * WORD  # for each sender: its offset, its stride, and padding
    capacity = max(_tuning.GREETING_BYTES, ranks * (overhead + ranks * _tuning.LEAST_BUNDLED_BYTES))
    is_worthwhile = nodes == 2 or (flow is Flow.ALL_TO_ALL and ranks > 1)
    if flow is Flow.BARRIER or not is_worthwhile or nodes * capacity > _tuning.MOST_BUNDLES_BYTES:
        return 0, -1
    return capacity, (capacity // ranks - overhead) // ranks
