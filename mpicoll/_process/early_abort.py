"""Aborting the job from a task that has not started MPI.

Open MPI's mpiexec does so by itself. MPICH's mpiexec and srun let such a task fail alone, while
the others wait for it in MPI_Init.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import os
import signal
import socket
from collections.abc import Callable

from mpicoll import _environment, _mpi
from mpicoll._diagnosis import launcher
from mpicoll._native.memory import handover
from mpicoll._process import launch_guard

_PATIENCE_SECONDS = 5


def find() -> tuple[int, Callable[[int], None]] | None:
    """This task's number, and a function that aborts with a status.

    Only the launcher's own child counts: a process further down may be a rank's subprocess.
    """
    started = launcher.find()
    if not started or started.tasks < 2 or launch_guard.is_task_farm():
        return None
    if connection := _pmi_connection():
        return started.task, functools.partial(_abort_through_pmi, connection)
    is_task = started.is_srun and _environment.text("SLURM_TASK_PID") == str(os.getpid())
    if is_task and launcher.srun_interface().startswith("pmix"):
        return started.task, _abort_through_pmix
    return None


def _pmi_connection() -> socket.socket | None:
    if not (descriptor := _environment.text("PMI_FD")).isdecimal():
        return None
    with (
        contextlib.suppress(OSError, AttributeError),  # only Linux has SO_PEERCRED
        socket.fromfd(int(descriptor), socket.AF_UNIX, socket.SOCK_STREAM) as connection,
    ):
        if handover.pid_and_uid_behind(connection)[0] == os.getppid():
            return connection.dup()
    return None


def _abort_through_pmi(connection: socket.socket, status: int) -> None:
    """These are the PMI-1 messages behind MPI_Abort. Unlike MPI_Init, they need no peer."""
    with contextlib.suppress(OSError), connection:
        connection.settimeout(_PATIENCE_SECONDS)
        connection.sendall(b"cmd=init pmi_version=1 pmi_subversion=1\n")
        connection.recv(1024)
        connection.sendall(f"cmd=abort exitcode={status}\n".encode())
        connection.recv(1024)  # the answer is a signal


def _abort_through_pmix(status: int) -> None:
    """The same through the PMIx library that MPI is linked to, which is loaded but not started."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_PATIENCE_SECONDS)
    importlib.import_module("mpi4py").rc.initialize = False
    with contextlib.suppress(OSError, ImportError, RuntimeError, AttributeError):
        pmix, none = _mpi.library(), ctypes.c_size_t(0)
        if pmix.PMIx_Init(None, None, none) == 0:
            pmix.PMIx_Abort(status, b"uncaught exception", None, none)
