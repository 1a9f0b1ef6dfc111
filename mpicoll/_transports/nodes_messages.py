"""Messages for single ranks on a group that spans nodes. Those within a node use the window."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from mpicoll import _tuning
from mpicoll._model.lengths import is_always, larger, round_up, wrapped
from mpicoll._model.pattern import Box, Flow, Messages, Movement, message_digest
from mpicoll._mpi import MPI
from mpicoll._native import layout
from mpicoll._native.layout import CACHE_LINE, RECEIVE, SEND, WORD
from mpicoll._transports import window_lowering
from mpicoll._transports.delivery import Delivery
from mpicoll._transports.mailing import PARCEL_BYTES, Mailing
from mpicoll._transports.mpi_calls import MpiCalls
from mpicoll._transports.placement import Place
from mpicoll._transports.relay import Relay, signature
from mpicoll._transports.steps import Steps, message_bytes
from mpicoll._transports.topology import Link, Topology


def _far(messages: Messages, topology: Topology) -> Messages:
    return {
        int(peer): boxes
        for peer, boxes in messages.items()
        if topology.node_of[peer] != topology.node
    }


def among_neighbours(steps: Steps, link: Link, pattern: Movement, copy_input: bool) -> None:
    """Each message to another node begins with a label, by which its receiver knows a mismatch."""
    topology, window, rank = link.topology, link.topology.window, pattern.rank
    assert window is not None
    window_lowering.describe(steps)
    calls, delivery = MpiCalls(steps, link.comm, Place(0), Place(0)), Delivery(steps, pattern)
    sends, receives = _far(pattern.sends, topology), _far(pattern.receives, topology)
    steps.partners = sorted({*sends, *receives})

    def label(source: int, target: int, boxes: Sequence[Box]) -> int:
        digest: int = wrapped(pattern.signature + message_digest(source, target, boxes))
        return digest

    labels, places, large, posts = {}, {}, [], []
    for peer, boxes in receives.items():
        nbytes = message_bytes(boxes, pattern.outputs)
        is_large = bool(nbytes >= _tuning.UNLABELLED_BYTES)
        direct = steps.lying_in_output(boxes) if is_large and not pattern.op else None
        labels[peer] = steps.arrays.buffer(WORD + (0 if direct else nbytes))
        places[peer] = None if direct else labels[peer].plus(WORD)
        calls.post("Irecv", labels[peer], WORD + (0 if is_large else nbytes), peer)
        large += [(direct or labels[peer].plus(WORD), nbytes, peer)] * is_large
    labelled = steps.requests
    for peer, boxes in sends.items():
        nbytes = message_bytes(boxes, pattern.inputs)
        is_large = bool(nbytes >= _tuning.UNLABELLED_BYTES)
        direct = steps.lying_in_input(boxes) if is_large and not copy_input else None
        steps.keeps_inputs |= bool(direct)
        message = steps.arrays.buffer(WORD + (0 if direct else nbytes))
        steps.pack(() if direct else boxes, message.plus(WORD))
        steps.run("leading.stamp", *message, label(rank, peer, boxes))
        posts.append(
            functools.partial(
                calls.post, "Isend", message, WORD + (0 if is_large else nbytes), peer
            )
        )
        if is_large:
            posts.append(
                functools.partial(calls.post, "Isend", direct or message.plus(WORD), nbytes, peer)
            )
    mailing = Mailing(steps, pattern, window)
    # All inputs have been read, so MPI may write to an output that overlaps them.
    for arguments in large:
        calls.post("Irecv", *arguments)
    for post in posts:
        post()
    near = [window.index[peer] for peer in pattern.peers if peer in window.index]
    window_lowering.meet_peers(steps, signature(steps, True), near)
    steps.test(0, labelled)
    for peer, boxes in receives.items():
        steps.run("leading.expect", *labels[peer], label(peer, rank, boxes), peer)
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
    parcels = window.size * PARCEL_BYTES  # after the directory
    relay = Relay(
        steps, topology, capacity * rides, parcels + len(nodes) * PARCEL_BYTES * (limit >= 0)
    )
    outboxes, inboxes = (
        relay.reserve(len(nodes) * capacity) if limit >= 0 and not rides else 0 for _ in range(2)
    )
    calls, delivery = MpiCalls(steps, link.comm, Place(0), Place(0)), Delivery(steps, pattern)
    mailing = Mailing(steps, pattern, window, relay.own_start)
    sends, receives = _far(pattern.sends, topology), _far(pattern.receives, topology)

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
    steps.write(segments, Place(SEND, parcels))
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
    for name, place, nbytes, peer in posts:
        travels = nbytes > larger(limit, 0)
        if not is_always(travels == 0):
            calls.post(name, place, nbytes, travels * peer + (1 - travels) * MPI.PROC_NULL)
    direct = steps.requests

    relay.publish(
        is_loose=pattern.flow is not Flow.BARRIER and not (pattern.is_round and limit >= WORD)
    )
    bundles = layout.Bundles(relay.message, parcels, outboxes, inboxes, capacity)
    if relay.is_leader and rides:
        steps.run("bundling.bundle", *bundles, *relay.link(0))
    relay.greet()
    if relay.is_leader and outboxes:
        steps.run("bundling.bundle", *bundles, *relay.link(2 * len(nodes)))
    relay.catch_up()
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
        steps.run(
            "bundling.open_message", nbytes <= limit, bundle, topology.local_rank_of[source], *place
        )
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
