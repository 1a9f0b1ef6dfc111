"""The script that a watcher runs. Its order comes on the standard input."""

from __future__ import annotations

import signal
import sys
import types
from pathlib import Path


def main() -> None:
    # The package's own __init__ would import NumPy and all the rest, while the job waits for us.
    package = sys.modules["mpicoll"] = types.ModuleType("mpicoll")
    package.__path__ = [str(Path(__file__).parents[1])]
    for signum in (signal.SIGUSR1, signal.SIGUSR2):  # which Slurm sends to every process
        signal.signal(signum, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the thread that started us may block all

    from mpicoll._watcher import after_departure, after_failure, orders

    order = orders.received()
    (after_failure if order.kind == orders.AFTER_FAILURE else after_departure).watch(order)


if __name__ == "__main__":
    main()
