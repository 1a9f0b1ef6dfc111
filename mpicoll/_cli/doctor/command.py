"""The order of the examination: whatever can be said before a step that may fail comes first."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import os
import platform
import shlex
import sys
import time
from pathlib import Path

import mpi4py

import mpicoll
from mpicoll import _environment, _mpi
from mpicoll._cli.doctor import nodes, self_test
from mpicoll._cli.doctor.report import Report, counted
from mpicoll._config import default_config
from mpicoll._diagnosis import launcher, threads
from mpicoll._diagnosis.launcher import Launcher
from mpicoll._engine import background
from mpicoll._engine.channel import Channel
from mpicoll._engine.plan import choose_transport
from mpicoll._mpi import MPI
from mpicoll._native import cache
from mpicoll._process import launch_guard, opening, session
from mpicoll._transports import device_routes

_PACKAGES = ("mpi4py", "numpy", "numba")
_THREAD_LEVELS = ("SINGLE", "FUNNELED", "SERIALIZED", "MULTIPLE")
_HEAD_START_SECONDS = 0.3
_PATIENCE_SECONDS = 120  # a peer may be compiling kernels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Start it as you start your program, under mpiexec or srun. "
        "The exit status is 1 if it finds an error; warnings leave it at 0."
    )
    parser.add_argument(
        "--exports",
        action="store_true",
        help="only print the shell's commands that make srun speak this library's protocol",
    )


def run(options: argparse.Namespace) -> int:
    if options.exports:
        return _print_exports()
    started = launcher.find()
    report = Report(is_speaker=not (started and started.task))
    report.fact("mpicoll", f"{mpicoll.__version__} in {Path(mpicoll.__file__).parent}")
    versions = (f"{name} {importlib.metadata.version(name)}" for name in _PACKAGES)
    report.fact("Python", f"{platform.python_version()} at {sys.executable}", ", ".join(versions))
    if _load_mpi(report):
        _describe_launch(report, started)
        _start_mpi(report)
        if _start_mpicoll(report):
            _examine_job(report)
    return report.finish()


def _print_exports() -> int:
    """What the user or the site has set stays."""
    mpi4py.rc(initialize=False)
    for name, value in launch_guard.srun_settings(MPI.get_vendor()[0], MPI.Get_library_version()):
        if not _environment.text(name):
            print(f"export {name}={shlex.quote(value)}")
    return 0


def _load_mpi(report: Report) -> bool:
    """Without initializing it, in which a library under the wrong launcher may abort."""
    mpi4py.rc(initialize=False, finalize=True)
    try:
        name = launch_guard.library_name()
    except _mpi.NoLibrary as error:
        report.errors.append(str(error))
        return False
    report.fact("MPI library", f"{name} at {_library_path()}")
    return True


def _library_path() -> str:
    address = _mpi.function_address("MPI_Get_version")
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
            start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
            if start <= address < end:
                return line.split(maxsplit=5)[-1]
    return "an unknown path"


def _describe_launch(report: Report, started: Launcher | None) -> None:
    if started:
        lines = [f"{started.name}, {counted(started.tasks, 'task')}"]
    else:
        lines = ["none; start doctor as you start your program, under mpiexec or srun"]
    advice = launch_guard.srun_advice(MPI.get_vendor()[0], MPI.Get_library_version(), used="")
    report.fact("launcher", *lines, f"for this library under Slurm, {advice}")


def _start_mpi(report: Report) -> None:
    if not report.is_speaker:  # if MPI_Init aborts here, the launcher ends the speaker too
        time.sleep(_HEAD_START_SECONDS)
    if not MPI.Is_initialized():  # at the level that importing mpi4py would have asked for
        level = mpi4py.rc.thread_level if mpi4py.rc.threads else "single"
        MPI.Init_thread(getattr(MPI, f"THREAD_{level.upper()}", MPI.THREAD_MULTIPLE))
    if MPI.COMM_WORLD.size > 1:
        report.is_speaker = MPI.COMM_WORLD.rank == 0


def _start_mpicoll(report: Report) -> bool:
    """Whether every rank could. A wrong launch is noted, and the rest is examined all the same."""
    problem = ""
    try:
        try:
            launch_guard.check()
        except mpicoll.LaunchError as error:
            report.errors.append(str(error))
            os.environ[launch_guard.OVERRIDE] = "1"
        os.environ["MPICOLL_TIMEOUT"] = os.environ.get("MPICOLL_TIMEOUT") or f"{_PATIENCE_SECONDS}"
        session.start()
    except ValueError as error:  # from an environment variable
        problem = str(error)
    problems = dict.fromkeys(filter(None, MPI.COMM_WORLD.allgather(problem)))
    report.errors += problems
    return not problems


def _examine_job(report: Report) -> None:
    world = MPI.COMM_WORLD
    shared = world.Split_type(MPI.COMM_TYPE_SHARED)
    node = mpicoll.new_group(shared.allgather(world.rank))
    shared.Free()
    opening.open_channel(mpicoll.WORLD._channel, default_config().timeout)
    own = nodes.survey(world.rank, node._channel.world_ranks[0], node._channel.why_no_window)
    ranks = world.gather(own) or [own]  # only rank 0's findings are printed
    layout = nodes.by_node(ranks)
    report.fact("world", f"{counted(world.size, 'rank')} on {counted(len(layout), 'node')}")
    report.fact("nodes", *nodes.describe(layout))
    report.warnings += nodes.warnings(layout)
    _describe_threads(report)
    _describe_cache(report)
    report.fact("CUDA", *device_routes.report(background.is_enabled()))

    groups = {"world": mpicoll.WORLD} | ({} if node is mpicoll.WORLD else {"one node": node})
    report.fact("transport", *(f"{k}: {_transport(report, g._channel)}" for k, g in groups.items()))
    disagreements = world.bcast(list(nodes.disagreements(ranks)))
    report.errors += disagreements
    if not disagreements:
        _test(report, list(groups.values()))


def _describe_threads(report: Report) -> None:
    level = next(n for n in _THREAD_LEVELS if getattr(MPI, f"THREAD_{n}") == MPI.Query_thread())
    state = "on" if background.is_enabled() else "off"
    report.fact("threads", f"MPI_THREAD_{level}; progress thread {state}")
    if not threads.any_thread_may_call_mpi():
        report.warnings.append(
            "below MPI_THREAD_MULTIPLE there is no progress thread, and making a group cannot "
            "time out\ncall mpicoll.progress() during long computations"
        )


def _describe_cache(report: Report) -> None:
    report.fact("kernel cache", str(cache.folder() or "none"))
    if problem := cache.problem():
        report.warnings.append(problem.replace("; ", "\n"))


def _transport(report: Report, channel: Channel) -> str:
    try:
        chosen = choose_transport(channel, default_config(), "MPICOLL_TRANSPORT")
    except ValueError as error:
        report.errors.append(str(error))
        return "none"
    if chosen == "shm":
        return "shm"
    if chosen == "nodes":
        return "shm within each node, and mpi between nodes"
    if chosen == "pairs":
        return "mpi messages between all pairs, since each of its few ranks has a node to itself"
    if default_config().transport == "mpi":
        return "mpi, since MPICOLL_TRANSPORT says so"
    lack = "" if channel.is_on_one_node else " and a rank has no window or no progress thread"
    return f"mpi, since {channel.why_no_window}{lack}"


def _test(report: Report, groups: list[mpicoll.ProcessGroup]) -> None:
    wrong = [
        f"rank {MPI.COMM_WORLD.rank} got a wrong {call} in group {group.group_name!r}"
        for group in groups
        for transport in (("shm", "mpi") if group._channel.window else ("mpi",))
        for call in self_test.wrong_results(group, mpicoll.Config(transport=transport))
    ]
    failures = [found for found in MPI.COMM_WORLD.gather(wrong) or () if found]
    report.fact(
        "self-test", f"FAILED on {counted(len(failures), 'rank')}" if failures else "passed"
    )
    report.errors += failures[0] if failures else ()
