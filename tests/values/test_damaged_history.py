"""`diagnose` skips a damaged history by name, and prints any tag."""

import argparse
import copy
import json
import sys

import pytest

from mpicoll._cli import diagnose
from tests.support import jobs

DAMAGE = [None, True, -1, 10**30, 1e300, float("nan"), "", "x", "0-99999999", [], ["x"], [{}], {}]


def history(rank, tag=""):
    call = {"sequence": 0, "call": "barrier()", "signature": "1", "balance": "0"}
    call |= {"transport": "shm", "tag": tag, "site": "run.py:1 in main", "finished": False}
    group = {"name": "world", "ranks": "0-2", "started": 1, "not_arrived": [2], "calls": [call]}
    return {
        "version": 1,
        "job": "j",
        "rank": rank,
        "world_size": 3,
        "host": "h",
        "pid": 1,
        "time": 1.0 + rank,
        "reason": "timeout",
        "error": "",
        "leaving": "",
        "stack": ["here"],
        "waits": [{"subject": "barrier", "not_arrived": [2]}],
        "groups": [group],
    }


def places(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from places(value[key], (*path, key))


def damaged(path, *replacement):
    whole = part = copy.deepcopy(history(1))
    for key in path[:-1]:
        part = part[key]
    if replacement:
        (part[path[-1]],) = replacement
    else:
        del part[path[-1]]
    return json.dumps(whole).encode()


@pytest.fixture
def beside_a_sound_one(tmp_path, capsys):
    def run(content):
        (tmp_path / "rank-0.json").write_text(json.dumps(history(0)))
        (tmp_path / "rank-1.json").write_bytes(content)
        assert diagnose.run(argparse.Namespace(folder=tmp_path, ask=False)) == 0
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("path", list(places(history(1))), ids=str)
def test_any_field_may_be_damaged(path, beside_a_sound_one):
    for content in (damaged(path), *(damaged(path, value) for value in DAMAGE)):
        out, err = beside_a_sound_one(content)
        assert "What the ranks were doing" in out
        assert len(out + err) < 2000
    assert "rank-1.json" in beside_a_sound_one(damaged(path, None)).err


@pytest.mark.parametrize("content", [b"", b"[]", b'{"version": 1, "jo', b"\xff\0\xfe", b"[" * 9999])
def test_a_file_that_is_no_history(content, beside_a_sound_one):
    out, err = beside_a_sound_one(content)
    assert "1 of 3 ranks wrote" in out
    assert err.startswith("diagnose: skipping")
    assert "rank-1.json" in err


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "utf-8"])
def test_any_tag_prints_in_any_locale(encoding, tmp_path):
    own = history(0, "Δt") | {"error": "a lone surrogate, \udc80\ud800"}
    (tmp_path / "rank-0.json").write_text(json.dumps(own))
    command = [sys.executable, "-m", "mpicoll", "diagnose", tmp_path]
    job = jobs.run(command, env={"PYTHONIOENCODING": encoding}).succeeded()
    assert ("'Δt'" if encoding == "utf-8" else r"'\u0394t'") in job.stdout
