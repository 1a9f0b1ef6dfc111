"""Choosing the headline parts, and their summaries."""

import numpy as np
import pytest

from mpicoll._bench import part, part_table, registry
from mpicoll._bench.case import Timing
from mpicoll._bench.harness import Measurement


def row(name, in_mean=True, aside=(), **times):
    """Each contender has one time, or a list of one for each round."""
    samples = {who.replace("_", " "): np.atleast_1d(time) for who, time in times.items()}
    timings = {who: Timing(*[np.median(time)] * 3, None) for who, time in samples.items()}
    measured = Measurement(timings, 5, [], samples)
    return part.row(name, name, measured, 1000, in_mean=in_mean, aside=aside, details={})


def chosen(*names, device="cpu"):
    return {found.name: found.members for found in registry.select_parts(device, names or None)}


def test_parts_are_chosen_whole_or_by_member():
    headline = ["plain_calls", "bound_calls", "large_calls", "programs"]
    assert list(chosen(*registry.expanded(["headline"]))) == headline
    assert list(chosen()) == [*headline, "small_calls"]
    assert chosen("all_reduce") == chosen(device="cuda") == {}
    assert chosen("programs", "small_calls.scan", "programs.krylov", "batch") == {
        "small_calls": ("scan",),
        "programs": registry.PROGRAMS.members,
    }
    assert registry.select("cpu", ["programs", "small_calls.batch"]) == []


def test_the_fastest_form_of_each_side_counts():
    times = {"mpicoll": 4, "mpicoll_out": 2, "mpi4py": 8, "packed": 6, "uncopied": 1}
    timed = row("a", aside=["uncopied"], **times)
    assert (timed["subject"], timed["baseline"]) == ("mpicoll out", "packed")
    assert (timed["ratio"], timed["usual_ratio"]) == (3, 2)
    assert timed["seconds"]["mpicoll"]["median"] == 0.004


def test_a_change_of_the_machine_between_two_turns_does_not_move_the_ratio():
    assert row("a", mpicoll=[1, 1, 1, 4, 4], mpi4py=[2, 2, 8, 8, 8])["ratio"] == 2


def test_a_row_that_stands_apart_is_neither_in_the_mean_nor_the_worst():
    rows = [
        row("a", mpicoll=1, mpi4py=8),
        row("b", mpicoll=1, mpi4py=2),
        row("c", in_mean=False, mpicoll=2, mpi4py=1),
    ]
    summary = part.summarise(rows)
    assert (summary["geometric_mean"], summary["worst"]) == (pytest.approx(4), "b")
    assert part_table.summary_line({"name": "p", "rows": rows, **summary}) == (
        "p: geometric mean 4.00x of 2; worst 2.00x (b); usual forms 4.00x; apart: c 0.50x"
    )
    alone = {"name": "p", "rows": rows[2:], **part.summarise(rows[2:])}
    assert part_table.summary_line(alone) == "p: apart: c 0.50x"
