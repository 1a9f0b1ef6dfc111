"""The results as plain data, in the form that `--json` stores and docs/benchmark.md describes."""

from __future__ import annotations

import statistics
from typing import Any

from mpicoll._bench.case import KIB, Trial
from mpicoll._bench.harness import Measurement
from mpicoll._bench.units import size_text

#: Raised when a field goes away or changes its meaning. New fields leave it as it is.
FORMAT_VERSION = 1
#: Smaller sizes measure the cost of a call and not of its data, so the mean leaves them out.
MEAN_FROM_BYTES = 64 * KIB

Record = dict[str, Any]


def row(nbytes: int, trial: Trial, measured: Measurement) -> Record:
    (_, subject), *rivals = measured.timings.items()
    return {
        "bytes": nbytes,
        "label": trial.label or size_text(nbytes),
        "calls": measured.calls,
        "seconds": {name: timing._asdict() for name, timing in measured.timings.items()},
        "bus_bytes_per_second": trial.bus_bytes / subject.median or None,
        "speedup": {name: timing.median / subject.median for name, timing in rivals},
        "shares": trial.shares(measured.timings) if trial.shares else {},
        "wrong": measured.wrong,
    }


def geometric_mean(rows: list[Record]) -> Record | None:
    large = [row for row in rows if row["bytes"] >= MEAN_FROM_BYTES]
    if len(large) < 2:
        return None
    return {
        "bytes": [row["bytes"] for row in large],
        "speedup": {
            name: statistics.geometric_mean(row["speedup"][name] for row in large)
            for name in large[0]["speedup"]
            if all(name in row["speedup"] for row in large)
        },
    }
