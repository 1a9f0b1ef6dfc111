"""Run the whole suite: the plain tests once, then the `mpi` ones in worlds of several sizes.

Usage: python -m tests.run [--worlds plain,2,two-nodes] [pytest arguments]
"""

import argparse
import re
import signal
import sys

from tests.support import jobs

WORLDS = ("plain", "1", "2", "3", "4", "8", "two-nodes", "1+3", "2+2+2", "1+1+1", "no-thread")
#: These worlds span nodes in other ways, which takes MPICH. By default they run `_ON_ANY_NODES`.
_LAYOUTS = {
    "1+3": (4, {"HYDRA_HOST_FILE": str(jobs.ROOT / "tests/cluster/one-and-three")}),
    "2+2+2": (6, {"MPIR_CVAR_NUM_CLIQUES": "3", "MPIR_CVAR_CLIQUES_BY_BLOCK": "0"}),  # round-robin
    "1+1+1": (3, {"MPIR_CVAR_NUM_CLIQUES": "3"}),
    "no-thread": (4, {"MPIR_CVAR_NUM_CLIQUES": "2", "MPICOLL_PROGRESS": "0"}),
}
_ON_ANY_NODES = (
    *("tests/conformance", "tests/collectives/test_properties.py", "tests/cluster/test_nodes.py"),
    *("tests/runtime/test_independence.py", "tests/failures/test_mismatches.py"),
    *("tests/time_loops/test_grids.py", "tests/time_loops/test_ghosts.py"),
    *("-k", "not [mpi and not -mpi"),
)
_PYTEST = (
    sys.executable,
    "-m",
    "pytest",
    "-q",
    "-p",
    "no:cacheprovider",
    "--tb=short",
    "--color=no",
)
_LIMIT_SECONDS = 900
_NO_TESTS_COLLECTED = 5

_MPICH_OVER_TCP = {
    "HYDRA_LAUNCHER": "fork",
    "HYDRA_IFACE": "lo",
    "MPIR_CVAR_CLIQUES_BY_BLOCK": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
    "FI_TCP_IFACE": "lo",
    "FI_TCP_MAX_SAVED": "8192",  # see docs/troubleshooting.md
}
# Open MPI sees two nodes only under slurm/check, which needs root. This gives their network.
_OPEN_MPI_OVER_TCP = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}


def run_world(world, arguments):
    options = {"timeout": _LIMIT_SECONDS, "cwd": jobs.ROOT}
    if world == "plain":
        return jobs.run([*_PYTEST, "-m", "not mpi", *arguments], **options)
    settings = {"MPICOLL_TIMEOUT": "120"}
    if world == "two-nodes":
        world, two = "4", {"MPIR_CVAR_NUM_CLIQUES": "2"}
        settings |= _MPICH_OVER_TCP | two if jobs.is_mpich() else _OPEN_MPI_OVER_TCP
    elif world in _LAYOUTS:
        world, layout = _LAYOUTS[world]
        settings, arguments = settings | _MPICH_OVER_TCP | layout, arguments or _ON_ANY_NODES
    # With `-m mpi4py` and `-x`, a failure on one rank ends them all.
    command = ("-m", "mpi4py", *_PYTEST[1:], "-x", "--with-mpi", "-m", "mpi", *arguments)
    return jobs.run_python(*command, ranks=world, env=settings, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--worlds", default=",".join(WORLDS))
    options, arguments = parser.parse_known_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running job is ended
    passed = failed = skipped = 0
    for world in options.worlds.split(","):
        if world in _LAYOUTS and not jobs.is_mpich():
            continue
        print(f"{world:>9}: ", end="", flush=True)
        job = run_world(world, arguments)
        tallies = re.findall(r"\d+ (?:passed|skipped|deselected)[\w ,]*? in [\d.]+s", job.stdout)
        tally = tallies[-1] if tallies else ""
        nothing_selected = job.status == _NO_TESTS_COLLECTED and arguments
        if job.status and not nothing_selected:
            failed += 1
            print(f"FAILED\n{job.output}")
            continue
        print(tally or "no tests")
        passed += sum(map(int, re.findall(r"(\d+) passed", tally)))
        skipped += sum(map(int, re.findall(r"(\d+) skipped", tally)))
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return 1 if failed or not passed else 0


if __name__ == "__main__":
    sys.exit(main())
