"""How a group's ranks lie on nodes, and which ways of communicating they have agreed on."""

from __future__ import annotations

import functools
from array import array
from typing import Protocol

from mpicoll import _tuning
from mpicoll._model.pattern import Movement, Pattern, Reduction
from mpicoll._mpi import MPI
from mpicoll._native.layout import GOES_FIRST, GOES_SECOND, RECEIVES, SENDS, Posting, Words
from mpicoll._transports import libfabric, overruns
from mpicoll._transports.window import TURNED_OFF, Window, open_window

SPANS_NODES = "the group spans several nodes"
_NONE = 2**62  # above all else in a minimum


class Topology:
    """Making one is collective."""

    _has_lost_a_window = False
    #: Whether a send between nodes is quicker as a datatype with a gap. `libfabric` says why.
    pads_sends = False

    def __init__(self, comm: MPI.Intracomm, has_thread: bool) -> None:
        node = MPI.Intracomm(comm.Split_type(MPI.COMM_TYPE_SHARED, comm.rank))
        firsts = array("i", [node.bcast(comm.rank)]) * comm.size
        if node.size < comm.size:
            comm.Allgather(MPI.IN_PLACE, firsts)
        by_first: dict[int, list[int]] = {}
        for rank, first in enumerate(firsts):
            by_first.setdefault(first, []).append(rank)
        self._place(list(by_first.values()), comm.rank)
        window = open_window(node, self.local)
        node.Free()

        #: That of this node.
        self.window = window if isinstance(window, Window) else None
        #: Why there is none for the whole group.
        self.why_no_window = (
            SPANS_NODES if len(self.nodes) > 1 else "" if self.window else str(window)
        )
        may_mix = bool(self.window)
        is_lost = isinstance(window, str) and len(self.local) > 1 and TURNED_OFF not in window
        own = array(
            "q",
            [
                *(may_mix, may_mix and has_thread),
                (self.window and self.window.address_limit) or _NONE,
                comm.rank if is_lost else _NONE,
                not Topology._has_lost_a_window,
                (self.window and self.window.size_limit) or _NONE,
            ],
        )
        comm.Allreduce(MPI.IN_PLACE, own, MPI.MIN)
        #: The lowest limit, on virtual memory or an arena's size, among the ranks with a window.
        self.limit = min((x for x in (own[2], own[5]) if x != _NONE), default=None)
        self.has_room_for_any_size = own[5] == _NONE and (
            own[2] == _NONE or self.widest <= _tuning.FEW_MAPPED_PEERS
        )
        #: Why a node has no window, on one rank, unless a member has met that before.
        self.news = str(window) if own[3] == comm.rank and own[4] else ""
        Topology._has_lost_a_window |= own[3] != _NONE
        #: Whether neighbours use the window within a node, and MPI between nodes.
        self.may_mix = bool(own[0]) and len(self.nodes) > 1
        #: Whether leaders speak for their nodes. A thread must do that when they are elsewhere.
        self.may_relay = bool(own[1]) and len(self.nodes) > 1
        #: Whether its ranks are few, and each alone on its node.
        self.is_pairwise = 1 < len(self.nodes) == comm.size <= _tuning.PAIRWISE_NODES
        #: Whether every rank has a window and a progress thread.
        self.has_threads = bool(own[1])
        self.pads_sends = len(self.nodes) > 1 and libfabric.acknowledges_sends()
        is_limited = len(self.nodes) > 1 and libfabric.limits_early_messages()
        #: Whether this rank holds calls back for that limit, which its thread must then post.
        self.is_paced = is_limited and has_thread
        #: Without a thread it cannot, and stalls where plain MPI calls would.
        self.may_stall = is_limited and not has_thread
        #: Whether it posts a large collective only once the calls have matched.
        self.checks_first = has_thread and bool(self.why_no_window) and overruns.are_possible()
        self.posting = Words(Posting())
        self.leaders = MPI.COMM_NULL
        if self.may_relay:
            self.leaders = comm.Split(0 if self.is_leader else MPI.UNDEFINED, comm.rank)

    def _place(self, nodes: list[list[int]], rank: int) -> None:
        #: The group ranks on each node, in order.
        self.nodes = nodes
        self.node_of, self.local_rank_of = (
            array("i", [0]) * sum(map(len, nodes)) for _ in range(2)
        )
        for index, ranks in enumerate(nodes):
            for local_rank, own in enumerate(ranks):
                self.node_of[own], self.local_rank_of[own] = index, local_rank
        self.node, self.is_leader = self.node_of[rank], not self.local_rank_of[rank]
        self.local, self.widest = nodes[self.node], max(map(len, nodes))
        #: Whether the nodes' ranks follow each other, so that the order of a reduction allows them.
        self.is_in_blocks = all(ranks[-1] - ranks[0] < len(ranks) for ranks in nodes)

    @functools.cached_property
    def rounds(self) -> list[tuple[int, int]]:
        """The peer and the role of this node's leader in each round of a greeting.

        They double their distance. Nodes beyond a power of two first hand over to the next.
        """
        own, power = self.node, 1 << len(self.nodes).bit_length() - 1
        spare = len(self.nodes) - power
        if own < 2 * spare and not own % 2:
            return [(own + 1, SENDS), (own + 1, RECEIVES)]
        place, rounds = own // 2 if own < 2 * spare else own - spare, []
        for bit in range(power.bit_length() - 1):
            other = place ^ 1 << bit
            order = GOES_FIRST if place < other else GOES_SECOND
            rounds.append(
                (2 * other + 1 if other < spare else other + spare, SENDS | RECEIVES | order)
            )
        if own < 2 * spare:
            return [(own - 1, RECEIVES | GOES_SECOND), *rounds, (own - 1, SENDS)]
        return rounds

    def has_room_for(self, pattern: Pattern) -> bool:
        """Whether the window can hold and map its payloads. All ranks answer alike."""
        if not self.limit or pattern.is_among_neighbours or pattern.is_round:
            return True
        if isinstance(pattern, Reduction):
            items = sum(box.size for part in pattern.parts for box in part)
            nbytes = items * pattern.dtype.itemsize * self.widest
        elif isinstance(pattern, Movement) and pattern.is_multicast:
            boxes = [box for boxes in pattern.receives.values() for box in boxes]
            nbytes = sum(box.size * pattern.outputs[box.array].dtype.itemsize for box in boxes)
        elif pattern.uniform:
            nbytes = sum(spec.nbytes for spec in pattern.inputs) * self.widest
        else:
            return self.has_room_for_any_size
        return bool(nbytes <= self.limit // _tuning.PAYLOADS_PER_LIMIT)

    def close(self) -> None:
        if self.leaders:
            self.leaders.Free()
        if self.window:
            self.window.close()


class Link(Protocol):
    """How the ranks of a group reach each other."""

    comm: MPI.Intracomm
    topology: Topology
    window: Window | None  # if it is the whole group's

    @property
    def is_on_one_node(self) -> bool: ...
