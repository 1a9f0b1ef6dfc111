"""The moved and direct routes, on which a CUDA-aware MPI gets device buffers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from mpicoll._config import Config
from mpicoll._engine.channel import Channel
from mpicoll._model import arithmetic
from mpicoll._model.pattern import Flow, Messages, Movement, Reduction, Spec, Spread
from mpicoll._native.layout import DEVICE, NOWHERE
from mpicoll._transports import device_rounds, mpi_lowering, mpi_ops
from mpicoll._transports.device_rounds import Buffer, Fold, Round, Rows
from mpicoll._transports.mpi_calls import MpiCalls
from mpicoll._transports.placement import Grid, Place
from mpicoll.cuda import _flat, _kernels
from mpicoll.cuda._packing import Packed, among_peers, packing, reserved, unpacking, without_own
from mpicoll.cuda._stages import DevicePlan, Stages, add
from mpicoll.cuda._work import Task, Work, copies, folds

#: `calls_on(send, receive)` gives the MpiCalls whose spans count from these places.
_CallsOn = Callable[[Place, Place], MpiCalls]
#: One round: what posts its messages, and the work that follows once they are complete.
_Turn = tuple[Callable[[_CallsOn], None], list[Work]]


def lower(stages: Stages, channel: Channel, config: Config, route: str) -> DevicePlan:
    pattern, has_threads = stages.pattern, channel.cuda_policy.has_threads
    if isinstance(pattern, Reduction) and route == "direct":
        turns = [_reduce_in_mpi(stages, pattern)]
    elif isinstance(pattern, Reduction):
        turns = [_turn(stages, own) for own in _reduction(stages, pattern, channel, has_threads)]
    elif cast(Movement, pattern).is_multicast:
        turns = _multicast(stages, cast(Movement, pattern), route, has_threads)
    else:
        turns = [_move(stages, cast(Movement, pattern), route, config.copy_input)]

    steps, gate, transport = _flat.gated(stages, channel, config, route)
    if pattern.is_among_neighbours and stages.sizes[DEVICE]:  # a halo is small beside its array
        steps.nbytes = stages.sizes[DEVICE]
    gate.before()
    for number, (post, works) in enumerate(turns, 1):
        first = steps.requests
        post(lambda send, receive: MpiCalls(steps, channel.comm, send, receive))
        end = steps.requests
        if number == 1:  # so later rounds are posted only if the calls match
            gate.after()
        steps.test(first, end)
        if number == len(turns):
            stages.finish[:0] = works
        elif works:
            add(steps, [*works, stages.record(), stages.await_event()])
    steps.needs_thread |= len(turns) > 1
    stages.end(steps)
    return DevicePlan(channel, stages, steps, config, transport)


def _reduction(
    stages: Stages, pattern: Reduction, channel: Channel, has_threads: bool
) -> list[Round]:
    target, wire = _flat.target_of(stages), pattern.inputs[0].dtype
    source = _flat.captured(stages, wire, target if pattern.spread is Spread.ALL else None)
    if device_rounds.is_balanced(pattern) or not has_threads:
        return device_rounds.in_one_round(pattern, source, target, stages.reserve)
    if pattern.spread is not Spread.ALL:
        return device_rounds.in_two_rounds(pattern, source, target, stages.reserve)
    levels = device_rounds.levels_of(channel.topology, pattern.rank)
    items = device_rounds.wanted_by(pattern)[pattern.rank]
    return device_rounds.all_reduce(pattern, levels, items, source, target, stages.reserve)


def _turn(stages: Stages, own: Round) -> _Turn:
    rank, works = stages.pattern.rank, []
    if own.rows and own.folds:
        nbytes = own.rows.items * own.rows.dtype.itemsize
        works += _copy(stages, own.rows.place_of(own.rows.own), Buffer(own.rows.own_place, nbytes))
        works += (work for fold in own.folds for work in _fold(stages, own.rows, fold))
    if rank in own.sends and not own.rows and own.sends[rank] != own.receives[rank]:
        works += _copy(stages, own.receives[rank].place, own.sends[rank])
    return lambda calls_on: own.post(calls_on(Place(NOWHERE), Place(NOWHERE)), rank), works


def _copy(stages: Stages, target: Place, source: Buffer) -> list[Work]:
    sides = Grid(*target, ()), Grid(*source.place, ())
    return copies(stages.gpu, [Task((), source.nbytes, sides)])


def _fold(stages: Stages, rows: Rows, fold: Fold) -> list[Work]:
    shape, op = (rows.items,), cast(Reduction, stages.pattern).op
    sources = (Grid.packed(rows.place_of(row), shape, rows.dtype.itemsize) for row in (0, 1))
    task = Task(shape, 0, (Grid.packed(fold.target, shape, fold.dtype.itemsize), *sources))
    kernel = _kernels.fold(op, fold.dtype, rows.dtype, rows.dtype)
    return folds(stages.gpu, kernel, [task], fold.sources - 1, rows.stride, fold.divisor)


def _reduce_in_mpi(stages: Stages, pattern: Reduction) -> _Turn:
    """A fold of the one row that arrives then divides, rounds, and makes the ranks' NaNs equal."""
    wire, wanted = arithmetic.accumulation_dtype(pattern.dtype), device_rounds.wanted_by(pattern)
    items, target = wanted[pattern.rank], _flat.target_of(stages).part(wanted[pattern.rank]).place
    source = _flat.captured(stages, wire)
    receive = target if wire == pattern.dtype else stages.reserve(len(items) * wire.itemsize)
    lengths = (len(wanted[rank]) for rank in range(len(pattern.parts)))
    spans = mpi_lowering.consecutive(length * wire.itemsize for length in lengths)
    op, datatype = mpi_ops.op_and_datatype(arithmetic.simplify(pattern.op, wire))
    rows = Rows(receive, 0, len(items) if pattern.source_count else 0, wire, 0, receive)
    return (
        lambda calls_on: calls_on(source.place, receive).reduce(
            pattern.spread, op, datatype, spans
        ),
        _fold(stages, rows, Fold(1, target, pattern.dtype, pattern.divisor)),
    )


