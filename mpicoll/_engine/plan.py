"""Everything about a call that can be worked out once and reused."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Any

from mpicoll import _tuning
from mpicoll._config import Config
from mpicoll._diagnosis import trace
from mpicoll._engine import background
from mpicoll._engine.channel import Channel
from mpicoll._engine.operation import Operation
from mpicoll._engine.runtime import entry_point
from mpicoll._model.lengths import Formulas, Length, Operator, resolved, wrapped
from mpicoll._model.pattern import Blocking, Migration, Pattern, WideAllToAll
from mpicoll._native.layout import PREPARE_PLAN, STREAMED, Patch, Words
from mpicoll._native.records import PlanRecord, runtime
from mpicoll._transports import mpi_lowering, window_blocking, window_lowering
from mpicoll._transports.placement import Out, Strides
from mpicoll._transports.steps import Steps


def choose_transport(
    channel: Channel, config: Config, call: str, is_among_neighbours: bool = False
) -> str:
    """The choice ignores the message size: ranks that disagree on that must still meet."""
    if config.transport == "shm" and not channel.window:
        raise ValueError(
            f"{call}: transport='shm' cannot serve group {channel.name!r}, since "
            f"{channel.why_no_window}; use transport='auto' or 'mpi'"
        )
    if config.transport == "mpi":
        return "mpi"
    if channel.topology.is_pairwise and not is_among_neighbours:
        return "pairs"
    if channel.topology.may_mix if is_among_neighbours else channel.topology.may_relay:
        return "nodes"
    return "shm" if channel.window else "mpi"


def _suits_window(pattern: Pattern, channel: Channel, config: Config) -> bool:
    if isinstance(pattern, WideAllToAll):
        return pattern.is_round and not channel.window
    return config.transport == "shm" or channel.topology.has_room_for(pattern)


def lower_on_host(steps: Steps, channel: Channel, config: Config) -> str:
    """Add the steps of their pattern, and give the transport that they take."""
    pattern, steps.pads_sends = steps.pattern, channel.topology.pads_sends
    transport = choose_transport(channel, config, pattern.name, pattern.is_among_neighbours)
    if transport in ("shm", "nodes") and not _suits_window(pattern, channel, config):
        transport = "mpi"
    # Many jobs need none of the lowerings that are imported here, and so start sooner.
    if isinstance(pattern, Migration):
        from mpicoll._transports import migration

        migration.lower(steps, channel, pattern, transport)
    elif isinstance(pattern, Blocking):
        assert transport == "shm"
        window_blocking.lower(steps, pattern)
    elif transport == "shm":
        window_lowering.lower(steps, channel.topology, config.copy_input)
    elif transport == "nodes":
        from mpicoll._transports import nodes_lowering

        nodes_lowering.lower(steps, channel, config.copy_input)
    elif transport == "pairs":
        from mpicoll._transports import pairs_lowering

        pairs_lowering.lower(steps, channel, config.copy_input)
    else:
        mpi_lowering.lower(steps, channel, config.copy_input)
    steps.add_epilogues()
    return transport


class Plan(PlanRecord):
    """Steps on an open channel, and for which calls they are right."""

    channel: Channel
    #: What the layers above keep with it.
    notes: Any

    def __init__(self, channel: Channel, steps: Steps, config: Config, transport: str) -> None:
        channel.check_usable()
        self.channel, self.config, self.transport = channel, config, transport
        self.pattern = pattern = steps.pattern
        self._steps = steps  # the owner of its MPI datatypes
        self.dtypes = tuple(pattern.outputs[index].dtype for index in pattern.results)
        self.keeps_inputs, self.has_outs = steps.keeps_inputs, steps.arrays.has_outs
        self.readers = wrapped(sum({1 << int(peer) % 64 for peer in steps.readers}) or -1)
        self.partners = steps.partners
        # MPI may wait for a lock that another thread holds while it wants the GIL.
        read = sum(pattern.inputs[at].nbytes for x in pattern.prologues for at in x.sources)
        self.is_lengthy = transport != "shm" or bool(steps.nbytes + read >= _tuning.LENGTHY_BYTES)
        # A leader's payload is mostly room, and its call may go on to wait for MPI.
        has_choice = transport == "shm" and (steps.is_pipelined or steps.stores != STREAMED)
        self.next_trial = 4 if has_choice else 0

        is_large = steps.nbytes >= _tuning.BACKGROUND_BYTES
        wants_thread = (steps.needs_thread or is_large) and not steps.is_blocking
        self.uses_thread = bool(wants_thread and background.thread())
        self.is_blocking, self.inspect = steps.is_blocking, steps.inspect
        if trace.is_enabled():
            self.starter = _start_traced

    @classmethod
    def lowered(
        cls,
        channel: Channel,
        pattern: Pattern,
        strides: Strides,
        config: Config,
        outs: Sequence[Out] = (),
    ) -> Plan:
        channel.check_usable()
        steps = Steps(pattern, strides, outs, channel.topology.window)
        return cls(channel, steps, config, lower_on_host(steps, channel, config))

    @classmethod
    def without_steps(cls, channel: Channel, name: str, config: Config) -> Plan:
        """For a call whose work other plans do."""
        nothing = Pattern(name=name, agreed="", rank=0, size=0, inputs=(), outputs=())
        return cls(channel, Steps(nothing, ()), config, "none")

    def seal(self, formulas: Formulas | None = None, likes: Sequence[int] = ()) -> Plan:
        """Write the table. From here on no Length of `formulas` may decide anything."""
        words: list[Any] = self._steps.table(likes or [-1] * len(self.dtypes))
        patches: list[Patch] = []
        self.formulas = formulas or Formulas(())
        for place, word in enumerate(words):
            if isinstance(word, Length):
                patches.append(Patch(place, word.index))
                words[place] = 0
        self.table = array("q", words).tobytes()
        lines = _needed(self.formulas.lines, {patch.value for patch in patches})
        self._tables = [Words(self.formulas.values), Words(w for line in lines for w in line)]
        self._tables.append(Words(w for patch in patches for w in patch))
        self.values, self.lines, self.patches = (table.address for table in self._tables)
        self.is_fixed = self.formulas.is_fixed
        self.line_count, self.patch_count = len(lines), len(patches)
        return self

    def __str__(self) -> str:
        """Its steps. Lengths that are operands are those of the call that it was made for."""
        from mpicoll._transports.listing import Listing  # only a developer asks for this

        values = self.formulas.values
        headline = (
            f"{resolved(self.pattern.description, values)} for rank {self.channel.rank} "
            f"of {self.channel.size}, on transport {self.transport!r}"
        )
        steps = [(kind, [resolved(x, values) for x in own]) for kind, own in self._steps.in_order()]
        return "\n".join((headline, *Listing(len(self.pattern.inputs)).lines(steps)))

    def bind(self, inputs: Sequence[Any], outputs: Sequence[Any], tag: str) -> Operation:
        """An operation that is yet to be launched. The plan must have no operands."""
        given = runtime.list_of_inputs_type(inputs)
        operation: Operation = entry_point(PREPARE_PLAN)(self, given, outputs, None, tag, None)
        return operation


def _needed(lines: list[tuple[int, int, int, int]], wanted: set[int]) -> list[tuple[int, ...]]:
    kept: list[tuple[int, ...]] = []
    for line in reversed(lines):
        if line[0] == Operator.REQUIRE or line[1] in wanted:
            wanted.update(line[2:])
            kept.append(line)
    return kept[::-1]


def _start_traced(operation: Operation) -> Operation:
    event = operation.watch.event = trace.new_event(operation)
    operation.start()
    trace.note_start(event, operation.sequence)
    return operation
