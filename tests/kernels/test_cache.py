import os
import sys
import tempfile
import textwrap
import threading

import pytest

from mpicoll._native import cache, loader
from tests.support import jobs

ONE_COLLECTIVE = """
    import sys
    import numpy as np
    import mpicoll

    assert mpicoll.all_reduce(np.ones(3, "f4"), "sum", mpicoll.WORLD)[0] == mpicoll.WORLD.size()
    print("compiled" if "numba" in sys.modules else "loaded")
"""


def test_three_ranks_start_cold_and_the_next_job_needs_no_numba(tmp_path):
    # Users set these to debug their own functions.
    settings = {"MPICOLL_CACHE_DIR": str(tmp_path), "NUMBA_DISABLE_JIT": "1"}
    cold = jobs.run_script(ONE_COLLECTIVE, ranks=3, env=settings, timeout=300).succeeded()
    assert ("compiled" in cold.stdout, cold.compile_notices) == (True, 1)
    warm = jobs.run_script(ONE_COLLECTIVE, env=settings).succeeded()
    assert (warm.stdout.count("loaded"), warm.compile_notices) == (2, 0)


def test_a_programs_fastmath_does_not_reach_the_kernels():
    """A fused multiply-add would make a complex product depend on the order of its operands."""
    script = """
        import ctypes, numba, numpy as np
        from mpicoll._native import loader

        numba.njit(fastmath=True, error_model="numpy")(lambda a, b: a * b)(1j, 1j)
        loader.cache.fetch = lambda symbol, target, build, meanwhile: build()
        multiply = loader.load("reduce.mpi_op", "product", "complex128").call
        a, b = np.random.default_rng(0).normal(size=(2, 200)).view(complex)
        ab, ba, length = b.copy(), a.copy(), ctypes.c_int(len(a))
        multiply(a.ctypes.data, ab.ctypes.data, ctypes.addressof(length), 0)
        multiply(b.ctypes.data, ba.ctypes.data, ctypes.addressof(length), 0)
        assert np.allclose(ab, a * b) and (ab == ba).all()
    """
    jobs.run([sys.executable, "-c", textwrap.dedent(script)]).succeeded()


def test_compiling_writes_nothing_to_a_terminal(tmp_path):
    """Open MPI gives each rank a terminal, and passes on what it gets to a file or a pipe."""
    pytest.importorskip("colorama")  # which Numba uses if it is there
    script = "from mpicoll._native import loader; loader.load('counting.unmark'); print('done')"
    on_terminal = f"import pty, sys; pty.spawn([sys.executable, '-c', {script!r}])"
    job = jobs.run([sys.executable, "-c", on_terminal], env={"MPICOLL_CACHE_DIR": str(tmp_path)})
    assert any(tmp_path.rglob("*.o"))
    assert job.stdout.endswith("done\n")


def test_importing_and_help_start_nothing():
    script = (
        "import runpy, sys, mpicoll\n"
        "repr(mpicoll.WORLD), mpicoll.Config(), mpicoll.ReduceOp.PREMUL_SUM(2)\n"
        "for command in ([], ['bench'], ['compile'], ['doctor'], ['diagnose']):\n"
        "    sys.argv = ['mpicoll', *command, '--help']\n"
        "    try: runpy.run_module('mpicoll', run_name='__main__')\n"
        "    except SystemExit as stop: assert not stop.code\n"
        "assert not {'mpi4py.MPI', 'numba', 'cupy', 'torch'} & set(sys.modules)\n"
    )
    assert "usage:" in jobs.run([sys.executable, "-c", script]).succeeded().stdout


@pytest.fixture
def builds(tmp_path, monkeypatch):
    monkeypatch.setenv("MPICOLL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return []


def fetch(builds, target="this processor"):
    assert cache.fetch("kernel", target, lambda: builds.append(target) or b"code") == b"code"
    return len(builds)


def test_each_processor_gets_its_own_code(builds):
    assert [fetch(builds), fetch(builds), fetch(builds, "another")] == [1, 1, 2]


def test_a_damaged_file_is_built_again(builds, tmp_path):
    fetch(builds)
    (stored,) = tmp_path.rglob("kernel.o")
    stored.write_bytes(stored.read_bytes()[:-1])
    assert [fetch(builds), fetch(builds)] == [2, 2]


def test_an_unwritable_cache_falls_back_to_a_private_folder(builds, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    assert [fetch(builds), fetch(builds)] == [1, 1]
    (tmp_path / f"mpicoll-cache-{os.getuid()}").chmod(0o777)
    assert [fetch(builds), fetch(builds)] == [2, 3]


def test_a_kernel_that_is_being_built_holds_up_only_those_who_need_it(builds):
    fetch(builds)
    has_begun, may_end = threading.Event(), threading.Event()

    def build_slowly():
        has_begun.set()
        return may_end.wait(60) and b"slow"

    builder = threading.Thread(target=cache.fetch, args=("slow", "this processor", build_slowly))
    builder.start()
    assert has_begun.wait(60)
    assert fetch(builds) == 1
    assert cache.fetch("other", "this processor", lambda: b"other") == b"other"
    assert cache.fetch("slow", "this processor", lambda: b"again", may_end.set) == b"slow"
    builder.join()


def test_a_numba_that_cannot_build_a_kernel_is_told_which_releases_can(monkeypatch):
    def fail(*_):
        raise AttributeError("module 'numba.core' has no attribute 'cgutils'")

    monkeypatch.setattr(loader, "_compile", fail)
    with pytest.raises(
        RuntimeError, match=r"steps.advance with Numba .* 0.62 to .* work"
    ) as caught:
        loader._build("steps.advance", ())
    assert "cgutils" in str(caught.value.__cause__)


def test_a_long_compilation_shows_its_progress(tmp_path):
    source = """
        import time
        from mpicoll._diagnosis import compiling, reports
        from mpicoll._native import cache, loader

        def build_slowly(*kernel, build=loader._build):
            while not lines[1:]:
                time.sleep(0.01)
            return build(*kernel)

        lines, loader._build, compiling._PROGRESS_SECONDS = [], build_slowly, 0.01
        reports.listeners.append(lines.append)
        cache.listeners.append(compiling.announce)
        loader.load("overflow.fail")
        print(lines[1])
    """
    job = jobs.run_script(source, ranks=1, env={"MPICOLL_CACHE_DIR": str(tmp_path)}).succeeded()
    assert "0 kernels done, now overflow.fail" in job.stdout
