"""Two-level gathers and broadcasts: each message reaches a node once, at its leader."""

from __future__ import annotations

from mpicoll._model.pattern import Flow, Movement
from mpicoll._native.layout import SEND
from mpicoll._transports.mpi_calls import MpiCalls, Span
from mpicoll._transports.mpi_lowering import consecutive
from mpicoll._transports.nodes_reductions import gathering_kernel
from mpicoll._transports.placement import Place
from mpicoll._transports.relay import Relay, pieces
from mpicoll._transports.steps import message_bytes


def lower(relay: Relay, pattern: Movement, is_small: bool) -> None:
    """The leader's buffer has all messages, in the order of their nodes."""
    steps, topology, rank = relay.steps, relay.topology, pattern.rank
    receives = {int(source): boxes for source, boxes in pattern.receives.items()}
    sources = sorted(receives, key=lambda source: (topology.node_of[source], source))
    sizes = (message_bytes(receives[source], pattern.outputs) for source in sources)
    spans = dict(zip(sources, consecutive(sizes), strict=True))
    near = [source for source in sources if topology.node_of[source] == topology.node]
    nbytes = spans[sources[-1]].end
    buffer = relay.data if is_small else relay.reserve(nbytes)

    def captured(source: int) -> Place:
        if source == topology.local[0]:
            return relay.place(buffer + spans[source].offset)
        return Place(SEND) if source == rank else steps.look_at(topology.local_rank_of[source])

    if relay.is_leader and is_small:
        steps.clear(Place(SEND, buffer), nbytes)
    if rank in spans:
        steps.keep(pattern.own_copies)
        steps.pack(pattern.sends[rank], captured(rank))
        steps.payload_bytes = spans[rank].nbytes
    relay.publish(calls_mpi=not is_small, data_bytes=nbytes if is_small else 0)
    if not is_small:
        relay.greet()
        relay.catch_up()
    for source in near[rank in near :] if relay.is_leader else ():
        steps.move(
            captured(source), Place(SEND, buffer + spans[source].offset), spans[source].nbytes
        )
    if is_small:
        relay.greet(gathering_kernel())
        relay.catch_up()

    is_broadcast, requests = pattern.flow is Flow.BROADCAST, [steps.requests]
    cuts = (
        []
        if is_small
        else [Span(*x) for x in (pieces(nbytes, 1) if is_broadcast else [(0, nbytes)])]
    )
    for cut in cuts:
        if relay.is_leader:
            calls = MpiCalls(steps, relay.comm, Place(SEND, buffer), Place(SEND, buffer))
            if is_broadcast:
                calls.broadcast(topology.node_of[sources[0]], cut)
            else:
                calls.all_gather(
                    consecutive(sum(spans[x].nbytes for x in xs) for xs in topology.nodes)
                )
        requests.append(steps.requests)
    if cuts:
        relay.pass_turn()
    for source in near:
        if source != rank:
            steps.unpack(receives[source], captured(source))

    far = [source for source in sources if topology.node_of[source] != topology.node]
    output = steps.lying_in_output(receives[far[0]]) if is_broadcast and far and cuts else None
    for index, cut in enumerate(cuts if far or relay.is_leader else ()):
        steps.test(requests[index], requests[index + 1])
        relay.catch_up()
        if output:
            steps.move(relay.place(buffer + cut.offset), output.plus(cut.offset), cut.nbytes)
    start = relay.place(buffer)
    for source in () if output else far:
        steps.unpack(receives[source], start.plus(spans[source].offset))
