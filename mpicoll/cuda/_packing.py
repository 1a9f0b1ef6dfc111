"""The work that puts a Movement's boxes into flat buffers, and takes them out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from mpicoll._model.arithmetic import accumulation_dtype
from mpicoll._model.lengths import round_up
from mpicoll._model.pattern import Box, Messages, Movement, Spec
from mpicoll._native.layout import NOWHERE
from mpicoll._transports.mpi_calls import Span
from mpicoll._transports.placement import Grid, Place
from mpicoll._transports.steps import message_bytes
from mpicoll.cuda import _kernels
from mpicoll.cuda._stages import Stages
from mpicoll.cuda._work import Task, Work, copies, folds


class Packed(NamedTuple):
    """A buffer, and where each peer's message lies within it."""

    place: Place
    spans: dict[int, Span]


def without_own(messages: Messages, rank: int) -> Messages:
    return {peer: boxes for peer, boxes in sorted(messages.items()) if peer != rank}


def reserved(
    stages: Stages, base: int, messages: Messages, specs: Sequence[Spec], alignment: int = 16
) -> Packed:
    spans, end = {}, 0
    for peer, boxes in messages.items():
        spans[peer] = Span(round_up(end, alignment), message_bytes(boxes, specs))
        end = spans[peer].end
    return Packed(stages.reserve(end, base), spans)


def packed(
    messages: Messages, buffer: Packed, specs: Sequence[Spec]
) -> Iterator[tuple[Box, int, Grid]]:
    """Each box, its item size, and where it lies in its message."""
    for peer, boxes in messages.items():
        place = buffer.place.plus(buffer.spans[peer].offset)
        for box in boxes:
            itemsize = specs[box.array].dtype.itemsize
            yield box, itemsize, Grid.packed(place, box.shape, itemsize)
            place = place.plus(box.size * itemsize)


def packing(stages: Stages, messages: Messages, buffer: Packed) -> list[Task]:
    boxes = packed(messages, buffer, stages.pattern.inputs)
    return [Task(box.shape, size, (grid, stages.in_input(box))) for box, size, grid in boxes]


def unpacking(stages: Stages, messages: Messages, buffer: Packed) -> list[Task]:
    boxes = packed(messages, buffer, stages.pattern.outputs)
    return [Task(box.shape, size, (stages.in_output(box), grid)) for box, size, grid in boxes]


def filling(stages: Stages) -> list[Task]:
    pattern, addresses, tasks = stages.pattern, {}, []
    for value, box in pattern.fills + (() if stages.arrays.has_outs else pattern.blanks):
        if id(value) not in addresses:
            addresses[id(value)] = stages.constant(np.frombuffer(value.tobytes(), np.uint8))
        source = Grid(NOWHERE, addresses[id(value)], (0,) * len(box.shape))
        tasks.append(Task(box.shape, value.itemsize, (stages.in_output(box), source)))
    return tasks


def _capture_with_own(stages: Stages, reads: list[Task]) -> None:
    """Add what a Movement has for its own rank. An output that overlaps an input comes last."""
    pattern, arrays, writes = stages.pattern, stages.arrays, filling(stages)
    for source, target in pattern.own_copies:
        if arrays.in_place.get(target.array) is target:
            continue
        shape, itemsize = source.shape, pattern.inputs[source.array].dtype.itemsize
        to = stages.in_output(target)
        if target.array in arrays.overlapping:
            place = stages.reserve(source.size * itemsize)
            writes.append(Task(shape, itemsize, (to, to := Grid.packed(place, shape, itemsize))))
        reads.append(Task(shape, itemsize, (to, stages.in_input(source))))
    if not arrays.overlapping:
        reads, writes = reads + writes, []
    stages.capture += copies(stages.gpu, reads) + copies(stages.gpu, writes)


def among_peers(
    stages: Stages, base: int, sent: Packed | None = None, received: Packed | None = None
) -> tuple[Packed, Packed]:
    """Plan all the work, and give the messages. Those that are given need no buffer at `base`."""
    pattern = cast(Movement, stages.pattern)
    rank, reads = pattern.rank, []
    sends, receives = without_own(pattern.sends, rank), without_own(pattern.receives, rank)
    if sent is None:
        sent = reserved(stages, base, sends, pattern.inputs)
        reads += packing(stages, sends, sent)
    if pattern.op:  # its own message takes its turn among the others
        everyone, own = dict(sorted(pattern.receives.items())), {rank: pattern.sends.get(rank, [])}
        buffer = reserved(stages, base, own | everyone, pattern.outputs)
        reads += packing(stages, own, buffer)
        stages.finish += _combining(stages, pattern, everyone, buffer)
        received = Packed(buffer.place, {peer: buffer.spans[peer] for peer in receives})
    elif received is None:
        received = reserved(stages, base, receives, pattern.outputs)
        stages.finish += copies(stages.gpu, unpacking(stages, receives, received))
    _capture_with_own(stages, reads)
    return sent, received


