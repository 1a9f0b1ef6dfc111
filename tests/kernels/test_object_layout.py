"""The offsets at which kernels read Python objects are checked, or taken from our classes."""

import re
import shutil

import pytest

from mpicoll import CollectiveError
from mpicoll._native import structs
from tests.support import jobs

FLAGS = ["C_CONTIGUOUS", "WRITEABLE"]
FREE_THREADED = ["OWNERS_COUNT", "SHARED_COUNT", "SHARED_COUNT_SHIFT"]
NAMES = [name for name, value in vars(structs).items() if name.isupper() and type(value) is int]
OFFSETS = [x for x in NAMES if x not in ("WORD", "_HEAD", "_BF_GETBUFFER", *FLAGS, *FREE_THREADED)]


def test_the_offsets_are_right_here():
    assert len(OFFSETS) >= 14
    structs.check()


@pytest.mark.parametrize("error", [-8, 4, 8])
@pytest.mark.parametrize("name", OFFSETS)
def test_each_wrong_offset_is_named(name, error, monkeypatch):
    if name == "REFERENCE_COUNT" and structs.IS_FREE_THREADED_BUILD:
        name = "OWNERS_COUNT"
    monkeypatch.setattr(structs, name, getattr(structs, name) + error)
    with pytest.raises(CollectiveError, match=rf"\({name}\b"):
        structs.check()


@pytest.mark.parametrize("name", FLAGS)
def test_each_wrong_flag_is_named(name, monkeypatch):
    monkeypatch.setattr(structs, name, 2 * getattr(structs, name))
    with pytest.raises(CollectiveError, match=name):
        structs.check()


def test_a_wrong_offset_is_refused_before_any_kernel_runs():
    source = """
        import mpicoll
        mpicoll._native.structs.ARRAY_SHAPE += 8
        print(float(mpicoll.all_reduce(1.0, "sum", mpicoll.WORLD)))
    """
    job = jobs.run_script(source)
    assert job.status
    assert not job.stdout.startswith("2.0")
    assert re.search("CollectiveError: mpicoll cannot run on Python .*ARRAY_SHAPE", job.stderr)


def test_added_slots_change_no_result(tmp_path):
    """Python lays slots out in the order of their names, so the new one displaces all others."""
    package = shutil.copytree(jobs.ROOT / "mpicoll", tmp_path / "mpicoll")
    for path in package.rglob("*.py"):
        source, count = re.subn(r'(__slots__ = \()(\s*")', r'\1"_A", \2', path.read_text())
        is_compiled = path.parent.name in ("_native", "_model")  # so an edit would cost a minute
        if count and not is_compiled:
            path.write_text(source)
    source = """
        import numpy as np
        from mpicoll import WORLD, AsyncCollectiveTensor, DeviceMesh, all_reduce, bind, exchange

        assert hasattr(AsyncCollectiveTensor, "_A") and hasattr(DeviceMesh, "_A")
        own = WORLD.rank() + 1.0
        together, alone = DeviceMesh("cpu", [0, 1]), DeviceMesh("cpu", [WORLD.rank()])
        for _ in range(3):
            assert float(all_reduce(own, "sum", together)) == 3
            assert float(all_reduce(own, "sum", alone)) == own
            out = np.zeros(4)
            all_reduce(np.full(4, own), "sum", WORLD, out=out)
            assert out.tolist() == [3] * 4
            assert bind(all_reduce, out, "sum", WORLD)().tolist() == [6] * 4
            rows, _ = exchange(np.full(2, own), np.arange(2), WORLD)
            assert rows.tolist() == [1, 2]
    """
    jobs.run_script(source, cwd=tmp_path, timeout=600).succeeded()
