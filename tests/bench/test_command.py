import importlib.util
import json
import subprocess
import sys

import pytest

from mpicoll._bench import registry
from tests.support import jobs

NAMES = (*registry.PART_NAMES, *registry.CPU_NAMES)


def bench(*flags, **options):
    return jobs.run_python("-m", "mpicoll", "bench", *flags, **options)


def bench_after(preparation, *flags, **options):
    """Run the command in processes that `preparation` has changed."""
    source = f"{preparation}\nfrom mpicoll._cli.main import main\nraise SystemExit(main())"
    return jobs.run_python("-c", source, "bench", "--seconds=0", *flags, **options)


def test_help_lists_the_cases_without_starting_mpi():
    job = jobs.run([sys.executable, "-X", "importtime", "-m", "mpicoll", "bench", "--help"])
    assert all(name in job.succeeded().stdout for name in NAMES)
    assert not any(f" {name}\n" in job.stderr for name in ("mpi4py.MPI", "torch", "matplotlib"))


def test_the_manual_names_every_case():
    manual = (jobs.ROOT / "docs/benchmark.md").read_text()
    members = [member for part in registry.HEADLINE for member in part.members]
    assert [name for name in (*NAMES, *members) if f"`{name}`" not in manual] == []


def test_the_parts_come_first_and_are_stored(tmp_path):
    pytest.importorskip("matplotlib")
    cases = "all_reduce,programs.conservation_law,small_calls.mpi_transport,small_calls.scan"
    flags = (f"--cases={cases}", "--sizes=8", "--seconds=0", "--json=out.json", "--plot=out.svg")
    job = bench(*flags, cwd=tmp_path).succeeded()
    report = json.loads((tmp_path / "out.json").read_text())
    programs, small = report["parts"]
    assert [case["name"] for case in report["cases"]] == ["all_reduce"]
    assert [row["name"] for row in small["rows"]] == ["scan", "mpi_transport"]
    assert small["geometric_mean"] == pytest.approx(small["rows"][0]["ratio"])
    assert [0 < row["communication_share"] < 1 for row in programs["rows"]] == [True, True]
    marks = [f"{p['name']}: geometric mean {p['geometric_mean']:.2f}x" for p in report["parts"]]
    places = [job.stdout.index(mark) for mark in (*marks, "[3/3] all_reduce")]
    assert places == sorted(places)
    assert "conservation_law x10" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(("cases", "status"), [("bound_calls", 0), ("bound_calls.sum", 1)])
def test_without_a_c_compiler_a_member_is_skipped_and_fails_only_if_named(cases, status, tmp_path):
    pytest.importorskip("matplotlib")
    flags = (f"--cases={cases}", "--json=out.json", "--plot=out.svg")
    job = bench(*flags, cwd=tmp_path, env={"CC": str(tmp_path / "no-compiler")})
    assert job.status == status, job.output
    assert job.stdout.count("sum is skipped: it needs a C compiler") == 1
    (bound,) = json.loads((tmp_path / "out.json").read_text())["parts"]
    assert "sum" in bound["skipped_members"]


def test_a_busy_machine_is_reported(tmp_path):
    flags = ("--cases=all_reduce", "--sizes=8", "--seconds=0", "--json=out.json")
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            job = bench(*flags, cwd=tmp_path).succeeded()
        finally:
            spinner.kill()
    assert "WARNING: other work keeps" in job.stdout
    assert json.loads((tmp_path / "out.json").read_text())["hardware"]["is_busy"]


def test_a_wrong_small_call_fails_the_run():
    wrong_op = "import mpicoll; mpicoll.scan = mpicoll.all_reduce"
    job = bench_after(wrong_op, "--cases=small_calls.scan")
    assert job.status == 1
    assert "wrong result from mpicoll in small_calls at scan" in job.stderr


def test_table_json_and_plot(tmp_path):
    image = pytest.importorskip("matplotlib.image")
    job = bench(
        *("--cases=batch,all_reduce", "--sizes=128KiB,8,64KiB", "--seconds=0.01"),
        *("--dtype=float64", "--transport=mpi", "--no-copy-input"),
        *("--json=out.json", "--plot=out.png"),
        cwd=tmp_path,
    ).succeeded()
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["format_version"] == 1
    assert report["software"]["mpi"].startswith("MPICH" if jobs.is_mpich() else "Open MPI")
    assert (report["hardware"]["ranks"], report["hardware"]["nodes"]) == (2, 1)
    chosen = {"dtype": "float64", "transport": "mpi", "copy_input": False, "seconds": 0.01}
    assert chosen.items() <= report["settings"].items()
    assert [case["name"] for case in report["cases"]] == ["all_reduce", "batch"]
    case = report["cases"][0]
    assert [row["bytes"] for row in case["rows"]] == [8, 2**16, 2**17]
    for row in case["rows"]:
        assert list(row["seconds"]) == ["mpicoll", "hand-written", "blocking", "np.add"]
        ours = row["seconds"]["mpicoll"]["median"]
        assert row["bus_bytes_per_second"] == pytest.approx(row["bytes"] / ours)
        assert f"{row['speedup']['blocking']:.2f}x" in job.stdout
    mean_line = next(line for line in job.stdout.splitlines() if "geometric mean" in line)
    assert f"{case['geometric_mean']['speedup']['hand-written']:.2f}x" in mean_line
    assert job.stdout.count("[1/2] all_reduce") == 1
    assert image.imread(tmp_path / "out.png").std() > 0


