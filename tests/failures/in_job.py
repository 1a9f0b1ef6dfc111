"""What the ranks of a test job import. It starts MPI, so no test module may import it."""

import os
import re
import threading
import time
import timeit
from pathlib import Path

import numpy as np
from mpi4py import MPI

import mpicoll
from mpicoll import WORLD, Config, all_reduce

comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size
x = np.ones(4)
_folder = Path.cwd()


def total(**options):
    return all_reduce(x, "sum", WORLD, **options)


def note_shared_files():
    mapped = re.findall(r"/dev/shm/\S+", Path("/proc/self/maps").read_text())
    (_folder / f"mapped-{rank}").write_text("\n".join(mapped))


def warm_up():
    """Make the group and load the kernels, which may take long, before any clock starts."""
    for transport in ("auto", "mpi"):
        total(config=Config(transport=transport, timeout=None)).wait(100)
    note_shared_files()
    comm.Barrier()


def fault():
    """The job must end soon after this."""
    (_folder / "fault").touch()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def rounds_in(seconds, work):
    """For so many rounds, `work(rounds)` keeps a core busy for at least that time."""
    trials = timeit.repeat(lambda: work(10**5), timer=time.thread_time, repeat=10, number=1)
    return int(10**5 * seconds / min(trials))


def in_thread(function, *arguments):
    (thread := threading.Thread(target=function, args=arguments)).start()
    thread.join()


def main_thread_is_in_long_wait():
    return bool(mpicoll._diagnosis.history.long_waits)


def has_written(world_rank):
    return any(_folder.glob(f"mpicoll-history/*/rank-{world_rank}.json"))


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


note_shared_files()
