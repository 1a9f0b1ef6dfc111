"""Aborting the job through its launcher, as MPI_Abort would.

Open MPI's mpiexec ends a job when a task fails. MPICH's mpiexec and srun may let it fail alone,
while the others wait for it in MPI_Init or MPI_Finalize.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import signal
import socket

from mpicoll import _environment, _mpi
from mpicoll._diagnosis import launcher

_PATIENCE_SECONDS = 5


def pmi_connection() -> socket.socket | None:
    """A copy of this task's connection to a launcher that speaks PMI."""
    if (descriptor := _environment.text("PMI_FD")).isdecimal():
        with contextlib.suppress(OSError):
            connection = socket.fromfd(int(descriptor), socket.AF_UNIX, socket.SOCK_STREAM)
            connection.getpeername()  # the number may have gone to a file since
            return connection
    return None


def abort(status: int, pmi_descriptor: int | None, has_mpi: bool) -> None:
    """If there is a way to ask this launcher."""
    if pmi_descriptor is not None:
        _abort_through_pmi(socket.socket(fileno=pmi_descriptor), status, has_mpi)
    elif not has_mpi and launcher.srun_interface().startswith("pmix"):
        _abort_through_pmix(status)


def _abort_through_pmi(connection: socket.socket, status: int, is_introduced: bool) -> None:
    """These are the PMI-1 messages behind MPI_Abort. Unlike MPI_Init, they need no peer."""
    with contextlib.suppress(OSError):
        connection.settimeout(_PATIENCE_SECONDS)
        if not is_introduced:
            connection.sendall(b"cmd=init pmi_version=1 pmi_subversion=1\n")
            connection.recv(1024)
        connection.sendall(f"cmd=abort exitcode={status}\n".encode())
    connection.detach()  # the launcher may not have read it yet


def _abort_through_pmix(status: int) -> None:
    """The same through the PMIx library that MPI is linked to, which is loaded but not started."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_PATIENCE_SECONDS)
    importlib.import_module("mpi4py").rc.initialize = False
    with contextlib.suppress(OSError, ImportError, RuntimeError, AttributeError):
        pmix, none = _mpi.library(), ctypes.c_size_t(0)
        if pmix.PMIx_Init(None, None, none) == 0:
            pmix.PMIx_Abort(status, b"a rank has failed", None, none)
