"""Getting the descriptors of a peer's anonymous files.

They are opened through /proc where that is allowed. Ranks in containers of their own, as under
Apptainer, pass them over a Unix socket.
"""

from __future__ import annotations

import contextlib
import hmac
import os
import socket
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_SECRET_BYTES = 16
_PATIENCE_SECONDS = 60


class Ticket(NamedTuple):
    """What gets a rank the descriptors. Anybody can list the address, but not learn the secret."""

    address: str
    secret: bytes
    files: int


def pid_and_uid_behind(connection: socket.socket) -> tuple[int, int]:
    """As this process's namespaces number them. The pid is 0 if it is out of sight."""
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(raw)
    return pid, uid


def is_own_user(connection: socket.socket) -> bool:
    return pid_and_uid_behind(connection)[1] == os.geteuid()


def opened(
    pid: int, theirs: Sequence[int], name: str, ticket: Ticket | None
) -> contextlib.AbstractContextManager[tuple[list[int], int]]:
    """Gives the descriptors of a peer's files of this name, and its pid as it is seen from here."""
    return _through_socket(ticket) if ticket else _through_proc(pid, theirs, name)


@contextlib.contextmanager
def _through_proc(pid: int, theirs: Sequence[int], name: str) -> Iterator[tuple[list[int], int]]:
    with contextlib.ExitStack() as files:
        descriptors = []
        for path in (f"/proc/{pid}/fd/{own}" for own in theirs):
            if name not in os.readlink(path):
                raise OSError("the ranks live in different process namespaces")
            descriptors.append(os.open(path, os.O_RDWR))
            files.callback(os.close, descriptors[-1])
        yield descriptors, pid


@contextlib.contextmanager
def _through_socket(ticket: Ticket) -> Iterator[tuple[list[int], int]]:
    with contextlib.ExitStack() as files, socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(None)  # with one, a full queue would be an error
        try:
            connection.connect(ticket.address)
        except ConnectionRefusedError:
            raise OSError("the ranks' containers share no network namespace") from None
        connection.settimeout(_PATIENCE_SECONDS)
        if not is_own_user(connection):
            raise OSError("the ranks run as different users")
        connection.sendall(ticket.secret)
        descriptors = socket.recv_fds(connection, 1, ticket.files)[1]
        for descriptor in descriptors:
            files.callback(os.close, descriptor)
        if len(descriptors) < ticket.files:
            raise OSError("a peer's files did not arrive; too many may be open (ulimit -n)")
        yield descriptors, pid_and_uid_behind(connection)[0]


@contextlib.contextmanager
def offered(descriptors: Sequence[int]) -> Iterator[Ticket]:
    """For so long, this user's processes get the descriptors for the ticket.

    The secret matters where a namespace maps no user, so that all look alike.
    """
    address = f"\0mpicoll-{os.urandom(12).hex()}"
    ticket = Ticket(address, os.urandom(_SECRET_BYTES), len(descriptors))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.settimeout(None)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
        server = threading.Thread(
            target=_serve, args=(listener, ticket, descriptors), name="mpicoll-files", daemon=True
        )
        server.start()
        try:
            yield ticket
        finally:
            listener.shutdown(socket.SHUT_RDWR)  # which ends its `accept`
            server.join()


def _serve(listener: socket.socket, ticket: Ticket, descriptors: Sequence[int]) -> None:
    while True:
        try:
            connection = listener.accept()[0]
        except OSError:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)  # so that no more peers queue up
            return
        with connection, contextlib.suppress(OSError):
            connection.settimeout(_PATIENCE_SECONDS)
            if is_own_user(connection) and hmac.compare_digest(
                connection.recv(_SECRET_BYTES), ticket.secret
            ):
                socket.send_fds(connection, [b"\0"], descriptors)
