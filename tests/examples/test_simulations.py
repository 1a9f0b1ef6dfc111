"""The example programs against their reference values, on meshes that divide them unevenly."""

import functools
import re

import numpy as np
import pytest

from tests.support import jobs

EXAMPLES = jobs.ROOT / "examples"
RANK_COUNTS = (1, 2, 3, 4, 6)
DRAWN_ON = (1, 6)

# One job runs them all, because starting the ranks takes longer than the examples do.
RUN_ALL = f"""
import runpy, sys
import mpicoll

def run(*arguments):
    sys.argv = list(arguments)
    try:
        runpy.run_path({str(EXAMPLES)!r} + "/" + sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        assert stop.code == 0, sys.argv
    else:
        raise AssertionError(sys.argv)

def picture(name):
    return [f"--picture={{name}}.png"] * (mpicoll.WORLD.size() in {DRAWN_ON})

run("nas_ft.py")
run("nas_is.py")
run("cg.py", "--save=cg.npy")
run("heat.py", *picture("heat"))
run("lattice_boltzmann.py", "--steps=60", *picture("lattice_boltzmann"))
run("particle_in_cell.py", *picture("particle_in_cell"))
assert "torch" not in sys.modules
assert picture("any") or "matplotlib" not in sys.modules
"""


@pytest.fixture(scope="module")
def run_all(tmp_path_factory):
    @functools.cache
    def run(ranks):
        folder = tmp_path_factory.mktemp("examples")
        job = jobs.run_script(RUN_ALL, ranks=ranks, cwd=folder, timeout=300).succeeded()
        assert job.stdout.count("VERIFIED") == 6
        return job.stdout, folder

    return run


@pytest.mark.parametrize("ranks", RANK_COUNTS)
def test_nas_ft_meets_the_published_checksums(run_all, ranks):
    checksums = [complex(text) for text in re.findall(r"checksum (\S+j)", run_all(ranks)[0])]
    assert len(checksums) == 6
    published = [554.6087004964 + 484.5363331978j, 554.2683411902 + 493.2597244941j]
    np.testing.assert_allclose(checksums[::5], published, rtol=1e-12)


@pytest.mark.parametrize("ranks", RANK_COUNTS)
def test_nas_is_meets_the_published_counts(run_all, ranks):
    text, _ = run_all(ranks)
    assert "[10, 28, 356, 64907, 65453]" in text
    assert "50 of 50" in text


@pytest.mark.parametrize("ranks", RANK_COUNTS)
def test_heat_decays_as_the_closed_form_says(run_all, ranks):
    decay = float(re.search(r"decay after 200 steps: (\S+)", run_all(ranks)[0])[1])
    assert decay == pytest.approx(0.3829113661806713, abs=1e-12)


@pytest.mark.parametrize("ranks", RANK_COUNTS)
def test_the_fluid_keeps_its_mass_and_the_beams_trap_each_other(run_all, ranks):
    text, _ = run_all(ranks)
    assert "mean density after 60 steps: 1.0000000000" in text
    assert float(re.search(r"going backwards after 240 steps: (\S+)%", text)[1]) > 10


def test_the_shear_layers_roll_up(tmp_path):
    job = jobs.run_python(EXAMPLES / "lattice_boltzmann.py", "--steps=600", cwd=tmp_path)
    across = float(re.search(r"across the layers: (\S+)", job.succeeded().stdout)[1])
    assert across > 0.5  # ten times its start


@pytest.mark.parametrize("name", ["heat", "lattice_boltzmann", "particle_in_cell"])
def test_a_picture_shows_the_work_of_all_ranks(run_all, name):
    from matplotlib import image

    alone, shared = (image.imread(run_all(ranks)[1] / f"{name}.png") for ranks in DRAWN_ON)
    np.testing.assert_allclose(alone, shared, atol=0.02)
    assert (np.ptp(alone[..., :3], axis=2) > 0.3).mean() > 0.01  # axes and labels are grey


@pytest.mark.parametrize("ranks", RANK_COUNTS[1:])
def test_cg_gives_the_bits_of_one_rank(run_all, ranks):
    alone, shared = ((run_all(count)[1] / "cg.npy").read_bytes() for count in (1, ranks))
    assert alone == shared


def test_cg_agrees_with_scipy(run_all):
    from scipy import sparse
    from scipy.sparse.linalg import spsolve

    along_y, along_x = (sparse.diags([-1.0, 2.0, -1.0], [-1, 0, 1], shape=(n, n)) for n in (45, 31))
    b = 1 + np.outer(np.arange(45) / 45, (np.arange(31) / 31) ** 2)
    expected = spsolve(sparse.kronsum(along_x, along_y).tocsc(), b.ravel()).reshape(b.shape)
    np.testing.assert_allclose(np.load(run_all(6)[1] / "cg.npy"), expected, rtol=1e-8)


def test_an_example_runs_as_a_script(tmp_path):
    job = jobs.run_python(EXAMPLES / "nas_ft.py", cwd=tmp_path).succeeded()
    assert "on a 2 x 1 mesh" in job.stdout
    assert "VERIFIED" in job.stdout


@pytest.mark.parametrize(
    ("example", "damage"),
    [
        ("nas_ft", "DIFFUSIVITY *= 1.0001"),
        ("nas_is", "sort = lambda keys, mesh: example.np.sort(keys)"),
        ("heat", "R *= 1.0001"),
        ("cg", "MAX_ITERATIONS = 20"),
        (
            "lattice_boltzmann",
            "simulate = lambda steps, mesh, real=example.simulate: real(1, mesh)",
        ),
        ("particle_in_cell", "mpicoll.scan = lambda *a, **k: 0"),
    ],
)
def test_a_wrong_answer_is_reported_and_fails_the_job(example, damage, tmp_path):
    source = f"""
        import sys
        sys.path.insert(0, {str(EXAMPLES)!r})
        import {example} as example
        example.{damage}
        sys.exit(example.main())
    """
    job = jobs.run_script(source, cwd=tmp_path)
    assert job.status == 1, job.output
    assert "WRONG" in job.stdout
    assert "VERIFIED" not in job.stdout


def test_the_tutorial_quotes_the_heat_example():
    source = {line.strip() for line in (EXAMPLES / "heat.py").read_text().splitlines()}
    page = (jobs.ROOT / "docs/tutorial/stencil.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    quoted = {line.strip() for block in blocks for line in block.splitlines()}
    assert len(quoted) > 10
    assert quoted <= source
