"""Bound sums, halos and a barrier inside `numba.njit`, against MPI called from C."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import mpicoll
from mpicoll._bench.baseline import is_persistable
from mpicoll._bench.case import SUBJECT, Settings
from mpicoll._bench.part import BASELINE, Effort, Part
from mpicoll._bench.results import Record
from mpicoll._bench.small import from_c, plain_calls, sized
from mpicoll._bench.small.sized import Loop, Work
from mpicoll._config import Config
from mpicoll._mpi import MPI

_Built = tuple[Work, dict[str, Loop]]


@functools.cache
def _compiled() -> Callable[[Any, int], None]:
    import numba

    def repeat(call: Any, repeats: int) -> None:
        for _ in range(repeats):
            call()

    compiled: Callable[[Any, int], None] = numba.njit(repeat)
    return compiled


def _giving(loop: Callable[[int], object], result: np.ndarray) -> Loop:
    def run(length: int) -> np.ndarray:
        loop(length)
        return result

    return run


def _in_njit(call: mpicoll.BoundCall, result: np.ndarray) -> Loop:
    return _giving(functools.partial(_compiled(), call), result)


def _in_c(calls: Sequence[from_c.Call], result: np.ndarray) -> Loop:
    return _giving(from_c.loop_of(calls), result)


def _persistent(requests: list[MPI.Prequest], result: np.ndarray, cleanup: Any) -> Loop:
    for request in requests:
        cleanup.callback(request.Free)
    places = [MPI._addressof(request) for request in requests]
    starts: list[from_c.Call] = [("Start", place) for place in places]
    return _in_c([*starts, *(("Wait", place, from_c.STATUS) for place in places)], result)


def _sum(nbytes: int, config: Config | None, cleanup: contextlib.ExitStack) -> _Built:
    work, from_python = plain_calls.build("sum", nbytes, config)
    comm, x, out = work.comm, work.ramp.array, work.out
    bind = functools.partial(mpicoll.bind, mpicoll.all_reduce, x, "sum", comm, config=config)
    rest = len(x), MPI.DOUBLE, MPI.SUM, comm
    loops = {
        SUBJECT: _in_njit(bind(out=out), out),
        f"{SUBJECT} in place": _in_njit(bind(out=x), x),
        BASELINE: from_python[BASELINE],
        "C": _in_c([("Allreduce", x, out, *rest)], out),
        "C in place": _in_c([("Allreduce", MPI.IN_PLACE, x, *rest)], x),
    }
    if is_persistable("Allreduce"):
        loops["C persistent"] = _persistent([comm.Allreduce_init(x, out)], out, cleanup)
        in_place = comm.Allreduce_init(MPI.IN_PLACE, x)
        loops["C persistent in place"] = _persistent([in_place], x, cleanup)
    return work, loops


def _halo(nbytes: int, config: Config | None, cleanup: contextlib.ExitStack) -> _Built:
    work, from_python = plain_calls.build("halo", nbytes, config)
    comm, padded, swaps = work.comm, work.whole, sized.halo_swaps(work)
    bound = mpicoll.bind(mpicoll.halo_exchange, padded[1:-1], 1, comm, out=padded, config=config)  # type: ignore[arg-type]
    sends = [(swap.sent, len(swap.sent), MPI.DOUBLE, swap.dest, swap.tag) for swap in swaps]
    receives = [(swap.got, len(swap.got), MPI.DOUBLE, swap.source, swap.tag) for swap in swaps]
    blocking = [
        ("Sendrecv", *a, *b, comm, from_c.STATUS) for a, b in zip(sends, receives, strict=True)
    ]
    posts = [*(("Irecv", *a, comm) for a in receives), *(("Isend", *a, comm) for a in sends)]
    handles = list(np.zeros((len(posts), 1), np.int64))
    non_blocking: list[from_c.Call] = [
        (*post, handle) for post, handle in zip(posts, handles, strict=True)
    ]
    non_blocking += [("Wait", handle, from_c.STATUS) for handle in handles]
    requests = [comm.Recv_init(swap.got, swap.source, swap.tag) for swap in swaps]
    requests += [comm.Send_init(swap.sent, swap.dest, swap.tag) for swap in swaps]
    loops = {
        SUBJECT: _in_njit(bound, padded),
        BASELINE: from_python[BASELINE],
        "C": _in_c(blocking, padded),
        "C non-blocking": _in_c(non_blocking, padded),
        "C persistent": _persistent(requests, padded, cleanup),
    }
    if message := sized.halo_in_one_message(work):
        (faces, ghosts), peer = message, swaps[0].dest
        swap = "Sendrecv", *faces, peer, 0, *ghosts, peer, 0, comm, from_c.STATUS
        loops["C in one message"] = _in_c([swap], padded)
    return work, loops


def _barrier(nbytes: int, config: Config | None, cleanup: contextlib.ExitStack) -> _Built:
    nothing = np.empty(0)
    work = sized.sum_of(8)._replace(expected=lambda version: nothing)
    comm = work.comm

    def from_python(length: int) -> None:
        for _ in range(length):
            comm.Barrier()

    loops = {
        SUBJECT: _in_njit(mpicoll.bind(mpicoll.barrier, comm, config=config), nothing),
        BASELINE: _giving(from_python, nothing),
        "C": _in_c([("Barrier", comm)], nothing),
    }
    if is_persistable("Barrier"):
        loops["C persistent"] = _persistent([comm.Barrier_init()], nothing, cleanup)
    return work, loops


MEMBERS = {"sum": (_sum, sized.SIZES), "halo": (_halo, sized.SIZES), "barrier": (_barrier, (0,))}


def _measure(name: str, settings: Settings, effort: Effort) -> Iterator[Record]:
    build, sizes = MEMBERS[name]
    for nbytes in sizes:
        with contextlib.ExitStack() as cleanup:
            yield sized.measure(name, nbytes, *build(nbytes, settings.config, cleanup), effort)


BOUND_CALLS = Part(
    "bound_calls",
    "sums, halos and a barrier inside njit, against blocking and persistent MPI called from C",
    tuple(MEMBERS),
    _measure,
)