def _lying_in(stages: Stages, messages: Messages, specs: Sequence[Spec], grid: Grid) -> Any:
    """The messages within the caller's array, if MPI can use that as it is."""
    if stages.arrays.overlapping or not specs[0].nbytes:
        return None
    spans = mpi_lowering.spans_within(messages, specs, grid)
    return None if spans is None else Packed(grid.place, spans)


def _move(stages: Stages, pattern: Movement, route: str, copy_input: bool) -> _Turn:
    arrays, sent, received = stages.arrays, None, None
    if not (copy_input or arrays.has_overlap):
        sends = without_own(pattern.sends, pattern.rank)
        sent = _lying_in(stages, sends, pattern.inputs, arrays.inputs[0])
    if not pattern.op:
        receives = without_own(pattern.receives, pattern.rank)
        received = _lying_in(stages, receives, pattern.outputs, arrays.results[0])
    sent, received = among_peers(stages, DEVICE, sent, received)
    flow = pattern.flow if route == "direct" else Flow.FEW_TO_FEW
    return lambda calls_on: mpi_lowering.post_movement(
        calls_on(sent.place, received.place), flow, sent.spans, received.spans
    ), []


def _multicast(stages: Stages, pattern: Movement, route: str, has_threads: bool) -> list[_Turn]:
    """It works in place: this rank's message lies among those that it receives."""
    rank, receives = pattern.rank, dict(sorted(pattern.receives.items()))
    whole = _lying_in(stages, receives, pattern.outputs, stages.arrays.results[0])
    is_in_place = whole is not None and bool(stages.arrays.in_place)
    if whole is None:
        whole = reserved(stages, DEVICE, receives, pattern.outputs, alignment=1)
        stages.finish += copies(stages.gpu, unpacking(stages, receives, whole))
    if rank in receives and not is_in_place:
        stages.capture += copies(stages.gpu, packing(stages, {rank: pattern.sends[rank]}, whole))
    place, spans = whole
    if route == "direct":

        def post(calls_on: _CallsOn) -> None:
            mpi_lowering.post_movement(calls_on(place, place), pattern.flow, {}, spans)

        return [(post, [])]
    buffers = {peer: Buffer(place.plus(span.offset), span.nbytes) for peer, span in spans.items()}
    if pattern.flow is Flow.BROADCAST and pattern.size > 2 and has_threads:
        ((root, message),) = buffers.items()
        rounds = device_rounds.broadcast(rank, pattern.size, root, message)
    else:
        sends = dict.fromkeys(pattern.sends, buffers[rank]) if pattern.sends else {}
        rounds = [Round(sends, buffers)]
    return [_turn(stages, own) for own in rounds]