def test_overlap_reports_the_share_of_the_wait_that_is_gone(tmp_path):
    pytest.importorskip("matplotlib")
    short_sleep = "from mpicoll._bench import overlap; overlap._SLEEP_SECONDS = 0.01"
    flags = ("--cases=overlap", "--sizes=1MiB", "--json=out.json", "--plot=out.svg")
    job = bench_after(short_sleep, *flags, cwd=tmp_path).succeeded()
    (row,) = json.loads((tmp_path / "out.json").read_text())["cases"][0]["rows"]
    later, at_once = (row["seconds"][name]["median"] for name in ("mpicoll", "mpicoll at once"))
    assert row["shares"]["mpicoll wait gone"] == pytest.approx(1 - later / at_once)
    assert f"mpicoll wait gone: {1 - later / at_once:.1%}" in job.stdout
    assert "overlap, 1 MiB" in (tmp_path / "out.svg").read_text()


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")
def test_gloo_as_a_peer(tmp_path):
    bench("--cases=gloo", "--sizes=1K", "--seconds=0", "--json=out.json", cwd=tmp_path).succeeded()
    (row,) = json.loads((tmp_path / "out.json").read_text())["cases"][0]["rows"]
    assert (list(row["speedup"]), row["wrong"]) == (["gloo"], [])


@pytest.mark.parametrize(("flags", "status"), [((), 0), (("--cases=gloo",), 1)])
def test_a_case_that_cannot_run_fails_only_if_it_was_named(flags, status):
    only_gloo_and_no_torch = (
        "import sys; sys.modules['torch'] = None\n"
        "from mpicoll._bench import gloo, registry; registry._ON_CPU = (gloo.GLOO,)\n"
        "registry.PARTS = ()"
    )
    job = bench_after(only_gloo_and_no_torch, *flags)
    assert job.status == status, job.output
    assert "skipped: PyTorch is not installed" in job.stdout


def test_a_wrong_result_fails_the_run_and_is_recorded(tmp_path):
    wrong_op = (
        "import mpicoll; right = mpicoll.all_reduce\n"
        "mpicoll.all_reduce = lambda x, op, group, **options: right(x, 'max', group)"
    )
    job = bench_after(wrong_op, "--cases=all_reduce", "--sizes=8", "--json=out.json", cwd=tmp_path)
    assert job.status == 1
    assert "wrong result from mpicoll in all_reduce at 8 B" in job.stderr
    (row,) = json.loads((tmp_path / "out.json").read_text())["cases"][0]["rows"]
    assert row["wrong"] == ["mpicoll"]


def test_an_error_on_one_rank_ends_the_job(tmp_path):
    broken = (
        "from mpi4py import MPI; from mpicoll._bench import ramp\n"
        "if MPI.COMM_WORLD.rank: ramp.Ramp.rewrite = lambda *_: 1 / 0"
    )
    job = bench_after(broken, "--cases=all_reduce", "--sizes=8", cwd=tmp_path)
    assert job.status != 0
    assert "ZeroDivisionError" in job.stderr


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--cases=allreduce", "'allreduce' is unknown; choose from all_reduce,"),
        ("--cases=programs.cg", "'programs.cg' is unknown; after 'programs.' choose from krylov,"),
        ("--sizes=8,huge", "'huge' is no size"),
        ("--seconds=nan", "'nan' must be a number of seconds"),
        ("--json=missing/out.json", "--json: cannot write missing/out.json"),
        ("--plot=out.txt", "must end in one of .png"),
        ("--plot=out.png", "--plot needs matplotlib"),
    ],
)
def test_bad_flags_are_refused_before_any_timing(flag, message, tmp_path):
    job = bench_after("import sys; sys.modules['matplotlib'] = None", flag, cwd=tmp_path)
    assert job.status == 2
    assert message in job.stderr
    assert "[1/" not in job.stdout
