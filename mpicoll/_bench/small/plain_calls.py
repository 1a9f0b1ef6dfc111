"""Plain sums, gathers and halos from Python, in each form that either side has for them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mpicoll
from mpicoll._bench.baseline import prepared
from mpicoll._bench.case import SUBJECT, Settings
from mpicoll._bench.part import BASELINE, Effort, Part
from mpicoll._bench.results import Record
from mpicoll._bench.small import sized
from mpicoll._bench.small.loops import compile_loop
from mpicoll._config import Config
from mpicoll._mpi import MPI


def _forms(function: str, argument: str, method: str) -> dict[str, str]:
    return {
        SUBJECT: f"out = {function}(x, {argument}, comm).wait()",
        f"{SUBJECT} out=": f"out = {function}(x, {argument}, comm, out=reused).wait()",
        f"{SUBJECT} in place": f"out = {function}(x, {argument}, comm, out=whole).wait()",
        BASELINE: f"comm.{method}(x, reused); out = reused",
        "prepared": f"comm.{method}(from_x, into_reused); out = reused",
        "in place": f"comm.{method}(IN_PLACE, into_whole); out = whole",
    }


_HALO = {
    SUBJECT: "out = halo_exchange(x, 1, comm, out=whole).wait()",
    BASELINE: """
        comm.Sendrecv(last_row, after, 0, first_ghost, before)
        comm.Sendrecv(first_row, before, 1, last_ghost, after)
        out = whole
        """,
    "prepared": """
        comm.Sendrecv(from_last, after, 0, into_first, before, 0)
        comm.Sendrecv(from_first, before, 1, into_last, after, 1)
        out = whole
        """,
    "non-blocking": """
        Waitall([
            comm.Irecv(into_first, before, 0), comm.Irecv(into_last, after, 1),
            comm.Isend(from_last, after, 0), comm.Isend(from_first, before, 1),
        ])
        out = whole
        """,
}
_ONE_MESSAGE = "comm.Sendrecv(faces, after, 0, ghosts, after, 0); out = whole"
_MEMBERS = {
    "sum": (sized.sum_of, _forms("all_reduce", "'sum'", "Allreduce")),
    "gather": (sized.gather_of, _forms("all_gather_single", "0", "Allgather")),
    "halo": (sized.halo_of, _HALO),
}


def _halo_names(work: sized.Work) -> dict[str, Any]:
    on, back = sized.halo_swaps(work)
    return {
        "before": back.dest,
        "after": on.dest,
        "first_row": back.sent,
        "last_row": on.sent,
        "first_ghost": on.got,
        "last_ghost": back.got,
        "from_first": prepared(back.sent),
        "from_last": prepared(on.sent),
        "into_first": prepared(on.got),
        "into_last": prepared(back.got),
        "Waitall": MPI.Request.Waitall,
    }


def build(
    name: str, nbytes: int, config: Config | None
) -> tuple[sized.Work, dict[str, sized.Loop]]:
    work_of, statements = _MEMBERS[name]
    work = work_of(nbytes)
    pieces = work.comm.size if name == "gather" else 1
    names = {
        **{name: getattr(mpicoll, name) for name in mpicoll.__all__},
        **(_halo_names(work) if name == "halo" else {}),
        "comm": work.comm,
        "config": config,
        "x": work.ramp.array,
        "reused": work.out,
        "whole": work.whole,
        "from_x": prepared(work.ramp.array),
        "into_reused": prepared(work.out, pieces),
        "into_whole": prepared(work.whole, pieces),
        "IN_PLACE": MPI.IN_PLACE,
    }
    if name == "halo" and (message := sized.halo_in_one_message(work)):
        names["faces"], names["ghosts"] = ((MPI.buffer(array), *rest) for array, *rest in message)
        statements = statements | {"one message": _ONE_MESSAGE}
    return work, {form: _counted(statement, names) for form, statement in statements.items()}


def _counted(statement: str, names: dict[str, Any]) -> sized.Loop:
    loop = compile_loop(statement, names)
    return lambda length: loop([None] * length)


def _measure(name: str, settings: Settings, effort: Effort) -> Iterator[Record]:
    for nbytes in sized.SIZES:
        yield sized.measure(name, nbytes, *build(name, nbytes, settings.config), effort)


PLAIN_CALLS = Part(
    "plain_calls",
    "sums, gathers and halos up to 16 KiB, against blocking and in-place mpi4py",
    tuple(_MEMBERS),
    _measure,
)
