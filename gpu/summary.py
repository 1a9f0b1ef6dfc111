"""The table with which gpu/check ends."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

_MOST_NOTES = 8


class Outcome(NamedTuple):
    name: str
    has_passed: bool
    seconds: float
    notes: list[str]
    #: That of `mpicoll bench`.
    report: dict[str, Any] | None = None


def table(outcomes: Sequence[Outcome]) -> str:
    lines = ["", "mpicoll's time, and its speed as a multiple of each baseline's"]
    lines = lines * any(outcome.report for outcome in outcomes)
    for outcome in outcomes:
        if outcome.report:
            lines += outcome.name, *_timings(outcome.report)
    lines.append("")
    for name, has_passed, seconds, notes, _ in outcomes:
        lines.append(f"{'passed' if has_passed else 'FAILED'} {seconds:4.0f} s  {name}")
        lines += (f"{'':15}{note}" for note in notes[:_MOST_NOTES])
    return "\n".join(lines)


def _timings(report: dict[str, Any]) -> Iterator[str]:
    """A line for each case, so that the whole fits on a few screens."""
    for case in (*report["parts"], *report["cases"]):
        if rows := case["rows"]:
            yield f"  {case['name']} ({', '.join(rows[-1].get('speedup', ['the fastest']))})"
            yield "    " + " | ".join(map(_cell, rows))


def _cell(row: dict[str, Any]) -> str:
    ours = next(iter(row["seconds"].values()))["median"]
    speedups = row["speedup"].values() if "speedup" in row else [row["ratio"]]
    ratios = " ".join(f"{ratio:.2f}" for ratio in speedups)
    return f"{row['label']}: {ours * 1e6:.1f} us {ratios}"
