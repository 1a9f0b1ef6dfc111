"""The programs in the tutorial and the recipes print what their pages show.

A program is a Python block that is followed by a console block, which runs it. Those with the same
number of ranks share one job.
"""

import json
import re
import textwrap

from tests.support import jobs

PAGES = sorted([*jobs.ROOT.glob("docs/tutorial/*.md"), *jobs.ROOT.glob("docs/recipes/*.md")])
PROGRAM = re.compile(
    r"```python\n((?:(?!```).)*)```\n\n```console\n\$ mpiexec -n (\d+) python (\w+\.py)\n(.*?)```",
    re.S,
)
RUN_ALL = """
    import contextlib, io, json, runpy, sys
    from mpicoll import WORLD, gather_object

    printed = {}
    for name in sys.argv[1:]:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(name, run_name="__main__")
        printed[name] = "".join(gather_object(output.getvalue(), 0, WORLD) or [])
    if WORLD.rank() == 0:
        print(json.dumps(printed))
"""


def test_the_programs_print_what_the_pages_show(tmp_path):
    text = "".join(page.read_text() for page in PAGES)
    shown = {}
    for source, ranks, name, output in PROGRAM.findall(text):
        (tmp_path / name).write_text(source)
        shown.setdefault(int(ranks), {})[name] = output
    commands = re.findall(r"^\$ mpiexec (?!.* examples/)", text, re.M)
    assert sum(map(len, shown.values())) == len(commands) > 10

    # The largest job comes first, since it writes the checkpoint that a smaller one reads.
    for ranks in sorted(shown, reverse=True):
        command = "-c", textwrap.dedent(RUN_ALL), *shown[ranks]
        job = jobs.run_python(*command, ranks=ranks, cwd=tmp_path, timeout=600)
        assert json.loads(job.succeeded().stdout) == shown[ranks]


def test_the_recipe_for_testing_passes(tmp_path):
    page = (jobs.ROOT / "docs/recipes/testing.md").read_text()
    (tmp_path / "test_mass.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    job = jobs.run_python("-m", "pytest", "--with-mpi", cwd=tmp_path, env={"MPICOLL_CHECK": "1"})
    assert job.succeeded().stdout.count("1 passed") == 2
