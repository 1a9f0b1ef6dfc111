"""What a headline part provides: named members, whose ratios make one summary line.

Like a module of cases, a part is imported before MPI starts, and must not start it.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from mpicoll._bench.case import Settings
from mpicoll._bench.harness import Measurement
from mpicoll._bench.results import Record

BASELINE = "mpi4py"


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


def row(
    name: str,
    label: str,
    measured: Measurement,
    loop_length: int,
    *,
    in_mean: bool = True,
    details: Mapping[str, object],
) -> Record:
    """A row of times for one pass of a loop, from the times of whole loops."""
    seconds = {
        contender: {
            "median": timing.median / loop_length,
            "lower_quartile": timing.lower_quartile / loop_length,
            "upper_quartile": timing.upper_quartile / loop_length,
        }
        for contender, timing in measured.timings.items()
    }
    subject, *rivals = seconds
    fastest = min(rivals, key=lambda rival: seconds[rival]["median"])
    return {
        "name": name,
        "label": label,
        "loops": measured.calls,
        "loop_length": loop_length,
        "seconds": seconds,
        "baseline": fastest,
        "ratio": seconds[fastest]["median"] / seconds[subject]["median"],
        "in_mean": in_mean,
        "wrong": measured.wrong,
        **details,
    }


def summarise(rows: Sequence[Record]) -> Record:
    ratios = {row["label"]: row["ratio"] for row in rows if row["in_mean"]}
    return {
        "geometric_mean": statistics.geometric_mean(ratios.values()) if ratios else None,
        "worst": min(ratios, key=ratios.__getitem__, default=None),
    }
