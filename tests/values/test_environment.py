"""A misspelt variable warns, with the nearest name."""

import re

import pytest

from mpicoll import _environment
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
