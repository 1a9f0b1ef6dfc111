"""A pytest plugin: a failure on one rank is shown at once, and ends the run on all.

pytest catches the exception, so no excepthook sees it, and would print it only after the last
test. The other ranks meanwhile wait for the failed one, or pair up with its next test.

Every pytest run loads this, so it does nothing until something fails.
"""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Generator
from typing import Any

import pytest

import mpicoll
from mpicoll import _mpi  # not its MPI: pytest probes a plugin's globals, which would start it
from mpicoll._diagnosis import failures, job, reports
from mpicoll._process import failure, launch_guard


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


def pytest_unconfigure(config: pytest.Config) -> None:
    if not _has_peers(
        config
    ):  # then pytest's status is no reason to end the launcher's other tasks
        failure.ends_job = False


def _echo_past_capture(config: pytest.Config) -> None:
    """A test that hangs never shows its captured output, which is where mpicoll says why."""
    stderr = os.dup(2)  # the real one, since nothing is captured at this stage

    def echo(line: str) -> None:
        if _mpi.is_running() and _mpi.MPI.COMM_WORLD.size > 1:
            os.write(stderr, line.encode(errors="replace"))

    def stop() -> None:
        with contextlib.suppress(ValueError):
            reports.listeners.remove(echo)
        os.close(stderr)

    reports.listeners.append(echo)
    config.add_cleanup(stop)


class _Watcher:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._session = session

    # Last, so that other plugins have recorded the failure.
    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed:
            phase = "" if report.when == "call" else f" in {report.when}"
            self._stop(f"{report.nodeid} failed{phase}", report)

    @pytest.hookimpl(trylast=True)
    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._stop(f"{report.nodeid} could not be collected", report)

    def _stop(self, what: str, report: pytest.TestReport | pytest.CollectReport) -> None:
        if _end_run(self._config, what, _describe(report)):
            self._session.shouldfail = "stopping, since the ranks may be out of step"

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


def _end_run(config: pytest.Config, what: str, details: str) -> bool:
    """Whether this rank has now failed, which it does not if no peer can be waiting."""
    if not _has_peers(config):
        return False
    capture = config.pluginmanager.getplugin("capturemanager")
    with capture.global_and_fixture_disabled() if capture else contextlib.nullcontext():
        reports.listeners.clear()
        if not failures.first:
            # One write, so that the reports of ranks that fail together do not mingle.
            title = f" rank {job.rank_and_size()[0]}: {what} "
            sys.stderr.write(f"\n{title:=^80}\n{details}\n")
            sys.stderr.flush()
        failure.fail(PytestFailure(what))
    return True


def _has_peers(config: pytest.Config) -> bool:
    if config.getoption("usepdb", False) or job.rank_and_size()[1] == 1:
        return False
    if _mpi.is_running():
        return True
    if (_mpi.is_imported() and _mpi.MPI.Is_finalized()) or launch_guard.is_task_farm():
        return False
    # mpicoll starts MPI at the first collective, which this rank may have failed to reach.
    return _suite_uses_mpi(config)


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
