"""Test and time mpicoll on this machine's GPU, within 9 minutes. It goes on after a failure."""

from __future__ import annotations

import argparse
import concurrent.futures
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpu import stand_in, summary
from gpu.summary import Outcome
from tests.support import jobs

_LIMIT_SECONDS = 520
_TEST_SECONDS, _GPU_BENCH_SECONDS = 240, 30  # the CPU's benchmarks share what is left
_STAND_IN_PATIENCE = 4  # it multiplies the limits, since such a machine may be slow and busy
_CORES = len(os.sched_getaffinity(0))
_CORES_FOR_ALL_AT_ONCE = 14  # the worlds' ranks mostly wait, and may share some
_NO_TESTS = 5  # pytest's exit status
_PYTEST = (
    *("-m", "mpi4py", "-m", "pytest", "-x", "-q", "-rs", "--tb=short", "--color=no"),
    *("-p", "pytest_mpi", "-p", "gpu.journal", "-p", "no:cacheprovider"),
)
_SETTINGS = {
    "MPICOLL_TEST_GPU": "1",
    "MPICOLL_TIMEOUT": "120",
    "MPICOLL_CUDA_ROUTE": "auto",
    "OMPI_MCA_opal_cuda_support": "true",  # conda-forge builds it in, but ships it turned off
    "OMPI_MCA_btl": "self,sm,smcuda",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONUNBUFFERED": "1",
}
_SHARING_CORES = {
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_MCA_mpi_yield_when_idle": "1",
}
_FIRST_LOOK = """
import cupy, numba, numpy, mpicoll.cuda
from mpicoll._transports import device_routes
name = cupy.cuda.runtime.getDeviceProperties(mpicoll.cuda.bind_device())["name"].decode()
print(name, *(f"{x.__name__} {x.__version__}" for x in (cupy, numpy, numba)), sep=", ")
print(*device_routes.report(), sep="\\n")
assert device_routes.library().is_cuda_aware, "two routes need a CUDA-aware MPI; see docs/gpu.md"
"""
_CPU_CASES = "small_calls.all_reduce,programs.krylov,programs.jacobi,all_reduce,all_to_all_single"


class World(NamedTuple):
    ranks: int  # 0 for the tests that need no launcher, or launch jobs themselves
    #: What `--quick` leaves of it, for pytest's -k.
    quick: str = ""
    #: Whether the tests are those of PyTorch's CUDA tensors, and not of CuPy's arrays.
    has_tensors: bool = False


_WORLDS = (
    World(2, "not custom"),  # that op has Numba compile
    World(0, "not 75 and not 100"),
    World(3, "moved and (reductions or plain or halo or ghost) and not premul"),
    World(4, "(pytorchs and moved) or an_all_reduce_in_pieces"),
    World(8),
    World(1, "moved and (properties or time_loops)"),
    World(2, has_tensors=True),
)


def _file_name(name: str) -> str:
    return re.sub(r"[ ,']+", "-", name)


def _has_cuda_tensors() -> bool:
    try:
        return not importlib.metadata.version("torch").endswith("+cpu")
    except importlib.metadata.PackageNotFoundError:
        return False


