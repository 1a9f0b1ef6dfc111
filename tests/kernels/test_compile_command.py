import re
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mpicoll
from mpicoll._cli import compile as command
from mpicoll._native import catalogue, loader
from tests.support import jobs

COMPILE = [sys.executable, "-m", "mpicoll", "compile"]


def test_every_kernel_that_the_source_names_is_in_the_catalogue():
    package = Path(mpicoll.__file__).parent
    modules = "|".join(path.stem for path in package.glob("_native/kernels/*.py"))
    named = {
        name
        for path in package.rglob("*.py")
        for name in re.findall(rf'"((?:{modules})\.(?!(?:py|cu)")[a-z_]+)"', path.read_text())
    }
    entries = command.entries(["sum", "min"], [np.dtype("f2"), np.dtype("f4")])
    assert len(named) > 40
    assert named <= {entry[0] for entry in entries}


@pytest.mark.mpi
@pytest.mark.parametrize(
    ("op", "dtype"), [("sum", "f8"), ("max", "i4"), ("sum", ml_dtypes.bfloat16), ("lor", "?")]
)
def test_the_catalogue_has_all_that_an_op_needs(op, dtype, config, size, monkeypatch):
    asked = set()
    monkeypatch.setattr(loader, "_load", lambda *x, real=loader._load: asked.add(x) or real(*x))
    loader.load.cache_clear()
    group, x = mpicoll.new_group(range(size), f"kernels {op} {dtype}"), np.ones(4 * size, dtype)
    mesh, options = mpicoll.DeviceMesh.from_group(group, "cpu"), {"config": config}
    results = [
        mpicoll.all_reduce(x, op, group, **options),
        mpicoll.reduce_scatter_single(x, op, 0, group, **options),
        mpicoll.scan(x, op, group, **options),
        mpicoll.halo_reduce(x, 1, mesh, reduceOp=op, **options),
        *([mpicoll.exact_sum(x, group, **options)] if op == "sum" else ()),
        *(mpicoll.all_reduce_loc(x, 0, op, group, **options) if op == "max" else ()),
    ]
    mpicoll.wait_tensors(results)
    assert asked
    assert {(name, *kind) for name, kind in asked} <= set(command.entries([op], [x.dtype]))


def test_a_job_after_it_compiles_nothing():
    arguments = ["--ops", " MAX,", "--dtypes", "Float64"]
    first = jobs.run([*COMPILE, *arguments], timeout=600).succeeded()
    count = len(command.entries(["max"], [np.dtype("f8")]))
    assert f"{count} kernels are in" in first.stdout
    assert count > len(list(catalogue.for_any_call()))
    assert "compiling" not in jobs.run([*COMPILE, *arguments]).succeeded().stdout
    job = jobs.run_script("""
        import sys, numpy as np, mpicoll
        for transport in ("shm", "mpi"):
            config = mpicoll.Config(transport)
            mpicoll.all_reduce(np.ones(10**5), "max", mpicoll.WORLD, config=config).wait()
        assert "numba" not in sys.modules
    """)
    assert job.succeeded().compile_notices == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ops", "sum,total"], "--ops: 'total' is none of sum, avg"),
        (["--dtypes", "U3"], "--dtypes: 'U3' is none of bool"),
        (["--jobs", "0"], "--jobs: '0' is not a positive number"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    job = jobs.run([*COMPILE, *arguments])
    assert job.status == 2
    assert message in job.stderr


def test_a_choice_that_reduces_nothing_is_refused():
    job = jobs.run([*COMPILE, "--ops", "band", "--dtypes", "float32"])
    assert job.status == 1
    assert "none of these --ops can reduce any of these --dtypes" in job.stderr
