"""Run the suite: the `mpi` tests in worlds of several shapes, then the plain ones once.

Usage: python -m tests.run [--quick] [--worlds plain,2] [--all | --thin N] [pytest arguments]
"""

import argparse
import contextlib
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from tests.support import jobs
from tests.worlds import MPICH_OVER_TCP, OPEN_MPI_OVER_TCP, WORLDS

_PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "--color=no")
_LIMIT_SECONDS = 2400
_PROGRESS_SECONDS = 10
_NO_TESTS_COLLECTED = 5
#: A newcomer's check: every collective, on one node and on two, with few kernels to compile.
_QUICK_WORLDS = "2,two-nodes"
_QUICK_TESTS = ("tests/groups", "tests/random_programs", "tests/test_docstrings.py")


@contextlib.contextmanager
def showing_progress(name):
    """Gives the file in which the job's first rank counts its tests."""
    began, is_over = time.monotonic(), threading.Event()

    def show(path):
        while not is_over.wait(_PROGRESS_SECONDS):
            state = path.read_text() or "starting"
            print(f"{name:>9}: {state}, after {time.monotonic() - began:.0f} s", flush=True)

    with tempfile.NamedTemporaryFile() as file:
        (thread := threading.Thread(target=show, args=(Path(file.name),))).start()
        try:
            yield file.name
        finally:
            is_over.set()
            thread.join()


def run_world(name, settings, arguments):
    world, options = WORLDS[name], {"timeout": _LIMIT_SECONDS, "cwd": jobs.ROOT}
    if not world.ranks:
        command = [sys.executable, *_PYTEST, "-m", "not mpi", *arguments]
        return jobs.run(command, env=settings, **options)
    settings = settings | {"MPICOLL_TIMEOUT": "240"}
    if world.nodes:
        settings |= MPICH_OVER_TCP | world.nodes if jobs.is_mpich() else OPEN_MPI_OVER_TCP
    if world.is_mpi_first:
        arguments = ("-p", "mpi4py.MPI", *arguments)
    # mpicoll's own plugin ends all ranks at the first failure.
    command = ("-m", "mpi4py", *_PYTEST, "-x", "--with-mpi", "-m", "mpi", *arguments)
    return jobs.run_python(*command, ranks=world.ranks, env=settings, **options)


def commit():
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "-C", jobs.ROOT, "rev-parse", "--short", "HEAD"]
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).strip()
    return "no commit"


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    usual = [n for n, x in WORLDS.items() if jobs.is_mpich() or not x.nodes or n == "two-nodes"]
    parser.add_argument("--quick", action="store_true", help="a check of a few minutes")
    parser.add_argument("--worlds", help=f"of {','.join(WORLDS)}")
    parser.add_argument("--without", metavar="WORLD", help="leave this one out of the usual worlds")
    parser.add_argument("--all", action="store_true", help="every test in every world")
    parser.add_argument("--thin", type=int, default=1, help="run only one in so many of the tests")
    parser.add_argument("--seed", default=commit(), help="of the samples; by default the commit")
    options, arguments = parser.parse_known_args()
    usual = [name for name in usual if name != options.without]
    options.worlds = options.worlds or (_QUICK_WORLDS if options.quick else ",".join(usual))
    return options, [*arguments, *_QUICK_TESTS * options.quick]


def main():
    options, arguments = parse_options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running job is ended
    is_whole = options.all or any(word == "-k" or word.startswith("tests") for word in arguments)
    if not is_whole or options.thin > 1:
        print(f"samples are drawn with --seed {options.seed!r}")
    passed = failed = skipped = 0
    for name in options.worlds.split(","):
        period, left_out = (1, ()) if is_whole else (WORLDS[name].period, WORLDS[name].left_out)
        sample = f"{name} {options.thin} {period} {options.seed}"
        with showing_progress(name) as progress:
            settings = {"TEST_SAMPLE": sample, "TEST_PROGRESS": progress}
            job = run_world(name, settings, [*arguments, *(f"--ignore={x}" for x in left_out)])
        tallies = re.findall(r"\d+ (?:passed|skipped|deselected)[\w ,]*? in [\d.]+s", job.stdout)
        tally = tallies[-1] if tallies else "no tests"
        nothing_selected = job.status == _NO_TESTS_COLLECTED and arguments
        if job.status and not nothing_selected:
            failed += 1
            tally = f"FAILED\n{job.output}"
        else:
            passed += sum(map(int, re.findall(r"(\d+) passed", tally)))
            skipped += sum(map(int, re.findall(r"(\d+) skipped", tally)))
        print(f"{name:>9}: {tally}", flush=True)
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return 1 if failed or not passed else 0


if __name__ == "__main__":
    sys.exit(main())
