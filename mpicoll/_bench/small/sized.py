"""Sums, gathers and halos of up to 16 KiB: their arrays, and the timing of loops over them."""

from __future__ import annotations

import atexit
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from mpicoll._bench import collectives, communicators, harness, part
from mpicoll._bench.baseline import Swap
from mpicoll._bench.case import KIB, SUBJECT, Contender, Trial, equal_to
from mpicoll._bench.part import Effort
from mpicoll._bench.ramp import Ramp
from mpicoll._bench.results import Record
from mpicoll._bench.units import size_text
from mpicoll._mpi import MPI

#: Of a rank's input, or of one face of a halo.
SIZES = (8, 64, 512, 4 * KIB, 16 * KIB)
_HALO_ROWS = 4

#: Makes so many calls, and gives the array that holds the last result.
Loop = Callable[[int], np.ndarray]


class Work(NamedTuple):
    comm: MPI.Intracomm
    #: Its array is the input.
    ramp: Ramp
    expected: Callable[[int], np.ndarray]
    #: Reused for the result.
    out: np.ndarray
    #: Holds both the input and the result of a call in place.
    whole: np.ndarray


def sum_of(nbytes: int) -> Work:
    ramp = Ramp.of_bytes(nbytes, np.float64)
    return Work(communicators.duplicate(), ramp, ramp.total, np.empty_like(ramp.array), ramp.array)


def gather_of(nbytes: int) -> Work:
    gather = collectives.all_gather(nbytes * MPI.COMM_WORLD.size, np.float64)
    assert gather.in_place is not None
    return Work(communicators.split(), gather.ramp, gather.expected, gather.out, gather.in_place)


def halo_of(nbytes: int) -> Work:
    """A ghost row on each side of a block, around a ring."""
    ring, ramp = communicators.ring(), Ramp((_HALO_ROWS, nbytes // 8), np.float64)
    padded, (before, after) = np.empty((_HALO_ROWS + 2, nbytes // 8)), ring.Shift(0, 1)
    ramp.array = padded[1:-1]

    def expected(version: int) -> np.ndarray:
        blocks = [ramp.on_rank(rank, version) for rank in (before, ring.rank, after)]
        return np.concatenate(blocks)[_HALO_ROWS - 1 : 2 * _HALO_ROWS + 1]

    return Work(ring, ramp, expected, padded, padded)


def halo_swaps(work: Work) -> list[Swap]:
    padded, (before, after) = work.whole, communicators.ring().Shift(0, 1)
    return [
        Swap(padded[-2], after, padded[0], before, tag=0),
        Swap(padded[1], before, padded[-1], after, tag=1),
    ]


def halo_in_one_message(work: Work) -> list[tuple[np.ndarray, int, MPI.Datatype]]:
    """What to send and to receive where both neighbours are one rank, or else nothing."""
    if work.comm.size > 2:
        return []
    padded = work.whole
    faces = _two_rows(padded.shape[1], 0, _HALO_ROWS - 1)
    return [(padded[1:], 1, faces), (padded, 1, _two_rows(padded.shape[1], _HALO_ROWS + 1, 0))]


@functools.cache
def _two_rows(length: int, first: int, second: int) -> MPI.Datatype:
    datatype = MPI.DOUBLE.Create_indexed_block(length, [first * length, second * length]).Commit()
    atexit.register(datatype.free)
    return datatype


def wrong_here(work: Work, loops: Mapping[str, Loop], first_version: int) -> set[str]:
    """After one call, since a loop of sums in place ends at infinity."""
    wrong, is_right = set(), equal_to(work.expected)
    for version, (name, loop) in enumerate(loops.items(), first_version):
        work.ramp.rewrite(version)
        if not is_right(loop(1), version):
            wrong.add(name)
    return wrong


def measure(
    name: str, nbytes: int, work: Work, loops: Mapping[str, Loop], effort: Effort
) -> Record:
    wrong = wrong_here(work, loops, 0)
    length = part.calls_in_loop(loops[SUBJECT], effort)
    contenders = [Contender(who, _repeated(loop, length)) for who, loop in loops.items()]
    trial = Trial(contenders, work.ramp.rewrite, is_right=lambda result, version: True)
    measured = harness.measure(trial, effort.seconds, longest_turn=1)
    wrong |= wrong_here(work, loops, len(loops))
    measured = measured._replace(wrong=harness.on_any_rank(wrong))
    label = f"{name}, {size_text(nbytes)}" if nbytes else name
    return part.row(name, label, measured, length, details={"bytes": nbytes})


def _repeated(loop: Loop, length: int) -> Callable[[], np.ndarray]:
    return lambda: loop(length)
