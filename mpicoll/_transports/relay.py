"""A node's part in a two-level plan: its leader greets the others, and the rest follow it."""

from __future__ import annotations

import itertools

from mpicoll import _mpi, _tuning
from mpicoll._model.lengths import larger, round_up, wrapped
from mpicoll._mpi import MPI
from mpicoll._native import layout
from mpicoll._native.layout import CACHE_LINE, SEND
from mpicoll._native.word_types import NO_ADDRESS, Address
from mpicoll._transports import checks, meeting, tags
from mpicoll._transports.mpi_calls import isend_for, padded_send
from mpicoll._transports.pacing import Turn
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps
from mpicoll._transports.topology import Topology


def signature(steps: Steps, is_loose: bool) -> int:
    """Its last bit says whether the call posts to MPI before the calls are known to match."""
    pattern = steps.pattern
    digest = meeting.signature_in_flight(pattern) if is_loose else pattern.signature
    own: int = wrapped(2 * digest + is_loose)
    return own


def pieces(items: int, itemsize: int) -> list[tuple[int, int]]:
    """The first item and the length of each piece in which a large message crosses."""
    count = (items * itemsize + _tuning.RELAYED_PIECE_BYTES - 1) // _tuning.RELAYED_PIECE_BYTES
    count = _tuning.MAX_PIECES if count >= _tuning.MAX_PIECES else max(int(count), 1)
    ends = [index * items // count for index in range(count + 1)]
    return [(first, end - first) for first, end in itertools.pairwise(ends)]


class Relay:
    """All ranks of the node make the same calls, and so know the layout of the leader's payload."""

    def __init__(
        self, steps: Steps, topology: Topology, data_bytes: int = 0, start: int = 0
    ) -> None:
        """So much data rides with the greeting. The payloads keep `start` bytes for themselves."""
        self.steps, self.topology, self.is_leader = steps, topology, topology.is_leader
        self.comm: MPI.Intracomm = topology.leaders  # type: ignore[assignment]
        self._start = self._end = round_up(start, CACHE_LINE)
        self.message = self.reserve(
            CACHE_LINE + larger(data_bytes, 2 * layout.DIFFERING_CALL_BYTES)
        )
        self.inbox = self.reserve(CACHE_LINE + _tuning.GREETING_BYTES)
        self.data, self._has_ticket, self._stage = self.message + CACHE_LINE, False, 0
        self._greeting_bytes = CACHE_LINE
        meeting.describe(steps)
        steps.needs_thread = self.is_leader
        if self.is_leader:
            steps.partners = [topology.nodes[peer][0] for peer, _ in topology.rounds]

    def reserve(self, nbytes: int) -> int:
        """The offset of a buffer in the leader's payload."""
        start, self._end = self._end, round_up(self._end + nbytes + 1, CACHE_LINE)
        return start

    def start_of(self, local_rank: int) -> int:
        """Where a rank's own data begins. Nothing more may be reserved."""
        return self._start if local_rank else self._end

    @property
    def own_start(self) -> int:
        return self.start_of(0 if self.is_leader else 1)

    def publish(self, calls_mpi: bool = False, data_bytes: int = 0) -> None:
        """For a call in which only leaders post. `calls_mpi`: they start MPI's collectives."""
        self.show(is_loose=False, calls_mpi=calls_mpi)
        if self.is_leader:
            # Half of the room at most, so that two large calls still overlap.
            most_pieces = self.steps.nbytes // _tuning.RELAYED_PIECE_BYTES + 1
            messages = -larger(-1 - calls_mpi * most_pieces, -_tuning.EARLY_MESSAGES // 2)
            turn = Turn(self.steps, self.topology, messages)
            turn.take()
            turn.pass_on()  # since the leaders' own tickets keep their collectives in order
        self.meet(data_bytes)

    def show(self, is_loose: bool, calls_mpi: bool = False) -> None:
        """The first half of `publish`. `is_loose` says that this rank posts before `meet`."""
        steps, self._has_ticket = self.steps, calls_mpi and self.is_leader
        steps.payload_bytes = larger(steps.payload_bytes, self.own_start)
        if self._has_ticket:
            steps.run("leading.take_ticket")
        meeting.publish(steps, signature(steps, is_loose))
        steps.settle()

    def meet(self, data_bytes: int = 0) -> None:
        self._greeting_bytes = CACHE_LINE + data_bytes
        if self.is_leader:  # it goes on within the call, as far as it can
            self.steps.run("leading.meet", *layout.Meet(self.message, data_bytes))
            self.steps.prepare_to_read(range(len(self.topology.local)))
        else:
            self.steps.add(layout.PAUSE)

    def greet(self, kernel: Address = NO_ADDRESS) -> None:
        """The kernel folds the data of two leaders."""
        if self.is_leader:
            rounds = [layout.Round(peer, role) for peer, role in self.topology.rounds]
            head = layout.Greet(self.message, self.inbox, kernel, len(rounds))
            link = self.link(2, tags.GREETINGS)
            if padded := padded_send(self.steps, nbytes := self._greeting_bytes):
                link = link._replace(padded=wrapped(padded.handle), padded_bytes=nbytes)
            self.steps.run("leading.greet", *head, *link, *itertools.chain(*rounds))
            self.steps.run("leading.judge", *layout.Judge(self.message, self._has_ticket))

    def pass_turn(self) -> None:
        if self.is_leader:
            self.steps.run("leading.pass_turn")

    def catch_up(self) -> None:
        """The node's other ranks go on once the leader has come here."""
        self._stage += 1
        assert self._stage < layout.STAGES  # or it would read as a stage of the next call
        kernel = "leading.signal" if self.is_leader else "leading.hear"
        self.steps.run(kernel, *layout.Signal(self._stage))
        if not self.is_leader and self._stage == 1:
            self.steps.prepare_to_read(range(len(self.topology.local)))

    def link(self, requests: int, own_tags: range) -> layout.MpiLink:
        irecv, test = (Address(_mpi.function_address(f"MPI_{x}")) for x in ("Irecv", "Test"))
        isend = isend_for(self.steps)
        return layout.MpiLink(
            *(wrapped(self.comm.handle), wrapped(MPI.BYTE.handle), isend, irecv, test),
            *(self.topology.node, len(self.topology.nodes), own_tags.start),
            self.steps.new_requests(requests) * layout.WORD,
        )

    def place(self, offset: int) -> Place:
        """Make a buffer of the leader's readable."""
        return Place(SEND, offset) if self.is_leader else self.steps.look_at(0).plus(offset)


class Checked:
    """A Gate for one rank on each node: MPI's collective starts once the calls have matched."""

    def __init__(self, relay: Relay) -> None:
        self._relay, self.comm = relay, relay.comm

    def before(self) -> None:
        self._relay.publish(calls_mpi=True)
        self._relay.greet()

    def after(self) -> None:
        self._relay.pass_turn()


class Accompanied:
    """A Gate at which all start MPI's collective, and compare their calls beside it if they may."""

    def __init__(self, relay: Relay, comm: MPI.Intracomm) -> None:
        self._relay, self.comm = relay, comm
        self._turn = Turn(relay.steps, relay.topology, messages=2, is_collective=True)
        self._checks_first = checks.must_come_first(relay.steps, relay.topology)

    def before(self) -> None:
        checks.depend_on_earlier_calls(self._relay.steps, self._relay.topology)
        self._relay.show(is_loose=True)
        self._turn.take()
        if self._checks_first:
            self._compare()

    def after(self) -> None:
        self._turn.pass_on()
        if not self._checks_first:
            self._compare()

    def _compare(self) -> None:
        self._relay.meet()
        self._relay.greet()
        self._relay.catch_up()
