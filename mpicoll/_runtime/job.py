"""What the launcher tells a process about its job. None of it needs MPI or the other ranks."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import socket
import struct
from pathlib import Path

from mpicoll import _environment

_JOB_NAMES = ("PMIX_NAMESPACE", "PALS_APID", "FLUX_JOB_ID", "I_MPI_HYDRA_UUID")
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_LONGEST_NAME = 120
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_PMI_REPLY_SECONDS = 2.0


@functools.cache
def name() -> str:
    """Equal on all ranks of one launch, different between launches, and fit to name a folder."""
    return re.sub(r"[^\w.-]+", "-", _raw_name(), flags=re.ASCII)[-_LONGEST_NAME:]


def _raw_name() -> str:
    allocation, step = _environment.text("SLURM_JOB_ID"), _environment.text("SLURM_STEP_ID")
    prefix = f"slurm-{allocation}-" if allocation else ""
    if "MPI_LOCALNRANKS" in os.environ and (address := _hydra_address()):
        return f"{prefix}mpiexec-{address}"
    # Open MPI's mpiexec runs its remote daemons in a step, which its local ranks are not part of.
    if allocation and step and "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return f"slurm-{allocation}.{step}"
    for variable in _JOB_NAMES:
        if value := _environment.text(variable):
            return prefix + value
    return f"{prefix}{socket.gethostname()}-{os.getppid()}"


def _hydra_address() -> str:
    """MPICH's mpiexec names no job, but its proxy on each node is told where it listens."""
    pid = os.getppid()
    with contextlib.suppress(OSError, IndexError):
        while pid:
            words = Path(f"/proc/{pid}/cmdline").read_bytes().split(b"\0")
            if b"--control-port" in words:
                return words[words.index(b"--control-port") + 1].decode(errors="replace")
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return ""


def is_on_one_node(world_size: int) -> bool:
    """False also when the launcher does not say."""
    for variable in _LOCAL_SIZES:
        if local_size := _environment.text(variable):
            return local_size == str(world_size)
    return _environment.text("SLURM_STEP_NUM_NODES") == "1"


def pid_and_uid_behind(connection: socket.socket) -> tuple[int, int]:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    return pid, uid


def launcher_connection() -> socket.socket | None:
    """The PMI socket of a task among several, unless this process merely descends from one."""
    descriptor, size = _environment.text("PMI_FD"), _environment.text("PMI_SIZE")
    if not (descriptor.isdigit() and size.isdigit() and int(size) > 1):
        return None
    with contextlib.suppress(OSError, AttributeError):  # only Linux has SO_PEERCRED
        connection = socket.fromfd(int(descriptor), socket.AF_UNIX, socket.SOCK_STREAM)
        with connection:
            if pid_and_uid_behind(connection)[0] == os.getppid():
                return connection.dup()
    return None


def abort_before_mpi(launcher: socket.socket, status: int) -> None:
    """MPI_Abort, for a task that has not started MPI. These are the messages of PMI-1.

    MPICH's mpiexec and `srun --mpi=pmi2` let such a task fail alone, while the others wait for
    it in MPI_Init. PMIx launchers end the job by themselves.
    """
    with contextlib.suppress(OSError), launcher:
        launcher.settimeout(_PMI_REPLY_SECONDS)
        launcher.sendall(b"cmd=init pmi_version=1 pmi_subversion=1\n")
        launcher.recv(1024)
        launcher.sendall(f"cmd=abort exitcode={status}\n".encode())
        launcher.recv(1024)  # the answer is a signal
