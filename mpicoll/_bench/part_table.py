"""A part as text, a line at a time."""

from __future__ import annotations

from mpicoll._bench.case import SUBJECT
from mpicoll._bench.part import BASELINE
from mpicoll._bench.results import Record

CROWDED = "  Ranks outnumber cores, so the loops are short, and times show no latency."


def heading() -> str:
    return _line("", SUBJECT, "fastest", "ratio", "usual", [])


def lines(row: Record) -> str:
    forms = row.get("subject", SUBJECT), row["baseline"]
    ours, theirs = (f"{row['seconds'][form]['median'] * 1e6:.2f} us" for form in forms)
    notes = [form for form in forms if form not in (SUBJECT, BASELINE)]
    if "communication_share" in row:
        notes.append(f"{row['size']}; {BASELINE} communicates {row['communication_share']:.0%}")
    if "uncopied_ratio" in row:
        notes.append(f"copy_input=False {row['uncopied_ratio']:.2f}x")
    if "note" in row:
        notes.append(row["note"])
    if not row["in_mean"]:
        notes.append("outside the mean")
    usual = f"{row['usual_ratio']:.2f}x" if "usual_ratio" in row else ""
    text = [_line(row["label"], ours, theirs, f"{row['ratio']:.2f}x", usual, notes)]
    return "\n".join(text + [f"  WRONG RESULT from {name}" for name in row["wrong"]])


def summary_line(part: Record) -> str:
    rows = part["rows"]
    ratios = {row["label"]: f"{row['ratio']:.2f}x" for row in rows}
    clauses = []
    if part["worst"]:
        count = sum(row["in_mean"] for row in rows)
        clauses.append(f"geometric mean {part['geometric_mean']:.2f}x of {count}")
        clauses.append(f"worst {ratios[part['worst']]} ({part['worst']})")
    if usual := part.get("usual_geometric_mean"):
        clauses.append(f"usual forms {usual:.2f}x")
    if uncopied := part.get("uncopied_geometric_mean"):
        clauses.append(f"copy_input=False {uncopied:.2f}x the default")
    clauses += [f"apart: {r['label']} {ratios[r['label']]}" for r in rows if not r["in_mean"]]
    return f"{part['name']}: {'; '.join(clauses)}"


def _line(label: str, ours: str, theirs: str, ratio: str, usual: str, notes: list[str]) -> str:
    return f"  {label:32}{ours:>12}{theirs:>12}{ratio:>8}{usual:>8}  {', '.join(notes)}".rstrip()
