"""version_1.json is a file as mpicoll 0.1.0 wrote it. Never regenerate it."""

import json
from pathlib import Path

import pytest

from mpicoll._bench import results, table
from tests.support import jobs

STORED = json.loads(Path(__file__).with_name("version_1.json").read_text())


def test_every_stored_row_is_shown_as_text():
    assert "MPICH 5.0.2: ranks=2" in table.preamble(STORED)
    for case in STORED["cases"]:
        assert results.geometric_mean(case["rows"]).keys() == case["geometric_mean"].keys()
        assert "64 KiB to 128 KiB" in table.mean_line(case["geometric_mean"], case["rows"][-1])
        for row in case["rows"]:
            for name, speedup in row["speedup"].items():
                assert name in table.heading(row)
                assert f"{speedup:.2f}x" in table.lines(row)


def test_every_stored_case_is_drawn(tmp_path):
    pytest.importorskip("matplotlib")
    from mpicoll._bench import plot

    plot.save(STORED, tmp_path / "out.svg")
    picture = (tmp_path / "out.svg").read_text()
    assert all(f"<!-- {case['name']} -->" in picture for case in STORED["cases"])


def fields(value, path=()):
    if isinstance(value, list):
        return {found for item in value for found in fields(item, path)}
    if isinstance(value, dict):
        return {found for key, item in value.items() for found in fields(item, (*path, key))}
    return {(path, type(value))}


def test_a_new_file_has_every_stored_field(tmp_path):
    flags = ("--cases=all_reduce", "--sizes=64KiB,128KiB", "--seconds=0", "--json=out.json")
    jobs.run_python("-m", "mpicoll", "bench", *flags, cwd=tmp_path).succeeded()
    new = json.loads((tmp_path / "out.json").read_text())
    assert new["format_version"] == STORED["format_version"]
    missing = fields(STORED | {"cases": STORED["cases"][:1]}) - fields(new)
    assert missing <= {(("software", "torch"), str)}
