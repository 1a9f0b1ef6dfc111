import contextlib
import os
import sys
import textwrap
import time
import uuid
from pathlib import Path

import pytest

from tests.support import jobs

_PRELUDE = """\
import os, signal, socket, sys, threading, time
socket.gethostname = lambda: os.environ.get("PMI_HOSTNAME", "here")  # see `two_hosts`
import numpy as np
import mpicoll
from mpicoll import *
from tests.failures.in_job import *
"""
#: Stuck ranks are aborted after 5 s, or twice that if a wait is ended first.
_SECONDS_TO_END = 25
_FILES_OF_MPI = ("mpich", "sm_segment", "vader_segment", "ucx_", "psm", "open_mpi", "pmix")


class Scene:
    """Runs a script as a job in a folder of its own, and checks what the job leaves behind."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, source, *, ranks=2, env=None, python=(), prelude=True, wrapper=()):
        script = self.folder / "job.py"
        self._lines = ((_PRELUDE if prelude else "") + textwrap.dedent(source)).splitlines()
        script.write_text("\n".join(self._lines))
        mark = uuid.uuid4().hex
        settings = {"MPICOLL_HISTORY_DIR": "", "TEST_JOB": mark, **(env or {})}
        command = [*wrapper, jobs.mpiexec(), "-n", ranks, sys.executable, *python, script]
        job = jobs.run(command, env=settings, cwd=self.folder, timeout=90)
        if (fault := self.folder / "fault").exists():
            assert time.time() - fault.stat().st_mtime < _SECONDS_TO_END, job.output
        self._check_processes(mark)
        self._check_shared_files()
        return job

    def fail(self, source, **options):
        job = self.run(source, **options)
        assert job.status != 0, job.output
        assert (self.folder / "fault").exists(), job.output
        return job

    def site(self, text):
        """Of the script's one line that holds `text`."""
        (number,) = (n for n, line in enumerate(self._lines, 1) if text in line)
        return f"job.py:{number} in"

    def diagnose(self, *arguments):
        command = [sys.executable, "-m", "mpicoll", "diagnose", *arguments]
        return (
            jobs.run(command, env={"MPICOLL_HISTORY_DIR": ""}, cwd=self.folder).succeeded().stdout
        )

    def _check_processes(self, mark):
        deadline = time.monotonic() + 5  # a launcher may return while its ranks are still dying
        while survivors := _processes_with(f"TEST_JOB={mark}".encode()):
            assert time.monotonic() < deadline, f"processes {survivors} outlived the job"
            time.sleep(0.05)

    def _check_shared_files(self):
        for listing in self.folder.glob("mapped-*"):
            for path in map(Path, listing.read_text().split()):
                if path.name.startswith(_FILES_OF_MPI):
                    path.unlink(missing_ok=True)  # a killed MPICH job leaves these
                assert not path.exists()
        assert not list(Path("/dev/shm").glob("*mpicoll*"))


def _processes_with(setting):
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if setting in Path(f"/proc/{pid}/environ").read_bytes():
                found.append(pid)
    return found


@pytest.fixture
def scene(tmp_path):
    return Scene(tmp_path)


@pytest.fixture
def two_nodes():
    """Settings under which four ranks are two nodes to MPI."""
    if not jobs.is_mpich():
        pytest.skip("Open MPI cannot take one machine for two nodes without root")
    return {"MPIR_CVAR_NUM_CLIQUES": "2", "MPIR_CVAR_CLIQUES_BY_BLOCK": "1"}


@pytest.fixture
def two_hosts(two_nodes, tmp_path_factory):
    """Here they are two nodes to the launcher too, which share only TCP and their files."""
    (hosts := tmp_path_factory.mktemp("launcher") / "hosts").write_text("a:2\nb:2\n")
    return {
        "HYDRA_HOST_FILE": str(hosts),
        "HYDRA_LAUNCHER": "fork",
        "HYDRA_IFACE": "lo",
        "MPIR_CVAR_CH4_NETMOD": "ofi",
        "FI_PROVIDER": "tcp",
        "FI_TCP_IFACE": "lo",
    }
