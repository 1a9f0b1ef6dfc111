"""`diagnose` on histories in version 1 of the format, which must stay readable."""

import argparse
import json

import pytest

from mpicoll._cli import diagnose


def call(sequence, text="all_reduce(sum)", **fields):
    return {
        "sequence": sequence,
        "call": text,
        "signature": text,
        "balance": "0",
        "transport": "mpi",
        "tag": "",
        "site": "run.py:1 in main",
        "finished": True,
        **fields,
    }


def group(*calls, name="world", ranks="0-2"):
    started = calls[-1]["sequence"] + 1 if calls else 0
    return {"name": name, "ranks": ranks, "started": started, "not_arrived": [], "calls": calls}


@pytest.fixture
def write(tmp_path):
    def write(rank, *groups, **fields):
        history = {
            "version": 1,
            "job": "slurm-7.0",
            "rank": rank,
            "world_size": 3,
            "host": "n1",
            "pid": 100 + rank,
            "time": 1e9,
            "reason": "signal",
            "error": "",
            "leaving": "",
            "stack": [],
            "waits": [],
            "groups": groups,
            **fields,
        }
        (tmp_path / f"rank-{rank}.json").write_text(json.dumps(history))

    return write


@pytest.fixture
def run(tmp_path, capsys):
    def run(status=0):
        assert diagnose.run(argparse.Namespace(folder=tmp_path, ask=False)) == status
        return "".join(capsys.readouterr())

    return run


def test_healthy_job_whose_ranks_are_at_different_calls(write, run):
    write(0, group(call(0), call(1, site="run.py:2 in main")))
    write(1, group(call(0), call(1)))
    write(2, group(call(0)))
    assert "The recorded calls agree" in run()


def test_first_divergence_with_the_odd_rank_first(write, run):
    for rank in range(3):
        odd = "broadcast()" if rank == 2 else "all_reduce(sum)"
        write(rank, group(call(40), call(41, odd), call(42, odd)))
    assert (
        "The ranks diverged at call 41 of group 'world':\n"
        "  rank 2: broadcast() at run.py:1 in main\n"
        "  ranks 0,1: all_reduce(sum) at run.py:1 in main\n"
    ) in run()


@pytest.mark.parametrize(("balances", "diverged"), [("3 -5 -8", False), ("3 -5 1", True)])
def test_splits(write, run, balances, diverged):
    for rank, balance in enumerate(balances.split()):
        write(rank, group(call(0, balance=balance)))
    assert ("diverged at call 0" in run()) == diverged


def test_skipped_call_is_found_by_its_site_but_a_branch_is_not(write, run):
    lines = {0: [5, 7, 8, 9, 10], 1: [6, 7, 9, 10]}
    for rank, own in lines.items():
        calls = [call(n, site=f"run.py:{line}", finished=n < 4) for n, line in enumerate(own)]
        write(rank, group(*calls, ranks="0,1"), world_size=2)
    report = run()
    assert "out of step since call 2 " in report
    assert "Missing from call 4 of group 'world': rank 1." in report


def test_ranks_that_wait_on_different_groups(write, run):
    waiting = call(0, finished=False)
    write(0, group(waiting, name="a", ranks="0,1"), group(name="b", ranks="1,0"))
    write(1, group(name="a", ranks="0,1"), group(waiting, name="b", ranks="1,0"))
    report = run()
    assert "Missing from call 0 of group 'a': rank 1." in report
    assert "Missing from call 0 of group 'b': rank 0." in report


def test_equal_names_for_different_ranks_are_different_groups(write, run):
    write(0, group(call(0, "barrier()"), name="row", ranks="0"))
    for rank in (1, 2):
        write(rank, group(call(0), name="row", ranks="1,2"))
    assert "The recorded calls agree" in run()


def test_rank_without_a_file_is_the_suspect(write, run):
    for rank in (0, 2):
        write(rank, group(call(0), call(1, finished=False)))
    report = run()
    assert "Call 1 of group 'world' is unfinished. Suspect rank 1." in report
    assert "No history from rank 1." in report


def test_large_job_gives_a_short_report(write, run):
    for rank in range(300):
        write(rank, group(call(0, f"all_reduce({rank})"), ranks="0-299"), world_size=300)
    report = run()
    assert "ranks 12-299: see their files" in report
    assert len(report.splitlines()) < 25


def test_files_of_an_older_job_are_left_out(write, run):
    write(0, group(call(0)))
    write(1, group(call(0, "barrier()")), job="slurm-6.0", time=1e8)
    assert "Job slurm-7.0: 1 of 3 ranks" in run()


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("{", "Expecting"),
        ("[]", "no call history"),
        ('{"version": 2}', "version 2"),
        ('{"version": 1}', "lacks the field"),
    ],
)
def test_bad_file_is_skipped(write, run, tmp_path, content, complaint):
    write(0, group(call(0)))
    (tmp_path / "rank-1.json").write_text(content)
    report = run()
    assert complaint in report.partition("skipping")[2]
    assert "1 of 3 ranks" in report


def test_empty_folder(run):
    assert "holds no call history" in run(status=2)
