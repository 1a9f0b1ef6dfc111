"""Run the suite: the `mpi` tests in worlds of several shapes, then the plain ones once.

Usage: python -m tests.run [--worlds plain,2,two-nodes] [--all | --thin N] [pytest arguments]
"""

import argparse
import re
import signal
import sys
import time
from typing import NamedTuple

from tests.support import jobs


class World(NamedTuple):
    ranks: int
    #: It runs one test in so many, and those that only it can.
    period: int = 1
    #: The settings with which MPICH takes the machine for several nodes.
    nodes: dict | None = None
    #: Whether MPI starts before mpicoll is imported, which over TCP makes calls wait their turn.
    is_mpi_first: bool = False


def _cliques(count, **settings):
    return {"MPIR_CVAR_NUM_CLIQUES": str(count), "MPIR_CVAR_CLIQUES_BY_BLOCK": "1", **settings}


#: The world of 2 compiles most kernels, so that larger jobs need not spin while they wait for them.
WORLDS = {
    "2": World(2),
    "1": World(1, 8),
    "3": World(3, 8),
    "4": World(4, 8),
    "8": World(8, 16),
    "two-nodes": World(4, 8, _cliques(2), is_mpi_first=True),
    "1+3": World(4, 16, {"HYDRA_HOST_FILE": str(jobs.ROOT / "tests/cluster/one-and-three")}),
    "2+2+2": World(6, 16, _cliques(3, MPIR_CVAR_CLIQUES_BY_BLOCK="0")),  # dealt round-robin
    "1+1+1": World(3, 16, _cliques(3), is_mpi_first=True),
    "no-thread": World(4, 16, _cliques(2, MPICOLL_PROGRESS="0")),
    "plain": World(0),
}
_PYTEST = ("-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", "--color=no")
_LIMIT_SECONDS = 1500
_NO_TESTS_COLLECTED = 5
#: Importing PyTorch on many ranks takes longer than the rest of a sample.
_LEFT_OUT_OF_SAMPLES = ("--ignore=tests/torch", "--ignore=tests/bench")

MPICH_OVER_TCP = {
    "HYDRA_LAUNCHER": "fork",
    "HYDRA_IFACE": "lo",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
}
# Open MPI sees two nodes only under slurm/check, which needs root. This gives their network.
_OPEN_MPI_OVER_TCP = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}


def run_world(name, period, deadline, arguments):
    world, options = WORLDS[name], {"timeout": _LIMIT_SECONDS, "cwd": jobs.ROOT}
    settings = {"TEST_SAMPLE": f"{name}:{period}", "TEST_DEADLINE": str(deadline)}
    if not world.ranks:
        command = [sys.executable, *_PYTEST, "-m", "not mpi", *arguments]
        return jobs.run(command, env=settings, **options)
    settings["MPICOLL_TIMEOUT"] = "240"
    if world.nodes:
        settings |= MPICH_OVER_TCP | world.nodes if jobs.is_mpich() else _OPEN_MPI_OVER_TCP
    if period > 1 and (world.nodes or world.ranks > 4):
        arguments = (*_LEFT_OUT_OF_SAMPLES, *arguments)
    if world.is_mpi_first:
        arguments = ("-p", "mpi4py.MPI", *arguments)
    # With `-m mpi4py` and `-x`, a failure on one rank ends them all.
    command = ("-m", "mpi4py", *_PYTEST, "-x", "--with-mpi", "-m", "mpi", *arguments)
    return jobs.run_python(*command, ranks=world.ranks, env=settings, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    usual = [n for n, x in WORLDS.items() if jobs.is_mpich() or not x.nodes or n == "two-nodes"]
    parser.add_argument("--worlds", default=",".join(usual))
    parser.add_argument("--all", action="store_true", help="every test in every world")
    parser.add_argument("--thin", type=int, default=1, help="take samples so many times smaller")
    parser.add_argument(
        "--within", type=float, default=float("inf"), help="seconds after which no slow test begins"
    )
    options, arguments = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running job is ended
    is_narrowed = any(word == "-k" or word.startswith("tests") for word in arguments)
    passed = failed = skipped = 0
    deadline = time.monotonic() + options.within
    for name in options.worlds.split(","):
        print(f"{name:>9}: ", end="", flush=True)
        period = 1 if options.all or is_narrowed else WORLDS[name].period
        job = run_world(name, period * options.thin, deadline, arguments)
        tallies = re.findall(r"\d+ (?:passed|skipped|deselected)[\w ,]*? in [\d.]+s", job.stdout)
        tally = tallies[-1] if tallies else ""
        nothing_selected = job.status == _NO_TESTS_COLLECTED and arguments
        if job.status and not nothing_selected:
            failed += 1
            print(f"FAILED\n{job.output}")
            continue
        print(tally or "no tests", *re.findall(r"(?m)^NOT RUN.*", job.stdout), sep="\n")
        passed += sum(map(int, re.findall(r"(\d+) passed", tally)))
        skipped += sum(map(int, re.findall(r"(\d+) skipped", tally)))
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return 1 if failed or not passed else 0


if __name__ == "__main__":
    sys.exit(main())
