"""What a part provides: named members, whose ratios make one summary line.

Like a module of cases, a part is imported before MPI starts, and must not start it.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from mpicoll._bench.case import SUBJECT, Settings
from mpicoll._bench.harness import Measurement, seconds_of
from mpicoll._bench.results import Record

#: The usual blocking form. The names of mpicoll's forms begin with SUBJECT.
BASELINE = "mpi4py"
CROWDED_LOOP_LENGTH = 3
#: Long beside the ranks' spread as they leave a barrier, and short enough for a round of all
#: contenders to see the machine in one state.
_LOOP_SECONDS = 5e-4
_SHORTEST_LOOP, _LONGEST_LOOP = 20, 1000


@dataclass(frozen=True)
class Effort:
    #: To spend on each row.
    seconds: float
    #: Ranks outnumber cores. A call may then take a time slice, so loops have to be short.
    crowded: bool


@dataclass(frozen=True)
class Part:
    name: str
    summary: str
    #: `--cases` selects one as "part.member".
    members: tuple[str, ...]
    #: Times one member on all ranks, and gives its rows. It may raise Unavailable.
    measure: Callable[[str, Settings, Effort], Iterator[Record]]


def calls_in_loop(loop: Callable[[int], object], effort: Effort) -> int:
    """How many calls to time at once. All ranks get the same answer."""
    if effort.crowded:
        return CROWDED_LOOP_LENGTH
    seconds = min(seconds_of(lambda: loop(_SHORTEST_LOOP)) for _ in range(3)) / _SHORTEST_LOOP
    return min(max(round(_LOOP_SECONDS / seconds), _SHORTEST_LOOP), _LONGEST_LOOP)


def row(
    name: str,
    label: str,
    measured: Measurement,
    loop_length: int,
    *,
    in_mean: bool = True,
    aside: Collection[str] = (),
    details: Mapping[str, object],
) -> Record:
    """A row of times for one pass of a loop, from the times of whole loops.

    It compares the fastest form of each side. The contenders in `aside` count for neither.
    """
    seconds = {
        contender: {
            "median": timing.median / loop_length,
            "lower_quartile": timing.lower_quartile / loop_length,
            "upper_quartile": timing.upper_quartile / loop_length,
        }
        for contender, timing in measured.timings.items()
    }
    forms = [form for form in seconds if form not in aside]
    forms.sort(key=lambda form: measured.ratio(form, SUBJECT))
    ours = next(form for form in forms if form.startswith(SUBJECT))
    theirs = next(form for form in forms if not form.startswith(SUBJECT))
    return {
        "name": name,
        "label": label,
        "loops": measured.calls,
        "loop_length": loop_length,
        "seconds": seconds,
        "subject": ours,
        "baseline": theirs,
        "ratio": measured.ratio(theirs, ours),
        "usual_ratio": measured.ratio(BASELINE, SUBJECT),
        "in_mean": in_mean,
        "wrong": measured.wrong,
        **details,
    }


def summarise(rows: Sequence[Record]) -> Record:
    counted = [row for row in rows if row["in_mean"]]
    worst = min(counted, key=lambda row: row["ratio"], default=None)

    def mean(field: str) -> float | None:
        ratios = [row[field] for row in counted if field in row]
        return statistics.geometric_mean(ratios) if ratios else None

    return {
        "geometric_mean": mean("ratio"),
        "worst": worst and worst["label"],
        "usual_geometric_mean": mean("usual_ratio"),
        "uncopied_geometric_mean": mean("uncopied_ratio"),
    }
