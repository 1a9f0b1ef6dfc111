"""The last steps of a process, when the interpreter has gone and its files are closed.

No Python code can run then. So each step is a function of the C library with one argument, which
`exit` calls. It calls them in the opposite order to that in which they were added.
"""

from __future__ import annotations

import ctypes
import socket

from mpicoll import _mpi

_libc = ctypes.CDLL(None)
_libc.fdopen.restype = ctypes.c_void_p


def _add(function: str, argument: int) -> None:
    _libc["__cxa_atexit"](_libc[function], ctypes.c_void_p(argument), None)


def exit_with(status: int) -> None:
    """Replace the status. An `exit` within `exit` goes on with the steps that are left."""
    _add("exit", status)


def exit_at_once(status: int) -> None:
    """Leave out the exit handlers of C libraries, MPI's among them."""
    _add("_exit", status)
    _add("fflush", 0)


def linger(beacon: socket.socket, connection: socket.socket) -> None:
    """Put the beacon out, and then wait until the other end of the connection has gone."""
    connection.setblocking(True)
    _add("fgetc", _libc.fdopen(connection.detach(), b"r"))
    _add("close", beacon.detach())
    _add("fflush", 0)


def go_straight_to_exit(finalizes: bool) -> None:
    """Leave out what Python does last, such as the MPI_Finalize that mpi4py has arranged.

    The status is then undefined, so one of the steps must set it.
    """
    if finalizes:
        _libc["__cxa_atexit"](ctypes.c_void_p(_mpi.function_address("MPI_Finalize")), None, None)
    ctypes.pythonapi.Py_AtExit(_libc.exit)
