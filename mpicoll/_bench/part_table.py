"""A headline part as text, a line at a time."""

from __future__ import annotations

from mpicoll._bench.case import SUBJECT
from mpicoll._bench.part import BASELINE
from mpicoll._bench.results import Record

CROWDED = "  Ranks outnumber cores, so the loops are short, and times show no latency."
#: A summary line has room for each ratio of this many rows.
_LISTED_ROWS = 8


def heading() -> str:
    return _line("", SUBJECT, BASELINE, "ratio", [])


def lines(row: Record) -> str:
    ours, theirs = (
        f"{row['seconds'][name]['median'] * 1e6:.2f} us" for name in (SUBJECT, row["baseline"])
    )
    baseline = row["baseline"]
    if "communication_share" in row:
        notes = [f"{row['size']}; {baseline} communicates {row['communication_share']:.0%}"]
    else:
        notes = [baseline] if baseline != BASELINE else []
    if "note" in row:
        notes.append(row["note"])
    if not row["in_mean"]:
        notes.append("outside the mean")
    text = [_line(row["label"], ours, theirs, f"{row['ratio']:.2f}x", notes)]
    return "\n".join(text + [f"  WRONG RESULT from {name}" for name in row["wrong"]])


def summary_line(part: Record) -> str:
    rows = part["rows"]
    ratios = {row["label"]: f"{row['ratio']:.2f}x" for row in rows}
    clauses = []
    if part["worst"]:
        count = sum(row["in_mean"] for row in rows)
        clauses.append(f"geometric mean {part['geometric_mean']:.2f}x of {count}")
        clauses.append(f"worst {ratios[part['worst']]} ({part['worst']})")
    for row in rows:
        if not row["in_mean"]:
            clauses.append(f"apart: {row['label']} {ratios[row['label']]}")
        elif 1 < len(rows) <= _LISTED_ROWS:
            clauses.append(f"{row['label']} {ratios[row['label']]}")
    return f"{part['name']}: {'; '.join(clauses)}"


def _line(label: str, ours: str, theirs: str, ratio: str, notes: list[str]) -> str:
    return f"  {label:32}{ours:>12}{theirs:>12}{ratio:>8}  {', '.join(notes)}".rstrip()
