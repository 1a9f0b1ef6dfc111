"""Writing the history on SIGUSR1, and on SIGTERM during a long wait.

The rank that matters most is the stuck one, whose main thread may never run Python again. So a
thread, which otherwise sleeps, answers SIGUSR1.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator

from mpicoll import _mpi
from mpicoll._diagnosis import history, launcher, quota, reports
from mpicoll._mpi import MPI

#: After SIGTERM, since the first rank to die may take along those that are to print.
_LINGER_SECONDS = 0.5
_ECHO_SECONDS = 0.2  # on a busy node, the second notice of one signal may come so much later

# Python's own view misses the handlers that C libraries and faulthandler have set.
_get_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _library_of(address: int) -> bytes:
    info = (ctypes.c_char_p * 4)()  # Dl_info, which begins with the path
    found = ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), info)
    return (found and info[0]) or b""


def _handler_of_mpi(signum: int) -> Callable[[int], object] | None:
    """MPICH takes SIGUSR1 as it starts, to count failed ranks. It chains an earlier handler."""
    address = _get_handler(signum)
    if address in (None, signal.SIG_IGN) or signal.getsignal(signum) != signal.SIG_DFL:
        return None
    is_mpi = _library_of(address) == _library_of(_mpi.function_address("PMPI_Init"))
    return ctypes.CFUNCTYPE(None, ctypes.c_int)(address) if is_mpi else None


class _Sigusr1:
    _answered_at = -_ECHO_SECONDS

    def __init__(self) -> None:
        self._rank = MPI.COMM_WORLD.rank
        self._signals, self._wakeup = os.pipe()
        self._owns_wakeup = False
        os.set_blocking(self._wakeup, False)
        self._mpi_handler = _handler_of_mpi(signal.SIGUSR1)
        if _is_main_thread() and (self._mpi_handler or not _get_handler(signal.SIGUSR1)):
            self._take_sigusr1()
        if (started := launcher.find()) and started.is_srun:
            # Only mpiexec means failed ranks by it. Intel MPI would ask Slurm for them, and fail.
            self._mpi_handler = None
        os.register_at_fork(after_in_child=self._withdraw)
        threading.Thread(target=self._run, name="mpicoll-signal", daemon=True).start()

    def _take_sigusr1(self) -> None:
        signal.signal(signal.SIGUSR1, self._on_sigusr1)
        signal.siginterrupt(signal.SIGUSR1, False)
        # Python writes to this descriptor at once, while a handler waits for the main thread.
        previous = signal.set_wakeup_fd(self._wakeup, warn_on_full_buffer=False)
        if previous != -1:
            signal.set_wakeup_fd(previous)
        self._owns_wakeup = previous == -1

    def _on_sigusr1(self, signum: int, frame: object) -> None:
        """An event loop may have taken the wakeup descriptor, so the thread is told again."""
        with contextlib.suppress(OSError):
            os.write(self._wakeup, bytes([signum]))

    def _has_sigusr1(self) -> bool:
        return signal.getsignal(signal.SIGUSR1) == self._on_sigusr1

    def _withdraw(self) -> None:
        """A forked child is no rank."""
        if self._has_sigusr1():
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        if self._owns_wakeup and (current := signal.set_wakeup_fd(-1)) != self._wakeup:
            signal.set_wakeup_fd(current)

    def _run(self) -> None:
        # A signal delivered here would not interrupt whatever the main thread is blocked in.
        faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        with contextlib.suppress(OSError):  # the program has closed our descriptors
            while signals := os.read(self._signals, 4096):
                if signal.SIGUSR1 in signals and self._has_sigusr1():
                    self._answer()

    def _answer(self) -> None:
        if time.monotonic() - self._answered_at < _ECHO_SECONDS:
            return
        note, self._answered_at = history.write("signal"), time.monotonic()
        if self._rank == 0:
            reports.say(f"rank 0 received SIGUSR1 and goes on\n  {note}")
        if self._mpi_handler:
            self._mpi_handler(signal.SIGUSR1)


def start() -> None:
    if history.is_enabled():
        _Sigusr1()


@contextlib.contextmanager
def answering_sigterm() -> Iterator[None]:
    """Inside, SIGTERM writes the history before it ends the process.

    This is for mpicoll's own waits. Anywhere else a handler might never get to run, and the
    process would ignore the signal.
    """
    if not (history.is_enabled() and _is_main_thread()) or _get_handler(signal.SIGTERM):
        yield
        return
    pid = os.getpid()

    def write_and_end(signum: int, frame: object) -> None:
        _set_handler(signum, None)
        try:
            if os.getpid() == pid:
                note = history.write("signal")
                waits = "; ".join(subject.headline() for subject in history.long_waits)
                rank, tickets = MPI.COMM_WORLD.rank, quota.Tickets()
                text = f"rank {rank} received SIGTERM while waiting for {waits}\n  {note}"
                tickets.say(text, "SIGTERM")
                time.sleep(_LINGER_SECONDS)
        finally:
            signal.raise_signal(signum)

    signal.signal(signal.SIGTERM, write_and_end)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is write_and_end:
            _set_handler(signal.SIGTERM, None)  # Python drops a signal that comes while it switches
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
