"""Running the chosen parts and cases on all ranks, while rank 0 prints."""

from __future__ import annotations

import dataclasses
import datetime
from collections.abc import Sequence

from mpicoll._bench import harness, machine, part_table, registry, results, table
from mpicoll._bench.case import Case, Settings, Unavailable
from mpicoll._bench.part import Effort, Part, summarise
from mpicoll._bench.results import Record
from mpicoll._config import default_config
from mpicoll._mpi import MPI


def run_cases(
    cases: Sequence[Case],
    settings: Settings,
    *,
    parts: Sequence[Part] = (),
    device: str,
    sizes: Sequence[int] | None,
    seconds: float,
) -> Record:
    report: Record = {
        "format_version": results.FORMAT_VERSION,
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "software": machine.software(),
        "hardware": machine.hardware() | registry.device_hardware(device),
        "settings": {
            "device": device,
            "dtype": settings.dtype.name,
            "seconds": seconds,
            "thread_level": machine.thread_level(),
            **dataclasses.asdict(settings.config or default_config()),
        },
        "parts": [],
        "cases": [],
    }
    _say(table.preamble(report))
    busy_at_start = _warn_if_busy()
    harness.settle_allocator()
    effort = Effort(seconds, crowded=report["hardware"]["ranks"] > report["hardware"]["cpus"])
    count = len(parts) + len(cases)
    for number, part in enumerate(parts, 1):
        _say(f"\n[{number}/{count}] {part.name}: {part.summary}")
        report["parts"].append(_run_part(part, settings, effort))
    for number, case in enumerate(cases, len(parts) + 1):
        _say(f"\n[{number}/{count}] {case.name}: {case.summary}")
        report["cases"].append(_run_case(case, settings, sizes or case.sizes, seconds))
    report["hardware"]["is_busy"] = _warn_if_busy() or busy_at_start
    return report


def _warn_if_busy() -> bool:
    cores = machine.busy_cores()
    if is_busy := cores >= machine.BUSY_CORES:
        _say(f"WARNING: other work keeps {cores:.1f} cores busy, so these figures are unreliable.")
    return is_busy


def _run_part(part: Part, settings: Settings, effort: Effort) -> Record:
    if effort.crowded:
        _say(part_table.CROWDED)
    _say(part_table.heading())
    rows, skipped = [], {}
    for member in part.members:
        try:
            for row in part.measure(member, settings, effort):
                _say(part_table.lines(row))
                rows.append(row)
        except Unavailable as reason:
            skipped[member] = str(reason)
            _say(f"  {member} is skipped: {reason}")
    record = {
        "name": part.name,
        "summary": part.summary,
        "rows": rows,
        "skipped_members": skipped,
        **summarise(rows),
    }
    if rows:
        _say(part_table.summary_line(record))
    return record


def _run_case(case: Case, settings: Settings, sizes: Sequence[int], seconds: float) -> Record:
    rows: list[Record] = []
    skipped = None
    try:
        with case.setup():
            for nbytes in sizes:
                row = _run_trial(case, settings, nbytes, seconds)
                if not rows or list(row["seconds"]) != list(rows[-1]["seconds"]):
                    _say(table.heading(row))
                _say(table.lines(row))
                rows.append(row)
    except Unavailable as reason:
        skipped = str(reason)
        _say(f"  skipped: {skipped}")
    if mean := results.geometric_mean(rows):
        _say(table.mean_line(mean, rows[-1]))
    return {
        "name": case.name,
        "summary": case.summary,
        "skipped": skipped,
        "rows": rows,
        "geometric_mean": mean,
    }


def _run_trial(case: Case, settings: Settings, nbytes: int, seconds: float) -> Record:
    trial = case.build(settings, nbytes)
    return results.row(nbytes, trial, harness.measure(trial, seconds))


def _say(text: str) -> None:
    if MPI.COMM_WORLD.rank == 0:
        print(text, flush=True)
