"""Exceptions and other threads that cut into a call."""

import sys
import threading

import numpy as np
import pytest

import mpicoll
from mpicoll._engine import background
from tests.support import jobs


@pytest.mark.parametrize("transport", ["shm", "mpi"], ids="on {}".format)
def test_a_call_cut_short_is_never_paired_with_the_next(transport):
    """As when a signal handler raises, to write a checkpoint, just after the input was captured."""
    script = """
        import numpy as np
        import mpicoll

        x = np.ones(4, "f4")
        mpicoll.all_reduce(x, "sum", mpicoll.WORLD).wait()
        (plan,) = mpicoll.WORLD._plans.values()
        post = plan.post

        def interrupted(*arguments):
            plan.post = post
            post(*arguments)
            raise InterruptedError

        if mpicoll.WORLD.rank() == 0:
            plan.post = interrupted
        try:
            mpicoll.all_reduce(x, "sum", mpicoll.WORLD).wait()
        except InterruptedError:
            pass
        print("sum:", mpicoll.all_reduce(10 * x, "sum", mpicoll.WORLD).wait())
    """
    job = jobs.run_script(script, env={"MPICOLL_TRANSPORT": transport})
    assert job.status
    assert "InterruptedError cut a call short" in job.stderr
    assert "sum:" not in job.stdout


@pytest.mark.mpi
@pytest.mark.ranks(1)
def test_another_thread_may_finish_an_operation_as_it_starts(config):
    stop, interval, held = threading.Event(), sys.getswitchinterval(), len(background._held)

    def keep_advancing():
        while not stop.is_set():
            mpicoll.progress()

    thread, x = threading.Thread(target=keep_advancing), np.ones(80_000, np.float32)
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        for _ in range(2000):
            assert mpicoll.all_reduce(x, "sum", mpicoll.WORLD, config=config)[-1] == 1
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert len(background._held) <= held
