"""A program with open files, `finally` blocks and exit handlers, in which chosen ranks fail.

Usage: solver.py mpicoll|mpi4py RANKS STEP PLACE HOW. Each rank writes to a folder of its own.
"""

import atexit
import functools
import gzip
import os
import socket
import sys
from pathlib import Path

library, failing, last_step, place, how = sys.argv[1:]
socket.gethostname = functools.partial(os.getenv, "PMI_HOSTNAME", "here")  # see `two_hosts`
atexit.register(lambda: (folder / "early-handler").write_text("registered before the imports"))

from mpi4py import MPI  # noqa: E402

if library == "mpicoll":
    import mpicoll

rank = MPI.COMM_WORLD.rank
(folder := Path(library, str(rank))).mkdir(parents=True)
# Nothing closes these but Python's own exit.
log, packed = open(folder / "log", "w"), gzip.GzipFile(folder / "packed", "wb", mtime=0)  # noqa: SIM115
atexit.register(lambda: log.write("handler\n"))
atexit.register(packed.close)


class Summary:
    def __del__(self, path=folder / "summary", open=open):
        with open(path, "w") as file:
            file.write("written by a finaliser")


def total(value):
    if library == "mpicoll":
        return float(mpicoll.all_reduce(value, "sum", mpicoll.WORLD))
    return MPI.COMM_WORLD.allreduce(value)


def reach(step, point):
    if str(rank) in failing and (step, point) == (int(last_step), place):
        Path("fault").touch()
        if how == "exit":
            sys.exit("diverged")
        raise {"raise": RuntimeError, "interrupt": KeyboardInterrupt}[how]("diverged")


summary = Summary()
try:
    with open(folder / "rows", "w") as rows:
        for step in range(20):
            reach(step, "before")
            line = f"{step},{total(step + 0.5)}\n"
            reach(step, "between")
            log.write(line), rows.write(line), packed.write(line.encode())
            reach(step, "after")
finally:
    (folder / "checkpoint").write_text(str(step))
