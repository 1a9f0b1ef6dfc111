"""Settings mean what people mean by them, and a misspelt one warns with the nearest name."""

import re
from pathlib import Path

import pytest

from mpicoll import Config, _environment
from mpicoll._native import cache
from mpicoll._process import listener
from tests.support import jobs


@pytest.mark.parametrize("name", ["MPICOLL_TIMOUT", "MPICOLL_TIMEOUT_S", "mpicoll_timeout"])
def test_the_nearest_name(name, monkeypatch):
    monkeypatch.setenv(name, "5")
    monkeypatch.setenv("MPICOLL_ROOT", "/opt/mpicoll")
    with pytest.warns(UserWarning, match=f"{name}, .* nearest name is MPICOLL_TIMEOUT$") as seen:
        _environment.warn_of_unknown()
    assert len(seen) == 1


def test_a_program_warns_once():
    script = "from mpicoll import *; barrier(WORLD); barrier(new_group([0], 'again'))"
    job = jobs.run_python("-W", "always", "-c", script, ranks=1, env={"MPICOLL_CHEK": "1"})
    assert job.succeeded().stderr.count("nearest name is MPICOLL_CHECK") == 1


def test_the_known_names_are_those_of_the_source_and_the_docs():
    def names_in(*paths):
        return {x for path in paths for x in re.findall(r"MPICOLL_([A-Z_]+)", path.read_text())}

    assert names_in(*(jobs.ROOT / "mpicoll").rglob("*.py")) == set(_environment.KNOWN)
    assert names_in(jobs.ROOT / "docs/configuration.md") == set(_environment.KNOWN)


@pytest.mark.parametrize("off", ["0", "off", " OFF\r", "None", "no", "False"])
def test_ways_to_say_off(off, monkeypatch):
    for name in ("CHECK", "TIMEOUT", "POOL_MB", "HISTORY_DIR", "CACHE_DIR", "GRACE"):
        monkeypatch.setenv(f"MPICOLL_{name}", off)
    assert (Config().check, Config().timeout) == (False, None)
    assert _environment.amount("MPICOLL_POOL_MB", "mebibytes") == 0
    assert _environment.path("MPICOLL_HISTORY_DIR", "usual") is None
    assert listener.grace_seconds() == (0 if off == "0" else float("inf"))
    assert (cache.folder(), cache.problem()) == (None, "")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("~/runs", "/home/a/runs"), (" ~ ", "/home/a"), ("On", "usual"), ("./off", "off")],
)
def test_ways_to_name_a_path(typed, meant, monkeypatch):
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.setenv("MPICOLL_TRACE", typed)
    assert _environment.path("MPICOLL_TRACE", "usual") == Path(meant)


@pytest.mark.parametrize(("typed", "files"), [("0", []), ("1", ["mpicoll-trace.json"])])
def test_a_switch_for_the_trace_names_no_file(typed, files, tmp_path):
    script = "from mpicoll import *; barrier(WORLD)"
    jobs.run_script(script, ranks=1, env={"MPICOLL_TRACE": typed}, cwd=tmp_path).succeeded()
    assert [path.name for path in tmp_path.iterdir()] == files
