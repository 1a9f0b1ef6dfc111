"""Nothing that a forked child does reaches its parent or the peers."""

import contextlib
import gc
import os
import signal
import traceback

import numpy as np
import pytest

import mpicoll
from mpicoll import WORLD, CollectiveError, all_reduce

pytestmark = [pytest.mark.mpi, pytest.mark.ranks(2, 4), pytest.mark.filterwarnings("ignore:.*fork")]


def in_child(action):
    if (child := os.fork()) == 0:
        try:
            signal.alarm(30)
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("length", [1, 1000, 300_000])
def test_a_child_reads_and_drops_pending_results(length, rank, size, comm, config):
    x, out = np.arange(length) + float(rank), np.zeros(length)
    expected = size * np.arange(length) + sum(range(size))
    bound = mpicoll.bind(all_reduce, x, "sum", WORLD, config=config)
    bound.start()
    results = [all_reduce(x, "sum", WORLD, out=given, config=config) for given in (None, out)]
    comm.Barrier()

    def read():
        for result in (bound, results[0]):
            with contextlib.suppress(CollectiveError):
                assert (result.wait() == expected).all()
        results.clear()
        gc.collect(0)
        mpicoll.progress()
        mpicoll._engine.channel.trim_memory()

    in_child(read)
    assert all((result.wait() == expected).all() for result in (bound, *results))


def test_a_child_keeps_finished_results_and_starts_nothing(size, config):
    finished = all_reduce(1, "sum", WORLD, config=config)
    bound = mpicoll.bind(all_reduce, np.ones(1), "sum", WORLD, config=config)
    table = mpicoll.broadcast(np.arange(5000), 0, WORLD, shared=True)
    finished.wait()

    def try_everything():
        assert finished == size
        assert (table == np.arange(5000)).all()
        for call in (
            lambda: all_reduce(1, "sum", WORLD, config=config),
            lambda: all_reduce(np.ones((3, 1, 7)), "sum", WORLD),
            lambda: mpicoll.exchange(np.ones(1), [0], WORLD),
            lambda: mpicoll.new_group(range(size), name="of a child"),
            bound,
        ):
            with pytest.raises(CollectiveError, match="forked from a rank"):
                call()

    in_child(try_everything)
    assert bound() == size
