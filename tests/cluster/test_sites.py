"""Set-ups that sites have: other Pythons, limits, profilers and nested jobs."""

import shutil
import sys

import pytest

from tests.support import jobs

ON_THE_WINDOW = """
        import numpy as np
        import mpicoll

        window = mpicoll.Config(transport="shm")
        for length in (2, 3 * 2**20):
            x = np.arange(length)
            assert (mpicoll.all_reduce(x, "sum", mpicoll.WORLD, config=window) == 2 * x).all()
        assert (mpicoll.broadcast(x, 0, mpicoll.WORLD, shared=True) == x).all()
"""


def test_a_python_without_memfd_create():
    jobs.run_script("\n        import os; del os.memfd_create" + ON_THE_WINDOW).succeeded()


def test_messages_span_the_files_of_an_arena_under_a_size_limit():
    limit = """
        import resource
        from mpi4py import MPI
        from mpicoll._native.memory import arena, share

        share.bytes_per_rank = lambda: 2**30
        resource.setrlimit(resource.RLIMIT_FSIZE, (25 * 2**20, 25 * 2**20))
        assert len(arena.own_arena().id.descriptors) > 1
    """
    jobs.run_script(limit.rstrip() + ON_THE_WINDOW).succeeded()


_PROFILER = """
extern "C" {
int started, tested;
void *real_start, *real_test;
int MPI_Iallreduce(long a, long b, long c, long d, long e, long f, long g) {
    started++;
    return ((int (*)(long, long, long, long, long, long, long))real_start)(a, b, c, d, e, f, g);
}
int MPI_Test(long request, int *flag, long status) {
    int error = ((int (*)(long, int *, long))real_test)(request, flag, status);
    tested += *flag != 0;
    return error;
}
}
"""


def test_a_preloaded_profiler_sees_requests_start_and_finish(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("there is no g++")
    source, shim = tmp_path / "profiler.cc", tmp_path / "profiler.so"
    source.write_text(_PROFILER)
    jobs.run(["g++", "-shared", "-fPIC", "-o", shim, source]).succeeded()
    script = f"""if True:
        import ctypes
        import mpicoll

        shim, library = ctypes.CDLL({str(shim)!r}), mpicoll._mpi.library()
        for name, real in ("real_start", library.PMPI_Iallreduce), ("real_test", library.PMPI_Test):
            ctypes.c_void_p.in_dll(shim, name).value = ctypes.cast(real, ctypes.c_void_p).value
        for _ in range(5):
            mpicoll.all_reduce(1, "sum", mpicoll.WORLD, config=mpicoll.Config("mpi")).wait()
        assert [ctypes.c_int.in_dll(shim, x).value for x in ("started", "tested")] == [5, 5]
    """
    preloaded = ["env", f"LD_PRELOAD={shim}", sys.executable, "-c", script]
    jobs.run([jobs.mpiexec(), "-n", 2, *preloaded]).succeeded()


def test_a_job_submitted_from_a_step_is_no_task_of_it():
    program = [sys.executable, "-c", "import mpicoll; mpicoll.barrier(mpicoll.WORLD)"]
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0", "ENVIRONMENT": "BATCH"}
    assert "LaunchError" in jobs.run(program, env=step | {"SLURM_NTASKS": "4"}).stderr
    jobs.run(program, env=step | {"SLURM_NTASKS": "1"}).succeeded()