class Check:
    def __init__(self, results: Path, is_quick: bool, is_mock: bool) -> None:
        self._results, self._is_quick, self._is_mock = results, is_quick, is_mock
        patience = _STAND_IN_PATIENCE if is_mock else 1
        self._patience, self._end = patience, time.monotonic() + patience * _LIMIT_SECONDS

    def _run(
        self,
        name: str,
        ranks: int,
        *arguments: Any,
        end: float,
        prefix: Sequence[str] = (),
        **settings: str,
    ) -> jobs.Job:
        """A job that runs out of time, or cannot start, has status -1."""
        began = time.monotonic()
        try:
            if (seconds := round(min(end, self._end) - began)) < 1:
                raise RuntimeError("no time was left")
            launcher = [jobs.mpiexec(), "-n", ranks] if ranks else []
            command = [*launcher, *prefix, sys.executable, *arguments]
            job = jobs.run(command, timeout=seconds, env=settings, cwd=jobs.ROOT)
        except (AssertionError, OSError, RuntimeError) as error:
            job = jobs.Job(-1, "", f"{error}\n", time.monotonic() - began)
        with (self._results / f"{_file_name(name)}.log").open("a") as log:
            log.write(job.output)
        if job.status not in (0, _NO_TESTS):
            print(f"== {name}: failed", *job.output.splitlines()[-60:], sep="\n", flush=True)
        return job

    def first_look(self) -> Outcome:
        job = self._run(
            "first look", 1, "-c", _FIRST_LOOK, end=time.monotonic() + 60 * self._patience
        )
        return Outcome("first look", not job.status, job.seconds, job.stdout.splitlines())

    def tests(self, world: World, seconds: float) -> Outcome:
        """A failure ends its job, since the ranks may be out of step. The next goes on after it."""
        name, began = f"tests on {world.ranks or 'no'} ranks", time.monotonic()
        path, prefix = "tests/cuda", []
        if world.has_tensors:
            name, path = f"PyTorch's {name}", "tests/torch/test_cuda.py"
            if not _has_cuda_tensors():
                return Outcome(name, True, 0, ["skipped: no CUDA build of PyTorch is installed"])
            prefix = stand_in.preloading(self._results / "stand-in") if self._is_mock else []
        journal, failed = self._results / f"{_file_name(name)}.journal", []
        journal.write_text("")
        chosen = ("--with-mpi", "-m", "mpi") if world.ranks else ("-m", "not mpi")
        command = *_PYTEST, *chosen, "-k", world.quick if self._is_quick else "", path
        if os.environ["MPICOLL_TEST_GPU"] == "1":  # a site's own packages may warn
            command += "-W", "default"
        settings = {"TEST_JOURNAL": str(journal), **_SHARING_CORES}
        begun: list[str] = []
        while True:
            job = self._run(
                name, world.ranks, *command, end=began + seconds, prefix=prefix, **settings
            )
            earlier, begun = begun, journal.read_text().splitlines()
            if not job.status or (job.status == _NO_TESTS and failed):
                break
            failed.append(begun[-1] if begun != earlier else "before any test")
            if job.status < 0 or begun == earlier:
                failed[-1] += ", and the rest did not run"
                break
        skipped = sum(map(int, re.findall(r"(\d+) skipped", job.stdout)[:1]))
        tally = f"{len(begun)} begun, {len(failed)} failed, {skipped} skipped"
        return Outcome(name, not failed, time.monotonic() - began, [tally, *failed])

    def benchmark(self, name: str, ranks: int, seconds: float, *flags: str, **more: str) -> Outcome:
        path = self._results / f"{_file_name(name)}.json"
        path.unlink(missing_ok=True)
        command = "-m", "mpicoll", "bench", *flags, "--json", path
        job = self._run(name, ranks, *command, end=time.monotonic() + seconds, **more)
        report = json.loads(path.read_text()) if path.exists() else None
        return Outcome(name, not job.status, job.seconds, [], report)

    def cpu_benchmark(self, ranks: int, share: float = 1, name: str = "") -> Outcome:
        flags = "--cases", _CPU_CASES, "--sizes", "8,1M,16M", "--seconds", "0" if name else "0.1"
        settings = {"OMPI_MCA_opal_cuda_support": "false", "OMPI_MCA_btl": "self,sm"}
        if name or ranks > _CORES:
            settings |= _SHARING_CORES
        seconds = share * (self._end - time.monotonic())
        return self.benchmark(name or f"CPU, {ranks} ranks", ranks, seconds, *flags, **settings)

    def all_tests(self) -> list[Outcome]:
        if _CORES < _CORES_FOR_ALL_AT_ONCE:
            return [self.tests(world, self._end - time.monotonic()) for world in _WORLDS]
        with concurrent.futures.ThreadPoolExecutor(_CORES) as threads:
            if not self._is_quick:
                threads.submit(self.cpu_benchmark, 2, 0.4, "compiling for the CPU")
            return list(
                threads.map(self.tests, _WORLDS, [self._patience * _TEST_SECONDS] * len(_WORLDS))
            )

    def timings(self, sizes: str) -> list[Outcome]:
        outcomes, flags = [], ("--device", "cuda", "--sizes", sizes, "--seconds", "0.1")
        for route, *more in (["staged"], ["moved"], ["direct"], ["staged", "--no-copy-input"]):
            name = f"GPU, 2 ranks, {route}{', uncopied' * bool(more)}"
            limits = name, 2, self._patience * _GPU_BENCH_SECONDS
            outcomes.append(self.benchmark(*limits, *flags, *more, MPICOLL_CUDA_ROUTE=route))
        counts = [ranks for ranks in (2, 4, 8, 16) if ranks <= max(_CORES, 2)]
        for at, ranks in enumerate(counts):
            outcomes.append(self.cpu_benchmark(ranks, min(1.5 / (len(counts) - at), 1)))
        return outcomes


def _unpack(pack: Path, folder: Path) -> dict[str, str]:
    """The settings with which a process uses what gpu/pack has gathered."""
    subprocess.run(["tar", "-xzf", pack / "openmpi.tar.gz", "-C", folder], check=True)
    for wheel in pack.glob("*.whl"):
        zipfile.ZipFile(wheel).extractall(folder / "python")
    return {
        **dict.fromkeys(("OPAL_PREFIX", "PRTE_PREFIX", "PMIX_PREFIX"), str(folder)),
        "MPI4PY_LIBMPI": str(folder / "lib/libmpi.so.40"),
        "PATH": stand_in.before("PATH", folder / "bin"),
        "PYTHONPATH": stand_in.before("PYTHONPATH", folder / "python"),
    }


def main() -> int:
    parser = argparse.ArgumentParser("gpu/check", description=__doc__)
    add = parser.add_argument
    add("results", nargs="?", type=Path, default="gpu-results", help="a folder for logs and JSON")
    add("--mock", action="store_true", help="use the stand-in driver in the place of a GPU")
    add("--pack", type=Path, metavar="DIR", help="use the MPI library that gpu/pack put there")
    add("--quick", action="store_true", help="no timings, and fewer tests except on 2 ranks")
    options = parser.parse_args()
    if options.pack and not (options.pack / "openmpi.tar.gz").exists():
        parser.error(f"--pack: {options.pack} has no openmpi.tar.gz; fill it with gpu/pack")
    results = options.results.resolve()
    results.mkdir(parents=True, exist_ok=True)
    for log in results.glob("*-ranks*.log"):
        log.unlink()
    check = Check(results, options.quick, options.mock)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    os.environ.update(_SETTINGS, CUDA_VISIBLE_DEVICES=visible.split(",")[0])
    with tempfile.TemporaryDirectory() as scratch:
        if options.pack:
            os.environ.update(_unpack(options.pack, Path(scratch)))
        if options.mock:
            os.environ.update(stand_in.environment(results / "stand-in"))
        outcomes = [check.first_look(), *check.all_tests()]
        if not options.quick:
            outcomes += check.timings("8,1M" if options.mock else "8,64K,1M,16M,64M")
    print(table := summary.table(outcomes))
    (results / "summary.txt").write_text(table + "\n")
    return 0 if all(outcome.has_passed for outcome in outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
