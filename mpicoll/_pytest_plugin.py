"""A pytest plugin: a failure on one rank is shown and ends the run.

pytest catches the exception, so no excepthook sees it, and would print it only after the last
test. The other ranks meanwhile wait for the failed one, or pair up with its next test.

Every pytest run loads this, so it does nothing until something fails.
"""

from __future__ import annotations

import os
import signal
import sys
import traceback
from collections.abc import Generator
from typing import Any

import pytest

import mpicoll
from mpicoll import _mpi  # not its MPI: pytest probes a plugin's globals, which would start it
from mpicoll._diagnosis import launcher, reports
from mpicoll._process import failure, launch_guard

_START_PATIENCE_SECONDS = 5


class PytestFailure(Exception):
    """Why the job ends. It is only ever printed."""

    __module__ = "builtins"


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    try:
        return (yield)
    except Exception:
        _end_run(early_config, "a conftest.py could not be loaded", traceback.format_exc())
        raise


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Watcher(config))
    if config.getoption("capture", "no") in ("fd", "sys"):
        _echo_past_capture(config)


def _echo_past_capture(config: pytest.Config) -> None:
    """A test that hangs never shows its captured output, which is where mpicoll says why."""
    stderr = os.dup(2)  # the real one, since nothing is captured at this stage

    def echo(line: str) -> None:
        if _mpi.is_running() and _mpi.MPI.COMM_WORLD.size > 1:
            os.write(stderr, line.encode(errors="replace"))

    def stop() -> None:
        reports.listeners.remove(echo)
        os.close(stderr)

    reports.listeners.append(echo)
    config.add_cleanup(stop)


class _Watcher:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    # Last, so that other plugins have recorded the failure.
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            phase = "" if report.when == "call" else f" in {report.when}"
            _end_run(self._config, f"{report.nodeid} failed{phase}", _describe(report))

    @pytest.hookimpl(trylast=True)
    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            _end_run(self._config, f"{report.nodeid} could not be collected", _describe(report))

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        """Also called for `pytest.exit`."""
        if getattr(excinfo.value, "returncode", None) != pytest.ExitCode.OK:
            _end_run(self._config, "the run was interrupted", str(excinfo.getrepr(style="short")))

    @pytest.hookimpl(tryfirst=True)
    def pytest_internalerror(self, excrepr: object) -> None:
        _end_run(self._config, "pytest had an internal error", str(excrepr))


def _describe(report: pytest.TestReport | pytest.CollectReport) -> str:
    captured = (f"--- {title} ---\n{text.rstrip()}" for title, text in report.sections)
    return "\n".join((report.longreprtext, *captured))


def _end_run(config: pytest.Config, what: str, details: str) -> None:
    """Returns if no peer can be waiting. Fixtures are not torn down, since that may communicate."""
    rank = _rank_among_peers(config)
    if rank is None or config.getoption("usepdb", False):
        return
    if capture := config.pluginmanager.getplugin("capturemanager"):
        capture.suspend()
        reports.listeners.clear()
    # One write, so that the reports of ranks that fail together do not mingle.
    sys.stderr.write(f"\n{f' rank {rank}: {what} ':=^80}\n{details}\n")
    sys.stderr.flush()
    if not _mpi.is_running():
        # Peers are waiting inside MPI_Init, and only MPI can tell every launcher to end them.
        # Should they never come, dying by a signal is the next best thing.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_START_PATIENCE_SECONDS)
        if not _mpi.MPI.Is_initialized():
            _mpi.MPI.Init()
    failure.end_job(PytestFailure(what))


def _rank_among_peers(config: pytest.Config) -> int | None:
    if _mpi.is_running():
        return _mpi.MPI.COMM_WORLD.rank if _mpi.MPI.COMM_WORLD.size > 1 else None
    if (_mpi.is_imported() and _mpi.MPI.Is_finalized()) or launch_guard.is_task_farm():
        return None
    # mpicoll starts MPI at the first collective, which this rank may have failed to reach.
    started = launcher.find()
    return started.task if started and started.tasks > 1 and _suite_uses_mpi(config) else None


def _suite_uses_mpi(config: pytest.Config) -> bool:
    if config.getoption("with_mpi", False) or config.getoption("only_mpi", False):
        return True
    # That mpicoll is imported says nothing, as this plugin is part of it. Who holds it does.
    ours = {id(mpicoll), *(id(getattr(mpicoll, name)) for name in mpicoll.__all__)}
    return any(
        not ours.isdisjoint(map(id, _globals_of(module)))
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] != "mpicoll"
    )


def _globals_of(module: object) -> list[Any]:
    return list(getattr(module, "__dict__", {}).values())