def _combining(stages: Stages, pattern: Movement, messages: Messages, buffer: Packed) -> list[Work]:
    """Each cell meets what arrives for it in the host's order, and is rounded once."""
    gpu, (shape, dtype), op = stages.gpu, pattern.outputs[0], pattern.op
    wide = accumulation_dtype(dtype)
    result = total = stages.arrays.results[0]
    if wide != dtype:  # only the cells that are touched are widened
        place = stages.reserve(Spec(shape, wide).nbytes)
        total = Grid.packed(place, shape, wide.itemsize)
    arriving = [x for x in packed(messages, buffer, pattern.outputs) if x[0].size]
    works: list[Work] = []
    for turn in _turns(stages, [(box, grid) for box, _, grid in arriving]):
        tasks = [Task(box.shape, 0, (to := stages.within(total, box), to, x)) for box, x in turn]
        works += folds(gpu, _kernels.fold(op, wide, wide, dtype), tasks, count=1)
    if wide == dtype:
        return works
    widening = [
        Task(box.shape, 0, (stages.within(total, box), stages.within(result, box)))
        for box, _, _ in arriving
    ]
    narrowing = [task._replace(sides=task.sides[::-1]) for task in widening]
    return [
        *folds(gpu, _kernels.fold("sum", wide, dtype, dtype), widening),
        *works,
        *folds(gpu, _kernels.fold("sum", dtype, wide, wide), narrowing),
    ]


def _turns(stages: Stages, boxes: list[tuple[Box, Grid]]) -> list[list[tuple[Box, Grid]]]:
    """Boxes and their sources, in turns within which no cell comes twice."""
    if any(box.rows is not None for box, _ in boxes):
        return _turns_of_rows(stages, boxes)
    turns: list[list[tuple[Box, Grid]]] = []
    for box, source in itertools.chain(*itertools.starmap(_without_repeats, boxes)):
        met = [at for at, turn in enumerate(turns) if any(_meet(box, x) for x, _ in turn)]
        _put(turns, max(met, default=-1) + 1, (box, source))
    return turns


def _without_repeats(box: Box, source: Grid) -> Iterator[tuple[Box, Grid]]:
    """The gradient of an "edge" halo folds several cells onto one, which threads cannot share."""
    steps = box.steps or (1,) * len(box.shape)
    shape = tuple(n if step else 1 for n, step in zip(box.shape, steps, strict=True))
    repeats = [range(1 if step else n) for n, step in zip(box.shape, steps, strict=True)]
    for start in itertools.product(*repeats):
        offset = sum(at * stride for at, stride in zip(start, source.strides, strict=True))
        yield box._replace(shape=shape), source._replace(offset=source.offset + offset)


def _turns_of_rows(stages: Stages, boxes: list[tuple[Box, Grid]]) -> list[Any]:
    rows = [
        np.arange(box.shape[0]) + box.start[0] if box.rows is None else box.rows for box, _ in boxes
    ]
    order = np.argsort(joined := np.concatenate(rows), kind="stable")
    repeats = np.empty_like(order)  # how often each row has come before
    repeats[order] = np.arange(len(order)) - np.searchsorted(joined[order], joined[order])
    turns: list[Any] = []
    ends = np.cumsum([len(own) for own in rows])
    for (box, source), own, counts in zip(boxes, rows, np.split(repeats, ends), strict=False):
        for turn in np.unique(counts).tolist():
            picked = np.flatnonzero(counts == turn)
            shape = (len(picked), *box.shape[1:])
            part = Box(0, (0,) * len(shape), shape, rows=own[picked])
            _put(turns, turn, (part, source._replace(rows=stages.constant(picked))))
    return turns


def _put(turns: list[Any], at: int, entry: Any) -> None:
    turns += ([] for _ in range(len(turns), at + 1))
    turns[at].append(entry)


def _meet(first: Box, second: Box) -> bool:
    axes = zip(_lowest(first), first.shape, _lowest(second), second.shape, strict=True)
    return all(a < b + m and b < a + n for a, n, b, m in axes)


def _lowest(box: Box) -> list[int]:
    """A box that runs backwards starts at its highest cell."""
    axes = itertools.zip_longest(box.start, box.shape, box.steps, fillvalue=1)
    return [at - n + 1 if step < 0 else at for at, n, step in axes]
