"""The manual covers the public surface, and its links and first example work."""

import re

import pytest

import mpicoll
from tests.support import jobs

PAGES = [
    jobs.ROOT / "README.md",
    jobs.ROOT / "CHANGELOG.md",
    jobs.ROOT / "CONTRIBUTING.md",
    *sorted((jobs.ROOT / "docs").rglob("*.md")),
]


def generated_entries(page):
    """The objects whose docstrings the site shows there. Their names are also their anchors."""
    return re.findall(r"^::: (.*)", page.read_text(), re.M)


def test_every_public_name_is_documented():
    manual = " ".join(page.read_text() for page in PAGES)
    assert [name for name in mpicoll.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []


def test_every_function_and_class_is_in_the_reference_once():
    names = {getattr(mpicoll, name).__name__ for name in mpicoll.__all__ if name != "WORLD"}
    entries = [entry for page in PAGES for entry in generated_entries(page)]
    assert sorted(entries) == sorted(f"mpicoll.{name}" for name in (*names, "cuda.bind_device"))


def test_every_environment_variable_is_listed():
    source = " ".join(path.read_text() for path in (jobs.ROOT / "mpicoll").rglob("*.py"))
    listed = (jobs.ROOT / "docs/configuration.md").read_text()
    assert set(re.findall(r"MPICOLL_[A-Z_]+", source)) == set(re.findall(r"MPICOLL_\w+", listed))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(jobs.ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor and anchor not in generated_entries(path):
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def test_the_readme_example_runs():
    example = re.search(r"```python\n(.*?)```", PAGES[0].read_text(), re.S)[1]
    assert jobs.run_script(example).succeeded().stdout == "[3. 3. 3.]\n"


def test_the_printed_plan_is_the_real_one():
    page = (jobs.ROOT / "docs/architecture.md").read_text()
    script = """
        import numpy as np
        from mpicoll import WORLD, all_reduce

        all_reduce(np.ones(1000), "sum", WORLD).wait()
        if WORLD.rank() == 0:
            print(WORLD._channel.history[-1].plan)
    """
    assert f"```text\n{jobs.run_script(script).succeeded().stdout}```" in page
