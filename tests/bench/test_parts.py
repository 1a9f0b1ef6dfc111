"""Choosing the headline parts, and their summaries."""

import pytest

from mpicoll._bench import part, part_table, registry
from mpicoll._bench.case import Timing
from mpicoll._bench.harness import Measurement


def row(name, in_mean=True, **medians):
    timings = {who: Timing(time, time, time, None) for who, time in medians.items()}
    return part.row(name, name, Measurement(timings, 5, []), 1000, in_mean=in_mean, details={})


def chosen(*names, device="cpu"):
    return {found.name: found.members for found in registry.select_parts(device, names or None)}


def test_parts_are_chosen_whole_or_by_member():
    assert list(chosen()) == ["small_calls", "programs"]
    assert chosen("all_reduce") == chosen(device="cuda") == {}
    assert chosen("programs", "small_calls.scan", "programs.krylov", "batch") == {
        "small_calls": ("scan",),
        "programs": registry.PARTS[1].members,
    }
    assert registry.select("cpu", ["programs", "small_calls.batch"]) == []


def test_the_fastest_baseline_counts():
    timed = row("a", mpicoll=2.0, mpi4py=8.0, packed=6.0)
    assert (timed["baseline"], timed["ratio"]) == ("packed", pytest.approx(3))
    assert timed["seconds"]["mpicoll"]["median"] == 0.002


def test_a_row_that_stands_apart_is_neither_in_the_mean_nor_the_worst():
    rows = [
        row("a", mpicoll=1, mpi4py=8),
        row("b", mpicoll=1, mpi4py=2),
        row("c", in_mean=False, mpicoll=2, mpi4py=1),
    ]
    summary = part.summarise(rows)
    assert summary == {"geometric_mean": pytest.approx(4), "worst": "b"}
    assert part_table.summary_line({"name": "p", "rows": rows, **summary}) == (
        "p: geometric mean 4.00x of 2; worst 2.00x (b); a 8.00x; b 2.00x; apart: c 0.50x"
    )
    alone = {"name": "p", "rows": rows[2:], **part.summarise(rows[2:])}
    assert part_table.summary_line(alone) == "p: apart: c 0.50x"
