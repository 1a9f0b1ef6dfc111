"""A large staged all-reduce, as a pipeline of pieces through a few pinned buffers.

The capture is a copy on the device, mostly into the result. Each piece then comes down, takes the
rounds of an all-reduce on the host, and goes up again. Each of these stages has a piece at once, so
the two copies, the messages and the sums overlap. No rank ever holds the array on its host.
"""

from __future__ import annotations

import functools
from typing import cast

from mpicoll import _tuning
from mpicoll._config import Config
from mpicoll._engine.channel import Channel
from mpicoll._model.arithmetic import Custom
from mpicoll._model.pattern import Pattern, Reduction, Spread
from mpicoll._native import layout
from mpicoll._native.device_layout import DeviceCopy
from mpicoll._native.layout import NOWHERE, PINNED
from mpicoll._transports import device_rounds
from mpicoll._transports.device_rounds import Buffer, Flat, Round
from mpicoll._transports.mpi_calls import MpiCalls
from mpicoll._transports.placement import Place
from mpicoll._transports.steps import Steps, fold_kernel
from mpicoll.cuda import _flat
from mpicoll.cuda._stages import DevicePlan, Stages, add
from mpicoll.cuda._work import Work


def serves(pattern: Pattern, channel: Channel) -> bool:
    """All ranks answer alike. A group in which some rank has no GPU keeps to NumPy's plans."""
    policy = channel.cuda_policy
    return (
        isinstance(pattern, Reduction)
        and pattern.spread is Spread.ALL
        and not (pattern.prologues or pattern.epilogues or isinstance(pattern.op, Custom))
        and sum(spec.nbytes for spec in pattern.outputs) > _tuning.PINNED_WHOLE_BYTES
        and policy.has_threads
        and policy.has_gpus
        and device_rounds.has_equal_nodes(channel.topology)
    )


class _Buffers:
    """The pinned memory of one piece. A later piece, which is no larger, gets the same places."""

    def __init__(self, stages: Stages) -> None:
        self._reserve, self._places = functools.partial(stages.reserve, base=PINNED), list[Place]()
        self._taken = 0

    def start_over(self) -> None:
        self._taken = 0

    def take(self, nbytes: int) -> Place:
        if self._taken == len(self._places):
            self._places.append(self._reserve(nbytes))
        self._taken += 1
        return self._places[self._taken - 1]


class _Piece:
    def __init__(
        self, pattern: Reduction, levels: list[list[int]], items: range, buffers: _Buffers
    ) -> None:
        buffers.start_over()
        self.items, wire = items, pattern.inputs[0].dtype
        self.source = Flat.holding(items, buffers.take(len(items) * wire.itemsize), wire)
        self.target = self.source
        if wire != pattern.dtype:  # the products of a premul_sum in half precision
            place = buffers.take(len(items) * pattern.dtype.itemsize)
            self.target = Flat.holding(items, place, pattern.dtype)
        self.rounds = device_rounds.all_reduce(
            pattern, levels, items, self.source, self.target, buffers.take
        )
        #: Those of the round that is under way.
        self.requests = (0, 0)


def lower(stages: Stages, channel: Channel, config: Config) -> DevicePlan:
    pattern = cast(Reduction, stages.pattern)
    target = _flat.target_of(stages)
    source = _flat.captured(stages, pattern.inputs[0].dtype, target)
    levels = device_rounds.levels_of(channel.topology, pattern.rank)
    last_round = 2 * len(levels)
    pieces = _cut(stages, levels, depth=last_round + 2)

    steps, gate, transport = _flat.gated(stages, channel, config, "pieces")
    calls = MpiCalls(steps, channel.comm, Place(NOWHERE), Place(NOWHERE))
    gate.before()
    gate.after()
    steps.needs_thread = True
    # A piece is one stage further than the next. All ranks post in this order, so messages match.
    for time in range(len(pieces) + last_round + 1):
        for number in range(min(time, len(pieces) - 1), max(time - last_round - 2, -1), -1):
            piece, stage = pieces[number], time - number
            if stage == 0:
                down = _copy(stages, piece.source.part(piece.items), source.part(piece.items))
                add(steps, [down, stages.record(number)])
            elif stage == 1:
                add(steps, [stages.await_event(number)])
            else:
                steps.test(*piece.requests)
                _fold(steps, pattern.op, piece.rounds[stage - 2])
            if 1 <= stage <= last_round:
                first = steps.requests
                piece.rounds[stage - 1].post(calls, pattern.rank)
                piece.requests = first, steps.requests
            elif stage:  # the next download into these buffers queues behind this on our stream
                up = _copy(stages, target.part(piece.items), piece.target.part(piece.items))
                add(steps, [up])
    add(steps, [*stages.finish, stages.record(), stages.await_event(is_last=True)])
    return DevicePlan(channel, stages, steps, config, transport)


def _cut(stages: Stages, levels: list[list[int]], depth: int) -> list[_Piece]:
    """The pieces, of which `depth` are under way at once."""
    pattern = cast(Reduction, stages.pattern)
    items, buffers = device_rounds.wanted_by(pattern)[0], [_Buffers(stages) for _ in range(depth)]
    length = _tuning.STAGED_PIECE_BYTES // len(levels) // pattern.inputs[0].dtype.itemsize
    starts = range(0, len(items), length)
    # The last piece is short, and a rank's slice of it may yet be longer than one of the others.
    last = _Buffers(stages) if len(items) % length else None
    return [
        _Piece(
            pattern,
            levels,
            items[start : start + length],
            last if last and start == starts[-1] else buffers[number % depth],
        )
        for number, start in enumerate(starts)
    ]


def _copy(stages: Stages, target: Buffer, source: Buffer) -> Work:
    fields = DeviceCopy(stages.gpu.driver, *target.place, *source.place, source.nbytes)
    return Work("device.copy", fields)


def _fold(steps: Steps, op: str, own: Round) -> None:
    if not (rows := own.rows) or not rows.items:
        return
    for count, target, dtype, divisor in own.folds:
        places = [rows.own_place if at == rows.own else rows.place_of(at) for at in range(count)]
        sources = [layout.Source(layout.OWN, *place) for place in places]
        nbytes = rows.items * rows.dtype.itemsize
        steps.combine(fold_kernel(op, rows.dtype, dtype), sources, target, nbytes, divisor)
