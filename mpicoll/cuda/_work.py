"""Copies and arithmetic on boxes, as the fewest steps. A Grid's `rows` lie on the device here."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mpicoll._model.pattern import Shape
from mpicoll._native.device_layout import ARGUMENT_WORDS, DeviceCopy, Launch, Relocation
from mpicoll._native.layout import FIRST_ARRAY, NOWHERE, STREAM, Words
from mpicoll._native.loader import load
from mpicoll._native.records import OperationRecord
from mpicoll._transports.placement import Grid
from mpicoll.cuda import _kernels
from mpicoll.cuda._device import Gpu, check
from mpicoll.cuda._kernels import Kernel

#: From here on a copy engine is worth a call of its own, and leaves the cores to the caller.
_ENGINE_BYTES = 256 << 10
_WARP, _THREADS, _MOST_BLOCKS = 32, 256, 2048  # more blocks would only queue up
_WIDEST = 16
_CONSTANT, _HEAD = 3, 5  # see boxes.cu


class Work(NamedTuple):
    """A step of `kernels.device`."""

    kernel: str
    fields: Sequence[int]


class Task(NamedTuple):
    """A box in several places: the target, and then the sources."""

    shape: Shape
    itemsize: int
    sides: tuple[Grid, ...]


class _Walk(NamedTuple):
    """A Task with as few axes as will do. Each is a length and the sides' strides."""

    sides: tuple[Grid, ...]
    run_bytes: int
    axes: list[tuple[int, ...]]  # innermost first

    @property
    def runs(self) -> int:
        return math.prod(axis[0] for axis in self.axes)

    @property
    def alignment(self) -> int:
        strides = (stride for axis in self.axes for stride in axis[1:])
        return functools.reduce(operator.or_, strides, self.run_bytes)

    @property
    def is_plain(self) -> bool:
        return self.runs == 1 and not any(side.rows for side in self.sides)


def _walk(task: Task, joins_items: bool) -> _Walk:
    shape, run_bytes, sides = task
    given = list(zip(shape, *(side.strides for side in sides), strict=False))
    rows = [given.pop(0)] if any(side.rows for side in sides) else []
    axes: list[tuple[int, ...]] = []
    for length, *strides in reversed(given):
        if length == 1:
            continue
        if joins_items and not axes and set(strides) == {run_bytes}:
            run_bytes *= length
        elif axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1] = (axes[-1][0] * length, *axes[-1][1:])
        else:
            axes.append((length, *strides))
    return _Walk(sides, run_bytes, axes + rows or [(1, *[0] * len(sides))])


def copies(gpu: Gpu, tasks: Iterable[Task]) -> list[Work]:
    """In no order."""
    walks = [_walk(task, True) for task in tasks if task.itemsize and 0 not in task.shape]
    engine: list[Work] = []
    rest: list[_Walk] = []
    for walk in walks:
        if walk.is_plain and (len(walks) == 1 or walk.run_bytes >= _ENGINE_BYTES):
            target, source = (side.place for side in walk.sides)
            fields = DeviceCopy(gpu.driver, *target, *source, walk.run_bytes)
            engine.append(Work("device.copy", fields))
        else:
            rest.append(walk)
    return engine + _launches(gpu, _kernels.COPY, rest, ())


def folds(
    gpu: Gpu,
    kernel: Kernel,
    tasks: Iterable[Task],
    count: int = 0,
    stride: int = 0,
    divisor: int = 1,
    constant: int | None = None,
) -> list[Work]:
    """Each task has a first source, and `count` others that lie `stride` apart.

    Tasks with no place for those take the two words from `bases[constant]` on.
    """
    walks = [_walk(_with_others(task), False) for task in tasks if 0 not in task.shape]
    return _launches(gpu, kernel, walks, (count, stride, divisor), constant)


def _with_others(task: Task) -> Task:
    return task._replace(sides=(*task.sides, Grid(NOWHERE, 0, (0,) * len(task.shape)))[:3])


def _launches(
    gpu: Gpu, kernel: Kernel, walks: list[_Walk], head: Sequence[int], constant: int | None = None
) -> list[Work]:
    groups: list[list[_Walk]] = []
    room = 0
    for walk in walks:
        words = 5 + 4 * len(walk.sides) + len(walk.axes) * (1 + len(walk.sides))
        if words > room:
            groups.append([])
            room = ARGUMENT_WORDS - _HEAD
        groups[-1].append(walk)
        room -= words
    return [_launch(gpu, kernel, group, head, constant) for group in groups]


def _launch(
    gpu: Gpu, kernel: Kernel, walks: list[_Walk], head: Sequence[int], constant: int | None
) -> Work:
    bases = list(dict.fromkeys(side.base for walk in walks for side in walk.sides))
    place_of = {base: _HEAD + len(walks) + at for at, base in enumerate(bases)}
    relocations = [Relocation(place, base) for base, place in place_of.items()]
    if constant is not None:
        relocations += Relocation(_CONSTANT, constant), Relocation(_CONSTANT + 1, constant + 1)
    words = [*head, *[0] * (_HEAD - len(head) + len(walks) + len(bases))]
    for at, walk in enumerate(walks):
        words[_HEAD + at] = len(words)
        words += walk.runs, walk.run_bytes, walk.alignment, len(walk.axes)
        for side in walk.sides:
            words += place_of[side.base], side.offset, side.rows
        words += (word for axis in walk.axes for word in axis)

    most = max(_threads_for(walk) if kernel is _kernels.COPY else walk.runs for walk in walks)
    threads = min(-(-most // _WARP) * _WARP, _THREADS)
    grid = min(-(-most // threads), _MOST_BLOCKS), len(walks), threads
    function = _kernels.loaded(kernel, gpu).ptr
    launch = Launch(gpu.driver, function, *grid, len(relocations), len(words))
    return Work("device.launch", [*launch, *itertools.chain(*relocations), *words])


def _threads_for(walk: _Walk) -> int:
    """If the bases are aligned. Otherwise each thread takes several pieces."""
    mask = walk.alignment | walk.sides[0].offset | walk.sides[1].offset | _WIDEST
    return walk.runs * walk.run_bytes // (mask & -mask)


def run(works: Iterable[Work], stream: int, arrays: Sequence[int] = ()) -> None:
    """Queue them outside any call. `arrays` are the bases from FIRST_ARRAY on."""
    bases, operation = Words([*[0] * FIRST_ARRAY, *arrays]), OperationRecord()
    bases.values[STREAM], operation.bases = stream, bases.address
    for kernel, fields in works:
        table = Words(fields)
        check(load(kernel).call(id(operation), table.address))
